"""Tries guards at the call where an inf or NaN was born, and tells a real fix from one that only hides a bug."""

import math
from typing import Any

import torch
from torch import Tensor

from .._data import ops
from .._data.diagnosis import UNDEFINED, Origin
from .._data.experiments import Guarded, OperandRange, Refuted
from .._rerun import Progress, Rerunnable
from .._torch.tensors import PLAIN, dtype_name
from .calls import MEET_A_MASK, CallWatcher, Line, ObservedCall, OperandGuard, SourceCall
from .edits import edits_for
from .trials import Outcome, experiment

_MOST_GUARDS = 4
_CLOSE = 0.01  # a loss that was finite, and results that were fine, may move by this share
_ROUNDING = 1e-3  # an operand may lie so far outside the domain
_POSITIVE = (0.0, math.inf)
_DOMAINS = ops.DOMAINS | {"reciprocal": _POSITIVE}
# Each constant with its tighter twin. In fp16 a smaller floor is 0, and 1 less a smaller margin is 1.
_FLOORS, _FLOORS_IN_FP16 = [(1e-6, 1e-8), (1e-12, 1e-14), (1e-20, 1e-22)], [(1e-4, 1e-6)]
_MARGINS = {torch.float16: (1e-3, 5e-4), torch.bfloat16: (1e-2, 8e-3)}
_KEEPS_THE_SIGN = "{0}.masked_fill({0} == 0, 1)"


class GuardSearch:
    """Searches for guards that fix the step. `first` is a trial of the unchanged step."""

    def __init__(self, step: Rerunnable, progress: Progress, first: Outcome) -> None:
        self._step, self._progress, self._first = step, progress, first
        had_a_loss = first.loss is not None and math.isfinite(first.loss) and not first.found.raised_on_it
        self._loss_before = first.loss if had_a_loss else None
        self.operand: OperandRange | None = None  # of the first call that could be to blame

    def run(self) -> Guarded | Refuted | None:
        """Returns None if no guard is known for that call."""
        return self._add_a_guard([], self._first)

    def _try(
        self, guards: list[OperandGuard], line: Line | None = None
    ) -> tuple[Outcome, dict[SourceCall, list[ObservedCall]]]:
        watcher = CallWatcher(guards, line)
        return experiment(self._step, self._progress, "with a guard", watcher.during), watcher.calls

    def _add_a_guard(self, guards: list[OperandGuard], outcome: Outcome) -> Guarded | Refuted | None:
        """Tries one more guard at the outcome's origin. If several are refuted, it returns the first refutation."""
        origin, refuted = outcome.found.origin, None
        if origin is None or origin.cause not in UNDEFINED or not (origin.file and origin.line):
            return None
        _, calls = self._try(guards, (origin.file, origin.line))
        for place, made in calls.items():
            if (place.file, place.line) != (origin.file, origin.line) or any(each.place == place for each in guards):
                continue
            call = next((each for each in made if _is_suspect(place.op, each, origin)), None)
            for guard in () if call is None else _candidates(place, call, origin):
                assert call is not None
                self.operand = self.operand or _described(guard, call)
                # With a finite loss, a value that is far outside has been discarded, as `where` does.
                outside = _far_outside(guard, made) if self._loss_before is None else None
                result = outside or self._judge([*guards, guard])
                if isinstance(result, Guarded):
                    return result
                refuted = refuted or result._replace(maker=result.maker or call.makers[guard.operand])
        return refuted

    def _judge(self, guards: list[OperandGuard]) -> Guarded | Refuted:
        outcome, calls = self._try(guards)
        if not outcome.is_finite:
            return (len(guards) < _MOST_GUARDS and self._add_a_guard(guards, outcome)) or Refuted("fails")
        before = self._loss_before
        if before is not None:
            if not math.isclose(outcome.loss or 0.0, before, rel_tol=_CLOSE, abs_tol=1e-5):
                return Refuted("loss")
        elif any(_moves_what_was_fine(guard, call) for guard in guards for call in calls.get(guard.place, ())):
            return Refuted("moves")
        elif self._follows_the_constant(guards, outcome):
            return Refuted("pole")
        edits = edits_for(guards)
        return Guarded(edits, outcome.loss, before) if edits else Refuted("unwritten")

    def _follows_the_constant(self, guards: list[OperandGuard], outcome: Outcome) -> bool:
        if all(guard.tighter == guard.template for guard in guards):
            return False
        twin, _ = self._try([guard._replace(template=guard.tighter) for guard in guards])
        if not twin.is_finite:
            return True
        sizes = [(_size_of(twin), _size_of(outcome)), (twin.gradient_norm, outcome.gradient_norm)]
        return any(not tight <= 2 * usual + 1e-3 for tight, usual in sizes)


def _size_of(outcome: Outcome) -> float:
    """Returns the size of the trial's loss, or of its outputs if it has no loss."""
    floats = [each.float().nan_to_num(0.0, 0.0, 0.0) for each in outcome.outputs if each.is_floating_point()]
    return abs(outcome.loss) if outcome.loss is not None else math.hypot(*(float(each.norm()) for each in floats))


def _position_in(op: str) -> int:
    """Returns the position of the operand that has a restricted domain."""
    return 1 if op == "div" else 0


def _is_float(value: Any) -> bool:
    return type(value) in PLAIN and value.is_floating_point() and value.layout is torch.strided and value.numel() > 0


def _is_suspect(op: str, call: ObservedCall, origin: Origin) -> bool:
    """Returns whether this call may be the origin. A line may have harmless calls of the same op."""
    if origin.cause in ("inf_arithmetic", "masked_row"):
        return op in MEET_A_MASK and any(_is_float(each) and each.isneginf().any() for each in call.operands[:2])
    blamed = ops.base_name(origin.op or "")
    if op != blamed and (op, blamed) not in (("div", "reciprocal"), ("pow", "sqrt"), ("pow", "rsqrt")):  # as in 1 / x
        return False
    operand = call.operands[_position_in(op)] if len(call.operands) > _position_in(op) else None
    if op == "div":
        return operand is not None and bool(torch.as_tensor(operand == 0).any())
    if op not in _DOMAINS or operand is None or not _is_float(operand):
        return False
    low, high = _DOMAINS[op]
    is_at_the_edge = bool(((operand <= low) | (operand >= high)).any())
    return is_at_the_edge if origin.phase == "backward" else not call.plain.isfinite().all()


def _candidates(place: SourceCall, call: ObservedCall, origin: Origin) -> list[OperandGuard]:
    """Returns the guards to try, the most common first."""
    if origin.cause in ("inf_arithmetic", "masked_row"):
        at = next(at for at, each in enumerate(call.operands) if _is_float(each) and each.isneginf().any())
        floors = ("-3e2", "-3e4") if call.operands[at].dtype is torch.float16 else ("-1e9", "-1e11")
        return [OperandGuard(place, at, *(f"{{0}}.clamp(min={floor})" for floor in floors))]
    at = _position_in(place.op)
    operand, divides_nothing = call.operands[at], not call.plain.isinf().any()
    if not _is_float(operand):  # a count
        template = "{0}.clamp(min=1)" if isinstance(operand, Tensor) else "max({0}, 1)"
        is_a_count = divides_nothing and (
            isinstance(operand, int) or isinstance(operand, Tensor) and operand.min() >= 0
        )
        return [OperandGuard(place, at, template, template)] if is_a_count else []
    low, high = _DOMAINS.get(place.op, _POSITIVE)
    if (low, high) != _POSITIVE:
        upper = "" if high == math.inf else f", {high:g} - {{margin:g}}"
        forms = (f"{{{{0}}}}.clamp({low:g} + {{margin:g}}{upper})".format(margin=each) for each in _margins(operand))
        return [OperandGuard(place, at, *forms)]
    floors_ = _FLOORS_IN_FP16 if operand.dtype is torch.float16 else _FLOORS[_takes_a_root(place.op) :]
    guards = [OperandGuard(place, at, *(f"{{0}}.clamp(min={each:g})" for each in pair)) for pair in floors_]
    if place.op != "div" or not divides_nothing:
        return guards
    # A floor would turn a negative divisor into a tiny positive one, and a divisor that is all 0 shows no sign.
    is_positive = bool((operand > 0).any() and (operand >= 0).all())
    return [*(guards if is_positive else ()), OperandGuard(place, at, _KEEPS_THE_SIGN, _KEEPS_THE_SIGN)]


def _margins(operand: Tensor) -> tuple[float, float]:
    return _MARGINS.get(operand.dtype, (1e-6, 1e-7))


def _takes_a_root(op: str) -> bool:
    """Returns whether the op takes a root.

    Its result moves by the root of the floor, so the largest floor is skipped.
    """
    return op in ("sqrt", "pow")


def _far_outside(guard: OperandGuard, calls: list[ObservedCall]) -> Refuted | None:
    """Refutes the guard if the operand is too far outside the domain for rounding to be the cause."""
    if guard.place.op not in ops.DOMAINS:
        return None
    low, high = ops.DOMAINS[guard.place.op]
    for operand in (call.operands[guard.operand] for call in calls):
        values = operand[operand.isfinite()].double() if _is_float(operand) else torch.empty(0)
        beyond = float(torch.maximum(low - values, values - high).max()) if values.numel() else 0.0
        if beyond > max(_ROUNDING, 4 * torch.finfo(operand.dtype).eps):
            return Refuted("outside", beyond)
    return None


def _moves_what_was_fine(guard: OperandGuard, call: ObservedCall) -> bool:
    operand, is_fine = call.operands[guard.operand], call.plain.isfinite()
    if guard.place.op in ops.DOMAINS and _is_float(operand) and operand.shape == is_fine.shape:
        low, high = ops.DOMAINS[guard.place.op]
        is_fine &= (operand > low) & (operand < high)
    plain, guarded = call.plain[is_fine].double(), call.result[is_fine].double()
    return bool(plain.numel()) and not (guarded - plain).abs().max() <= _CLOSE * plain.abs().max()


def _described(guard: OperandGuard, call: ObservedCall) -> OperandRange | None:
    operand = call.operands[guard.operand]
    if not _is_float(operand) or not operand.isfinite().all():
        return None
    name = "divisor" if guard.place.op == "div" else "input"
    return OperandRange(
        name, tuple(operand.shape), float(operand.min()), float(operand.max()), dtype_name(operand.dtype)
    )
