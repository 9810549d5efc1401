"""Checks whether an op turned an overflow into a finite value that differs from the true result."""

from functools import partial

import torch
from torch import Tensor

from ...._data import ops
from ...._data.formats import format_of, is_fp8
from ...._data.kinds import INF
from ...._data.record import Absorption, Clipping
from ...._measure import Asking
from ...._torch.tensors import dtype_name
from ..invocation import Invocation, Operand
from ..recompute import OpPart, comparable, in_parts, rerun
from ..values import Flag
from .lineage import Lineage

_ABSOLUTE, _RELATIVE = 1e-3, 1e-2  # how far from the true result counts as differing
_GUARD = 8  # a bound within this factor of the format's limit is there against overflow, not part of the function


def find_absorption(lineage: Lineage, invocation: Invocation, output: Operand) -> Asking[None]:
    if invocation.phase != "forward" or not lineage.overflows or output.reading is None or output.reading.kinds & INF:
        return
    for operand in invocation.feeding(output):
        if operand.value.flags & Flag.SPREAD:
            continue
        for event in operand.value.events(operand.span):
            if event not in lineage.overflows or not lineage.events[event].stats.kinds & INF:
                continue
            if invocation.op.base in ("where", "masked_fill", "index_put"):
                changed = bool(invocation.incoming & Flag.TESTED)
            else:
                check = partial(_changed_the_result, operand, *lineage.overflows[event])
                changed = invocation.op.pointwise and any(
                    (yield from in_parts(lineage.context.meter, invocation, output, check, operand))
                )
            if changed:
                lineage.context.log.absorptions.append(Absorption(event, invocation.location.site(), output.value.flow))
                return


def find_tie(lineage: Lineage, invocation: Invocation, output: Operand) -> Asking[None]:
    """Finds a false tie in a ranking op. Two values that overflow are equal afterwards, whichever was the larger."""
    if invocation.phase != "forward" or invocation.op.base not in ops.RANKS or not invocation.inputs:
        return
    scores = invocation.inputs[0]
    event = next((each for each in scores.value.events(scores.span) if each in lineage.overflows), None)
    if event is None or lineage.events[event].stats.positive_infs < 2 or (values := comparable(scores)) is None:
        return
    dim = (invocation.op.defaults | invocation.named).get("dim")
    if (yield [(values.isposinf().sum(dim) > 1).any()])[0]:
        lineage.context.log.absorptions.append(Absorption(event, invocation.location.site(), output.value.flow))


def may_be_clipped(invocation: Invocation, output: Operand) -> bool:
    reading, dtype = output.reading, dtype_name(output.dtype)
    is_at_the_limit = reading is not None and is_fp8(dtype) and reading.peak == format_of(dtype).largest
    return is_at_the_limit and invocation.op.moves and not invocation.incoming & Flag.EXTREME


def find_clipping(lineage: Lineage, invocation: Invocation, output: Operand) -> Asking[None]:
    """Finds values that a cast clipped. A format with no infinity may give its largest value instead."""
    sources, dtype = invocation.feeding(output), dtype_name(output.dtype)
    yield from lineage.read(sources)
    peak = max((reading.peak for source in sources if (reading := source.known())), default=0.0)
    limits = format_of(dtype)
    if peak > limits.largest + limits.step_at(limits.largest):
        lineage.context.log.clippings.append(Clipping(invocation.location.site(), dtype, peak))


def _changed_the_result(overflowed: Operand, magnitude: float, exponential: bool, part: OpPart) -> Asking[bool]:
    """Returns whether a finite output is wrong where `overflowed` is infinite, and not just saturated."""
    invocation, output, overflowed = part.invocation, part.output, part.twins[overflowed]
    result, operand, base = comparable(output), comparable(overflowed), invocation.op.base
    if result is None or operand is None or not invocation.is_rerunnable:
        return False
    wrong = operand.isinf().to(result.device, non_blocking=operand.is_cpu) & result.isfinite()

    def restore(which: Operand, tensor: Tensor) -> Tensor:
        return tensor.clamp(-magnitude, magnitude) if which is overflowed else tensor

    if base in ops.CLAMPS:
        wrong &= result.abs() > format_of(dtype_name(overflowed.dtype)).largest / _GUARD
    # A normalisation's tiny factor would have met a large value. A hand-written sigmoid's would not.
    elif base not in ("rsqrt", "pow") and (base != "div" or exponential):
        if (true := rerun(invocation, output, torch.float64, restore)) is None:
            return False
        wrong &= (true - result).abs() > _ABSOLUTE + _RELATIVE * true.abs()
    return bool((yield [wrong.any()])[0])
