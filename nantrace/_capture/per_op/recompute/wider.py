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
from ...._torch.randomness import undrawn
from ...._torch.tensors import dtype_name, is_float
from ..invocation import Invocation, Operand, returned

Change = Callable[[Operand, Tensor], Tensor]


def wider_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    return (torch.float32, torch.float64) if is_narrow(dtype_name(dtype)) else (torch.float64,)


def rerun(invocation: Invocation, output: Operand, dtype: torch.dtype, change: Change | None = None) -> Tensor | None:
    """That output of the op, from copies of its operands in `dtype`. None if it cannot safely be run again."""
    op, tensors = invocation.op, {operand: operand.get() for operand in invocation.inputs}
    if not invocation.ordinary or op.higher_order or op.attention or any(tensor is None for tensor in tensors.values()):
        return None
    devices = {operand.view.device for operand in tensors if not operand.view.is_cpu}
    # A custom device kernel may not check its dtypes, and a fault in it would take the process down.
    if not op.aten and (devices or op.writes):
        return None
    copies: dict[Operand, Tensor] = {}

    def widen(arg: Any) -> Any:
        if isinstance(arg, torch.dtype):
            return torch.promote_types(dtype, arg) if arg.is_complex else dtype if arg.is_floating_point else arg
        if isinstance(arg, torch.device):
            return output.view.device
        if isinstance(arg, torch.Generator):
            return arg.clone_state()
        if not isinstance(arg, Operand):
            return arg
        tensor: Any = tensors.get(arg, arg.view)  # an ignored operand gives only its shape
        wide = torch.promote_types(dtype, tensor.dtype) if tensor.is_complex() else dtype
        tensor = tensor.to(wide if is_float(tensor) else tensor.dtype, copy=arg.key in op.writes or op.batch_norm)
        copies[arg] = change(arg, tensor) if change and arg.floating else tensor
        return copies[arg]

    # If it has no kernel for that dtype, its decomposition may have; failing that, the cause stays unknown.
    for function in _forms_of(op.func):
        with Attempt() as attempt:
            args = [list(map(widen, arg)) if isinstance(arg, list) else widen(arg) for arg in invocation.args]
            kwargs = {name: widen(arg) for name, arg in invocation.kwargs.items()}
            if op.base in ops.SOFTMAXES and args[-1] is True:
                args[-1] = False  # half_to_float
            with undrawn(devices) if op.random or not op.aten else nullcontext():
                result = function(*args, **kwargs)
            wider = copies[output.replaces] if output.replaces else returned(op, result)[int(output.key or 0)]
            return wider.view(output.view.shape) if wider.squeeze().shape == output.view.squeeze().shape else None
        if attempt.kind is torch.OutOfMemoryError:
            raise torch.OutOfMemoryError(attempt.reason)
    return None


def _forms_of(func: Any) -> Iterator[Callable[..., Any]]:
    yield func
    yield from filter(None, [private.decomposition_of(func)])


def comparable(operand: Operand) -> Tensor | None:
    """Its values, in a dtype that has kernels, which fp8 does not."""
    tensor = operand.get()
    return tensor.float() if tensor is not None and operand.floating and tensor.element_size() == 1 else tensor


def aligned(invocation: Invocation, output: Operand) -> dict[Operand, Tensor] | None:
    """Each float operand of a pointwise op at the output's shape, with 0 where the op does not select it."""
    if not invocation.op.pointwise or not invocation.ordinary:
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
