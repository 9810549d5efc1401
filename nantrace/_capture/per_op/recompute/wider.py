"""Runs one op again in a wider dtype, and lines its operands up with its result."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ...._data import ops
from ...._data.failures import Attempt
from ...._data.formats import is_narrow
from ...._torch import private
from ...._torch.devices import as_current, widest_float
from ...._torch.opinfo import OpInfo
from ...._torch.randomness import undrawn
from ...._torch.tensors import dtype_name
from ..invocation import Invocation, Operand, returned

OperandChange = Callable[[Operand, Tensor], Tensor]


def wider_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    return (torch.float32, torch.float64) if is_narrow(dtype_name(dtype)) else (torch.float64,)


def rerun(
    invocation: Invocation, output: Operand, dtype: torch.dtype | None, change: OperandChange | None = None
) -> Tensor | None:
    """Recomputes one output from copies of the operands in `dtype`, or in their own dtypes if that is None.

    Returns None if the op cannot safely be run again.
    """
    op = invocation.op
    if not _can_be_run_again(invocation, dtype):
        return None
    # If it has no kernel for that dtype, another form of it may have; failing that, the cause stays unknown.
    for function, keeps_fp8 in _forms_of(invocation, dtype):
        with Attempt() as attempt, as_current(output.view.device):
            arguments = _Arguments(invocation, output, dtype, keeps_fp8, change)
            with undrawn(_devices_of(invocation)) if op.random or not op.aten else nullcontext():
                result = function(*arguments.args, **arguments.kwargs)
            again = arguments.copies[output.replaces] if output.replaces else returned(op, result)[int(output.key or 0)]
            return again.view(output.view.shape) if again.squeeze().shape == output.view.squeeze().shape else None
        if attempt.kind is torch.OutOfMemoryError:
            raise torch.OutOfMemoryError(attempt.reason)
    return None


def _devices_of(invocation: Invocation) -> set[torch.device]:
    return {operand.view.device for operand in invocation.inputs if not operand.view.is_cpu}


def _can_be_run_again(invocation: Invocation, dtype: torch.dtype | None) -> bool:
    op, devices = invocation.op, _devices_of(invocation)
    if not invocation.is_rerunnable or op.higher_order or op.attention or op.opaque:
        return False
    if any(operand.get() is None for operand in invocation.inputs):
        return False
    if dtype is None:
        return True
    if dtype is torch.float64 and any(widest_float(device) is not dtype for device in devices):
        return False
    # A custom device kernel may not check its dtypes, and a fault in it would take the process down.
    if not op.aten and (devices or op.writes):
        return False
    return not (invocation.phase == "backward" and any(_is_workspace(op, each) for each in invocation.inputs))


def _is_workspace(op: OpInfo, operand: Operand) -> bool:
    """Bytes that a forward kernel left for its backward one, laid out for the dtype that it ran in."""
    return operand.dtype is torch.uint8 and operand.view.numel() > 0 and not (op.pointwise or op.moves)


def _forms_of(invocation: Invocation, dtype: torch.dtype | None) -> Iterator[tuple[Callable[..., Any], bool]]:
    """Yields each function that can recompute the op, and whether it takes its fp8 operands unchanged."""
    func = invocation.op.func
    yield func, False
    if dtype is None:
        return
    if any(_is_fp8(operand.view) for operand in invocation.inputs):  # a scaled matmul widens only its result
        yield func, True
    if decomposition := private.decomposition_of(func):
        yield decomposition, False


def _is_fp8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


class _Arguments:
    """The arguments of a second run, which must not write to any of the user's tensors."""

    def __init__(
        self,
        invocation: Invocation,
        output: Operand,
        dtype: torch.dtype | None,
        keeps_fp8: bool,
        change: OperandChange | None,
    ) -> None:
        self._invocation, self._device = invocation, output.view.device
        self._dtype, self._keeps_fp8, self._change = dtype, keeps_fp8, change
        self.copies: dict[Operand, Tensor] = {}
        self.args = [self._convert(arg) for arg in invocation.args]
        self.kwargs = {name: self._convert(arg) for name, arg in invocation.kwargs.items()}
        if invocation.op.base in ops.SOFTMAXES and self.args[-1] is True and dtype is not None:
            self.args[-1] = False  # half_to_float

    def _convert(self, arg: Any) -> Any:
        if isinstance(arg, list):
            return [self._convert(item) for item in arg]
        if isinstance(arg, torch.dtype):
            return self._widened(arg)
        if isinstance(arg, torch.device):
            return self._device
        if isinstance(arg, torch.Generator):
            return arg.clone_state()
        return self._tensor_for(arg) if isinstance(arg, Operand) else arg

    def _widened(self, dtype: torch.dtype) -> torch.dtype:
        if self._dtype is None:
            return dtype
        if dtype.is_complex:
            return torch.promote_types(self._dtype, dtype)
        return self._dtype if dtype.is_floating_point else dtype

    def _tensor_for(self, operand: Operand) -> Tensor:
        op, is_input = self._invocation.op, operand in self._invocation.inputs
        tensor: Any = operand.get() if is_input else operand.view  # an ignored operand gives only its shape
        may_be_written = operand.key in op.writes or operand.key in op.undeclared_writes or _is_workspace(op, operand)
        dtype = tensor.dtype if self._keeps_fp8 and _is_fp8(tensor) else self._widened(tensor.dtype)
        tensor = tensor.to(dtype, copy=may_be_written)
        self.copies[operand] = self._change(operand, tensor) if self._change and operand.floating else tensor
        return self.copies[operand]


def comparable(operand: Operand) -> Tensor | None:
    """Returns the operand's values in a dtype that has kernels, which fp8 does not."""
    tensor = operand.get()
    return tensor.float() if tensor is not None and operand.floating and tensor.element_size() == 1 else tensor


def aligned(invocation: Invocation, output: Operand) -> dict[Operand, Tensor] | None:
    """Returns each float operand of a pointwise op at the output's shape, with 0 where the op does not select it."""
    if not invocation.op.pointwise or not invocation.is_rerunnable:
        return None
    base, tensors = invocation.op.base, {}
    for operand in invocation.feeding(output):
        if (tensor := comparable(operand)) is None:
            return None
        tensor = tensor.to(output.view.device, non_blocking=tensor.is_cpu)
        if base in ("where", "masked_fill"):
            if (selector := invocation.args[0 if base == "where" else 1].get()) is None:
                return None
            tensor = torch.where(selector if operand.key == (1 if base == "where" else 2) else ~selector, tensor, 0.0)
        try:
            tensors[operand] = tensor.expand(output.view.shape)
        except RuntimeError:  # tagged pointwise, yet it reduces
            return None
    return tensors
