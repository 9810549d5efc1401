"""Finds why an op made an inf or NaN. Each cause has one check, and the first that matches wins."""

from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...._data import ops
from ...._data.formats import FP32, format_of
from ...._data.kinds import INF, NAN
from ...._data.record import Event, Evidence, RoundedZero
from ...._measure import Asking
from ..invocation import Invocation, Operand
from ..recompute import OperandChange, comparable, look_inside, relaunch, rerun, wider_dtypes
from ..values import Flag

_NUDGE = 1e-3
_SMALLER = (2.0**8, 2.0**15)


@dataclass
class Birth:
    """The NaNs, or the infinities, that one op made. The last three fields are as in Evidence."""

    invocation: Invocation
    output: Operand
    event: Event
    kind: int
    positions: Tensor  # after a wider rerun, those that it did not fix
    wider: str | None = None
    magnitude: float | None = None
    sample: tuple[float | None, ...] = ()


Check = Callable[[Birth], bool | Asking[bool]]
_CHECKS: list[tuple[str, Check]] = []


def shows(cause: str) -> Callable[[Check], None]:
    return lambda check: _CHECKS.append((cause, check))


@shows("overflow")
def _fits_at_a_smaller_scale(birth: Birth) -> Asking[bool]:
    """Returns whether a smaller loss scale would fit. Even a kernel with no wider form is linear in its gradients."""
    invocation, output, largest = birth.invocation, birth.output, format_of(birth.event.stats.dtype).largest
    if invocation.phase != "backward" or birth.wider is not None:
        return False
    for factor in _SMALLER:

        def lower(operand: Operand, tensor: Tensor, factor: float = factor) -> Tensor:
            return tensor / factor if operand.value.flags & Flag.SCALED else tensor

        again = relaunch(invocation, output, lower) if invocation.op.opaque else rerun(invocation, output, None, lower)
        if again is None:
            break
        (peak,) = yield [again.float().abs().amax()]
        if largest / 2 < peak * factor < float("inf"):
            birth.wider, birth.magnitude = "finite", peak * factor
            return True
    return False


@shows("unknown")
def _is_opaque(birth: Birth) -> bool:
    return bool(birth.invocation.op.opaque)


@shows("empty_reduction")
def _averages_nothing(birth: Birth) -> Asking[bool]:
    invocation, base, size = birth.invocation, birth.event.base, birth.event.stats.size
    if base in ops.PICKS_TARGET:
        weight = invocation.outputs[1].get() if len(invocation.outputs) > 1 else None  # of all the labels
        return weight is not None and not (yield [weight.any()])[0]
    if any(operand.floating and not operand.view.numel() for operand in invocation.inputs):
        return size == 1 or base in ops.AVERAGES
    correction = invocation.kwargs.get("correction") if base in ops.VARIANCES else 0
    too_few = size * (1 if correction is None else correction)
    return base in ops.AVERAGES and invocation.inputs[0].view.numel() <= too_few


@shows("empty_reduction")
def _divides_a_total_by_no_count(birth: Birth) -> bool:
    if birth.event.base != "div" or birth.sample[:2] != (0, 0) or birth.event.stats.kinds != NAN:
        return False
    total, count = birth.invocation.args[:2]
    if isinstance(count, Operand) and not count.floating and count.dtype is not torch.bool:
        return True
    # A sum of weights, or a single float, counts only if the model had no part in it.
    is_count = not isinstance(count, Operand) or (
        count.value.flow is None
        and not count.value.flags & Flag.SQUARED
        and (count.value.flags & Flag.SUMMED or (count.view.numel() == 1 and not count.view.requires_grad))
    )
    return bool(is_count and isinstance(total, Operand) and total.value.flags & Flag.SUMMED)


@shows("overflow")
def _fits_a_wider_dtype(birth: Birth) -> bool:
    largest = format_of(birth.event.stats.dtype).largest
    # A kernel that sums squares or products can overflow on the way to a result that fits.
    inside = any(stats.peak > (largest / stats.size) ** 0.5 for _, stats, *_ in birth.event.operands if stats.size)
    return birth.wider == "finite" and ((birth.magnitude or 0.0) > largest or inside)


@shows("unknown")
def _is_finite_for_no_clear_reason(birth: Birth) -> bool:
    return birth.wider == "finite"


@shows("infeasible_target")
def _has_no_alignment(birth: Birth) -> bool:
    return birth.event.base in ops.CTC and birth.kind != NAN


@shows("division_by_zero")
def _meets_a_pole(birth: Birth) -> bool:
    base, sample, infinite = birth.event.base, birth.sample, birth.kind != NAN
    if sample and base in ops.DIVISIONS:
        divisor = sample[ops.divisor_position(base)]
        return divisor == 0 or (divisor is None and infinite)
    if sample and base == "pow":
        return infinite and (sample[0] == 0 or (sample[0] is None and (sample[1] or 0) < 0))
    return bool(sample) and infinite and base in ops.POLES


@shows("division_by_zero")
def _is_finite_once_zeros_are_moved(birth: Birth) -> Asking[bool]:
    def nudge(operand: Operand, tensor: Tensor) -> Tensor:
        ramp = torch.linspace(_NUDGE, 2 * _NUDGE, tensor.numel(), dtype=tensor.dtype, device=tensor.device)
        return torch.where(tensor == 0, ramp.view(tensor.shape), tensor)

    if birth.wider is None or birth.invocation.op.pointwise:
        return False
    nudged = rerun(birth.invocation, birth.output, torch.float64, nudge)
    return nudged is not None and not (yield [(birth.positions & ~nudged.isfinite()).any()])[0]


@shows("division_by_zero")
def _divides_by_a_zero_moment(birth: Birth) -> Asking[bool]:
    """Returns whether a fused optimizer divided by zero. Its operands are overwritten, so this reads the new state."""
    named = birth.invocation.named
    moments = named.get("exp_avg_sqs") or named.get("state_sums")
    if birth.event.base not in ops.FUSED_OPTIMIZERS or not moments or named["eps"] > FP32.subnormal / 2:
        return False
    moment = next(output.get() for output in birth.invocation.outputs if output.replaces is moments[0])
    return moment is not None and bool((yield [(birth.positions & (moment == 0)).any()])[0])


@shows("domain")
def _is_undefined_there(birth: Birth) -> bool:
    base, pointwise = birth.event.base, bool(birth.sample) and all(value == value for value in birth.sample)
    negative_variance = base in ops.BATCH_NORMS and birth.wider == "nan"
    return birth.kind == NAN and ((pointwise and base not in ops.MOVES) or negative_variance)


@shows("overflow")
def _can_only_have_grown(birth: Birth) -> bool:
    return birth.kind != NAN and birth.event.base in ops.GROWS | ops.FUSED_OPTIMIZERS


def gather_evidence(
    invocation: Invocation, output: Operand, event: Event, fresh: Tensor | None, change: OperandChange | None
) -> Asking[Event]:
    """Returns the event with evidence about what the op made, at `fresh` or else at every such position."""
    if (result := comparable(output)) is None:
        return event
    found, births = {}, []
    for kind, test in ((NAN, torch.isnan), (INF, torch.isinf)):
        if event.made & kind:
            positions = test(result) if fresh is None else test(result) & fresh
            births.append(Birth(invocation, output, event, kind, positions))
            yield from _compare_with_wider(births[-1], change)
    births = [birth for birth in births if birth.wider != "absent"]
    peak = max((birth.magnitude or 0.0 for birth in births), default=0.0)  # an inf inside can end as a NaN
    for birth in births:
        birth.magnitude = peak if birth.wider == "finite" else None
        cause = yield from _first_shown(birth)
        found[birth.kind] = Evidence(cause, birth.wider, birth.magnitude, birth.sample, _rounding(birth))
    return event._replace(nan_evidence=found.get(NAN), inf_evidence=found.get(INF))


def is_finite_when_run_again(invocation: Invocation, output: Operand, event: Event) -> Asking[bool]:
    """Returns whether a rerun of the op is finite. If so, untraced code overwrote its result or its operands."""
    op, largest = invocation.op, format_of(event.stats.dtype).largest
    evidence = list(filter(None, (event.nan_evidence, event.inf_evidence)))
    fits = evidence and all(each.wider == "finite" and (each.magnitude or 0.0) <= largest for each in evidence)
    widened = any(o.floating and o.dtype.itemsize < output.dtype.itemsize for o in invocation.inputs)
    if fits and op.aten and not op.random and not widened:
        with suppress(torch.OutOfMemoryError):
            again = rerun(invocation, output, output.dtype)
            return again is not None and bool((yield [again.isfinite().all()])[0])
    return False


def _first_shown(birth: Birth) -> Asking[str]:
    for cause, check in _CHECKS:
        answer = check(birth)
        if (yield from answer) if isinstance(answer, Generator) else answer:
            return cause
    return "unknown"


def _compare_with_wider(birth: Birth, change: OperandChange | None) -> Asking[None]:
    made = birth.positions
    if birth.invocation.op.attention and (inside := (yield from look_inside(birth.invocation, birth.output))):
        birth.wider, birth.magnitude = ("finite", inside.peak) if inside.peak < float("inf") else ("nan", None)
    for dtype in wider_dtypes(birth.output.dtype):
        if (again := rerun(birth.invocation, birth.output, dtype, change)) is None:
            break
        peak, present = yield [torch.where(made, again.abs(), 0.0).amax(), made.any()]
        if not present:  # in this slice
            birth.wider = "absent"
            return
        if peak < float("inf"):
            birth.wider, birth.magnitude, birth.positions = "finite", peak, made
            break
        birth.wider, birth.positions = "inf" if peak == peak else "nan", made & ~again.isfinite()
    if birth.invocation.op.pointwise and birth.invocation.is_rerunnable:
        at = birth.positions.flatten().to(torch.uint8).argmax()
        picked = [_pick(arg, birth.positions.shape, at) for arg in birth.invocation.args]
        numbers = iter((yield [one for one in picked if isinstance(one, Tensor)]))
        birth.sample = tuple(next(numbers) if isinstance(one, Tensor) else one for one in picked)


def _pick(arg: Any, shape: torch.Size, at: Tensor) -> Tensor | float | None:
    arg = arg[0] if isinstance(arg, list) and len(arg) == 1 else arg
    if not isinstance(arg, Operand):
        return float(arg) if type(arg) in (int, float) else None
    tensor = comparable(arg)
    if (
        tensor is None
        or tensor.dim() > len(shape)
        or any(a not in (1, b) for a, b in zip(tensor.shape[::-1], shape[::-1]))
    ):
        return None
    element = tensor.reshape(()) if tensor.numel() == 1 else tensor.expand(shape).take(at.to(tensor.device))
    return element.abs() if element.is_complex() else element


def _rounding(birth: Birth) -> RoundedZero | None:
    """Returns the rounding that made an operand 0 at the failing position.

    It tries the divisor, which is last, first.
    """
    for operand in reversed(birth.invocation.inputs):
        if isinstance(operand.key, int) and operand.key < len(birth.sample) and birth.sample[operand.key] == 0:
            return operand.value.rounding
    return None
