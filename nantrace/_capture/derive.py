"""What an op's output inherits from its operands, before any value is known."""

from __future__ import annotations

from math import inf

import torch

from .. import _ops
from .._formats import format_of
from .._record import Rounding
from .state import State
from .steps import Operand, Step
from .tensors import dtype_name
from .values import CLIPPED, FLUSHED, INHERITED, NARROW, SCALED, WIDE, WIDTH

# A bound below these proves an output finite. Narrower dtypes are always measured.
SAFE = {torch.float32: 1e37, torch.bfloat16: 1e37, torch.float64: 1e37, torch.float16: 6e4}


def flags_of(step: Step, output: Operand, state: State) -> int:
    op, flags = step.op, 0
    for operand in step.inputs[:1] if op.batch_norm and step.phase == "forward" else step.inputs:
        flags |= operand.value.flags
    flags &= INHERITED
    if step.phase == "backward":
        return flags & ~WIDTH
    if step.phase == "optimizer":
        # Follow the gradients as far as a clipping factor, but not into the weights.
        kept = output.replaces.value.flags if output.replaces else 0 if state.in_optimizer else SCALED
        return flags & kept & SCALED | kept & (CLIPPED | WIDTH)
    flags &= ~(SCALED | FLUSHED)
    if not output.floating:
        return 0
    if op.cast and step.inputs and step.inputs[0].floating and step.inputs[0].dtype is not output.dtype:
        return NARROW if output.dtype.itemsize <= 2 else WIDE
    return op.width or flags


def bound_of(step: Step) -> float:
    """No output element is larger than this, if the operands' own bounds hold."""
    bound = step.op.bound
    if bound is None or not step.ordinary or any(number != number for number in step.numbers):
        return inf
    peaks = [o.value.peak if o.floating else 1.0 if o.dtype is torch.bool else inf for o in step.inputs]
    if step.op.moves and not (step.op.cast or step.op.base in ("copy", "cat", "stack", "where")):
        peaks = [o.value.peak for o in step.inputs if o.floating]  # the others are indices
    shapes = [arg.tensor if isinstance(arg, Operand) else arg for arg in step.args]
    try:
        return bound(shapes, peaks + [abs(number) for number in step.numbers])
    except (AttributeError, IndexError):  # an overload of another form
        return inf


def rounding_of(step: Step, output: Operand) -> Rounding | None:
    """Why a 0 in the output would be the dtype's doing."""
    op = step.op
    if op.base in ("add", "clamp", "clamp_min") and step.numbers:
        dtype = dtype_name(output.dtype)
        if 0 < step.numbers[0] <= format_of(dtype).subnormal / 2:
            return Rounding(op.name, step.site().module, dtype, step.numbers[0])
    if op.positive:
        return Rounding(op.name, step.site().module, dtype_name(output.dtype))
    if op.keeps_zero and step.inputs and (op.base != "mul" or len(step.inputs) == 1) and 0 not in step.numbers:
        return step.inputs[0].value.rounding
    return None


def note_clipping(step: Step, output: Operand, state: State) -> None:
    """Clipping that comes before unscaling compares scaled gradients with an unscaled threshold."""
    before = output.replaces
    if before is None and step.op.base == "mul" and step.numbers and output.value.flags & SCALED:
        state.clip_threshold = step.numbers[0]  # as in max_norm / norm
    if before is None or not before.value.flags & SCALED:
        return
    base, factors = step.op.base, [operand for operand in step.inputs if operand is not before]
    by_number = step.numbers[0] if len(step.numbers) == 1 else 1.0
    if "unscale" in base or (base == "div" and by_number >= 8) or (base == "mul" and 0 < by_number <= 1 / 8):
        if before.value.flags & CLIPPED and state.clipped_while_scaled is None:
            state.clipped_while_scaled = state.clip_threshold
        if "unscale" in base:
            output.value.flags &= ~(SCALED | CLIPPED)
    elif base in _ops.CLAMPS or (base == "mul" and any(factor.value.flags & SCALED for factor in factors)):
        output.value.flags |= CLIPPED
        state.clip_threshold = max(map(abs, step.numbers), default=state.clip_threshold)
