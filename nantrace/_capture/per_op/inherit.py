"""Computes what an op's output inherits from its operands, before any value is known."""

from math import inf

import torch

from ..._data import ops
from ..._torch import private
from ..._torch.bounds import SAFE
from ..state import Log
from .invocation import Invocation, Operand
from .rows import MIXED, Rows, find_rows, rows_after
from .values import Flag, flags_among

# A bound below these proves an output finite. Narrower dtypes are always measured.
SAFE_IN = {torch.float32: SAFE, torch.bfloat16: SAFE, torch.float64: SAFE, torch.float16: 6e4}
_LEAST_SCALE = 8  # dividing the gradients by less than this is averaging, not unscaling


def flags_of(invocation: Invocation, output: Operand, stepping: bool) -> int:
    """Returns the output's flags. `stepping` means that an optimizer's step is running."""
    op, phase, inputs = invocation.op, invocation.phase, invocation.inputs
    if op.batch_norm and phase == "forward":
        inputs = inputs[:1]
    flags = flags_among(operand.value for operand in inputs)
    if phase == "backward":
        return flags & Flag.SCALED
    inherited = flags & Flag.FROM_OUTPUTS | op.sums
    if inputs:
        inherited |= inputs[0].value.flags & op.keeps_sum
    if not output.floating and output.dtype is not torch.bool:
        is_cast = op.moves and any(operand.floating for operand in inputs)
        inherited |= Flag.FROM_FLOAT if is_cast else flags & Flag.FROM_FLOAT
    if phase == "optimizer":
        return _after_backward(output, flags, stepping) | (0 if stepping else inherited)
    return inherited | _width_of(invocation, output, flags)


def _after_backward(output: Operand, flags: int, stepping: bool) -> int:
    """Returns the flags after the backward pass. Gradients are tracked into a clipping factor, but not into weights."""
    if output.replaces is None:
        return 0 if stepping else flags & Flag.SCALED
    before = output.replaces.value.flags
    return flags & before & Flag.SCALED | before & (Flag.CLIPPED | Flag.WIDTH)


def _width_of(invocation: Invocation, output: Operand, flags: int) -> int:
    op, inputs = invocation.op, invocation.inputs
    if not output.floating:
        return 0
    if op.cast and inputs and inputs[0].floating and inputs[0].dtype is not output.dtype:
        return Flag.NARROW if output.dtype.itemsize <= 2 else Flag.WIDE
    return op.width or flags & Flag.WIDTH


def rows_of(invocation: Invocation, output: Operand) -> Rows | None:
    """Returns where the batch's rows are in the output.

    In a backward pass this is computed only for what comes from saved tensors alone, or once it is not finite.
    """
    if not any(operand.value.rows for operand in invocation.inputs):
        return output.replaces.value.rows if output.replaces and output.span else None
    if not invocation.is_rerunnable or invocation.op.per_tensor:
        return MIXED
    args, kwargs = invocation.raw()
    rows = rows_after(invocation.op, args, kwargs, [operand.value for operand in invocation.operands], output.view)
    if output.span is None or output.replaces is None:
        return rows if output.span is None else MIXED
    before, base = output.replaces.value.rows, private.base_of(output.view)
    size = output.view.untyped_storage().nbytes() // output.view.element_size()
    if before is None and (size == rows.stride * rows.count or (base is not None and base.dim() > output.view.dim())):
        before = rows  # a buffer that is filled in column by column, or step by step
    return before if before and before[:2] == rows[:2] and find_rows(output.view, before) else MIXED


def bound_of(invocation: Invocation) -> float:
    """Returns a bound on the output's absolute values, if the operands' own bounds hold."""
    op, inputs, numbers = invocation.op, invocation.inputs, invocation.numbers
    if op.bound is None or not invocation.is_rerunnable or any(number != number for number in numbers):
        return inf
    peaks = [o.value.peak if o.floating else 1.0 if o.dtype is torch.bool else inf for o in inputs]
    if op.moves and not (op.cast or op.base in ("copy", "cat", "stack", "where")):
        peaks = [o.value.peak for o in inputs if o.floating]  # the others are indices
    shapes = [arg.view if isinstance(arg, Operand) else arg for arg in invocation.args]
    try:
        return op.bound(shapes, peaks + [abs(number) for number in numbers])
    except (AttributeError, IndexError):  # an overload of another form
        return inf


class GradientClipping:
    """Detects clipping before unscaling, which compares scaled gradients with an unscaled threshold."""

    def __init__(self, log: Log) -> None:
        self.log, self.threshold = log, 0.0

    def record(self, invocation: Invocation, output: Operand) -> None:
        before, base, numbers = output.replaces, invocation.op.base, invocation.numbers
        if before is None and base == "mul" and numbers and output.value.flags & Flag.SCALED:
            self.threshold = numbers[0]  # as in max_norm / norm
        if before is None or not before.value.flags & Flag.SCALED:
            return
        scaled_factor = any(o.value.flags & Flag.SCALED for o in invocation.inputs if o is not before)
        if _unscales(base, numbers):
            if before.value.flags & Flag.CLIPPED and self.log.clipped_while_scaled is None:
                self.log.clipped_while_scaled = self.threshold
            if base == ops.UNSCALE:
                output.value.flags &= ~(Flag.SCALED | Flag.CLIPPED)
        elif base in ops.CLAMPS or (base == "mul" and scaled_factor):
            output.value.flags |= Flag.CLIPPED
            self.threshold = max(map(abs, numbers), default=self.threshold)


def _unscales(base: str, numbers: list[float]) -> bool:
    by = numbers[0] if len(numbers) == 1 else 1.0
    if base == "div":
        return by >= _LEAST_SCALE
    if base == "mul":
        return 0 < by <= 1 / _LEAST_SCALE
    return base == ops.UNSCALE
