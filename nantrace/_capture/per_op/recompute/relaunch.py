"""Launches a kernel that bypasses the dispatcher once more, on copies of its operands."""

from torch import Tensor

from ...._data.failures import Attempt
from ...._torch.devices import as_current
from ..invocation import Invocation, Operand
from .wider import OperandChange


def relaunch(invocation: Invocation, output: Operand, change: OperandChange) -> Tensor | None:
    """Returns the output from changed float inputs, or None if the kernel cannot safely be launched again."""
    again, copies = invocation.kwargs.get("again"), {}
    if again is None or not invocation.is_rerunnable or output.replaces is None:
        return None
    with Attempt(), as_current(output.view.device):
        for operand in invocation.operands:
            view, is_input = operand.view, operand in invocation.inputs
            tensor = operand.get() if is_input else view
            # A kernel has only a pointer, and may reach anywhere in the storage.
            if tensor is None or tensor.untyped_storage().nbytes() != view.untyped_storage().nbytes():
                return None
            whole = view.new_empty(0).set_(tensor.untyped_storage()).clone()
            whole = change(operand, whole) if is_input and operand.floating and len(whole) else whole
            copies[operand] = whole.as_strided(view.shape, view.stride(), view.storage_offset())
        again(list(copies.values()))
        return copies[output.replaces]
    return None
