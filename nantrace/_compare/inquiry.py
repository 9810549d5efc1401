"""Asks in order whether anything is imprecise, whether this step can show it, what causes it, and what fixes it."""

import sys
from collections.abc import Iterator
from typing import Any

from .._analysis import build_graph
from .._data.comparison import FIX_FACTOR, Comparison, PrecisionFix, RoundingCause, Symptom
from .._data.failures import Guard, is_out_of_memory
from .._data.findings import MAX_SCALE, AbsorbedOverflow, Findings
from .._fix import names_to_paste, outermost, scaler_device
from .._rerun import Progress, Rerunnable, trial_of
from .._torch import private
from .._torch.model import ModelIndex, NamedRoots, is_within
from .._torch.tensors import dtype_name
from .constants import find_rounded_buffer
from .gradient import Gradient
from .search import RoundingSearch
from .step import Recording, parameters_in, record_step
from .tape import HALF
from .updates import Move, UpdateTrial, moves_in, pooled

_TRIES = 3  # of a remedy
NO_MEMORY = "it ran out of memory. compare needs up to 2.5 times the memory of a normal step: try a smaller batch"


class _CompareGuard(Guard):
    """A guard for which running out of memory, or an optimizer that cannot step by itself, is not an internal error."""

    strict = True

    def is_ours(self, error: Exception) -> bool:
        return self.strict and not is_out_of_memory(error)

    def reason_for(self, error: Exception) -> str | None:
        return NO_MEMORY if is_out_of_memory(error) else None


class Inquiry:
    def __init__(self, step: Rerunnable, scaler: Any, optimizer: Any) -> None:
        self.step, self.scaler, self.optimizer = step, scaler, optimizer
        self.scale: float | None = scaler.get_scale() if scaler else None
        self.guard, self.progress, self.stage = _CompareGuard(), Progress("nantrace.compare"), "measuring"

    def tick(self) -> None:
        self.progress.tick(self.stage)

    def run(self) -> Comparison | Findings:
        """Findings, if the step has an inf or NaN."""
        recording = record_step(self.step, [], self.scale, self.scaler)
        if recording.found.origin is not None:
            return recording.found
        moves = self._moves_of_the_optimizer(recording)
        if isinstance(moves, Findings):
            return moves
        self.result, gradient = self._measure(recording, self.scale, moves)
        if gradient:
            with self.guard("measure the rounding of the buffers"):
                self.result = self.result._replace(rounded=find_rounded_buffer(recording, gradient))
        del recording
        if gradient and self.result.symptom:
            with self.guard("find the cause"):
                self._locate(gradient)
        del gradient
        self.stage = "trying a fix"
        with self.guard("try a fix"):
            self.result = self.result._replace(precision_fix=self._find_a_fix())
        return self.result._replace(gaps=(*self.result.gaps, *self.guard.notes))

    def _moves_of_the_optimizer(self, passes: Recording) -> list[Move] | Findings:
        moves: list[Move] = []
        if self.optimizer is None:
            return moves
        gradients = {label: taped.value for label, taped in passes.gradients.items()}
        update = UpdateTrial(self.step, self.optimizer, gradients, self.scale)
        self.guard.strict = False
        with self.guard("try the optimizer's update"):
            for recording in update.recordings(self.tick):
                if recording.found.origin is not None:
                    return self._trace_with_update()
                moves += moves_in(recording, in_forward=False)
        self.guard.strict = True
        return moves

    def _trace_with_update(self) -> Findings:
        with trial_of(self.step, [], self.scale, more=[self.optimizer]) as trial:

            def update() -> None:
                for weight in {weight for _, weight in parameters_in(trial.rerun.index)}:
                    if weight.grad is not None:
                        weight.grad.div_(self.scale or 1.0)
                private.step_without_hooks(self.optimizer)

            for group in self.optimizer.param_groups:
                for weight in group["params"]:
                    trial.rerun.set_gradient_aside(weight)
            return trial.trace(then=update, scaler=self.scaler)

    def _measure(
        self, recording: Recording, scale: float | None, moves: list[Move]
    ) -> tuple[Comparison, Gradient | None]:
        recorder, gradient = recording.recorder, None
        made = {view.dtype for op in recorder.tape for view in op.outputs}
        halves = any(weight.dtype in HALF for weight in recording.weights)
        result = Comparison(recording.found, tuple(dtype_name(dtype) for dtype in HALF if dtype in made), scale)
        result = result._replace(lost=pooled(moves), untried_update=halves and self.optimizer is None)
        result = result._replace(of_outputs=bool(recording.outputs))
        result = result._replace(dropped_dropout=recorder.dropped_dropout, gaps=tuple(recorder.guard.notes))
        with self.guard("run the step in fp32"):
            if not result.gaps:
                result = result._replace(lost=pooled(moves + moves_in(recording, in_forward=True)))
                gradient = Gradient(recording, self.tick)
        if gradient is None:
            return result, None
        gaps = [op.gap for op in gradient.plan.ops if op.gap]
        gaps += [f"{name} has no fp32 kernel, so its own rounding was not measured" for name in gradient.kept_narrow]
        errors, symptom = gradient.errors, next(iter(gradient.symptoms()), None)
        result = result._replace(error=min(errors.of(None), sys.float_info.max), errors=errors.by_module())
        return result._replace(losses=gradient.losses, symptom=symptom, gaps=tuple(dict.fromkeys(gaps))), gradient

    def _locate(self, gradient: Gradient) -> None:
        symptoms, self.stage = gradient.symptoms(), "finding the cause"
        first = symptoms[0]
        self._blame(gradient, first)
        values = self.result.blame and self.result.blame.values
        if self.result.of_outputs:
            return
        # An offset that takes up the digits is a fault however small the gradient is.
        if first.site or not self.result.formats or (values and first.size / values.offset < first.limit):
            return
        excused = gradient.near_convergence(symptoms, self.result.formats[-1])
        if first.kind == "whole" and first in excused:
            self.result = self.result._replace(convergence=excused[first], blame=None, unexplained=False)
        elif first in excused:  # one module's gradient may well pass through 0
            errors = {name: e for name, e in self.result.errors.items() if name not in {s.module for s in excused}}
            self.result = self.result._replace(errors=errors, symptom=None, blame=None, unexplained=False)
            if other := next((symptom for symptom in symptoms if symptom not in excused), None):
                self._blame(gradient, other)

    def _blame(self, gradient: Gradient, symptom: Symptom) -> None:
        self.result = self.result._replace(symptom=symptom)
        classes: dict[str | None, str] = {module.name: module.type for module in self.result.found.modules}
        blame = RoundingSearch(gradient.gauge(symptom), symptom, classes).blame()
        if blame is not None and blame.cause == "underflow" and _has_overflowed(blame, self.result.found):
            blame = blame._replace(cause="overflow", phase="forward", values=None)
        self.result = self.result._replace(blame=blame, unexplained=blame is None)

    def _find_a_fix(self) -> PrecisionFix | None:
        result = self.result
        if result.is_off and result.blame:
            precision_fix = self._fix_by_scale(result.blame)
            return precision_fix or next(
                filter(None, (self._try(names, self.scale)[0] for names in self._to_widen())), None
            )
        if result.lost and not result.is_off and all(lost.label.role == "buffer" for lost in result.lost):
            return self._try([lost.label.module or "" for lost in result.lost], self.scale)[0]
        return None

    def _fix_by_scale(self, blame: RoundingCause) -> PrecisionFix | None:
        """Tries a loss scale as the fix. A quarter of the largest that fits leaves a margin for the next batch."""
        found: Findings = self.result.found
        scale = MAX_SCALE * 2
        for _ in range(_TRIES if (blame.cause, blame.phase) == ("underflow", "backward") else 0):
            scale = min(found.safe_scale.largest / 4 if found.safe_scale else scale / 256, scale / 2)
            if scale <= (self.scale or 1):
                break
            precision_fix, found = self._try([], scale)
            if found.origin is None:
                return precision_fix
        return None

    def _to_widen(self) -> Iterator[list[str]]:
        """Yields modules to try in fp32: the blamed ones, then their inputs too, then their non-root parents."""
        assert self.result.blame is not None
        found, blamed = self.result.found, [site.module for site in self.result.blame.sites]
        parents = {module.name: module.parent for module in found.modules}
        names = [name for name in dict.fromkeys(blamed) if name and name in parents]
        if not names:
            if lead := self.result.blame.lead:  # what follows it may then stay in fp32, as a residual stream does
                yield [lead]
            return
        yield names
        feeders = _feeders_of(names, found)
        if 0 < len(feeders) <= 2 * len(names):
            yield list(dict.fromkeys(feeders + names))
        if all(parents[name] for name in names):
            yield list(dict.fromkeys(parents[name] or "" for name in names))

    def _try(self, names: list[str], scale: float | None) -> tuple[PrecisionFix | None, Findings]:
        names = outermost(names)
        self.tick()
        recording = record_step(self.step, names, scale)
        if recording.found.origin is not None:
            return None, recording.found
        before, (after, gradient) = self.result, self._measure(recording, scale, [])
        if gradient is None:
            return None, recording.found
        left = gradient.size_of(before.symptom) if before.symptom else 0.0
        if not _is_fixed(before, after, left):
            return None, recording.found
        model = self.step.model
        device = scaler_device(ModelIndex(model))
        pasted = names_to_paste(model, names) if isinstance(model, NamedRoots) else {"model": names}
        return PrecisionFix(names, pasted, scale if scale != self.scale else None, left, device), recording.found


def _has_overflowed(blame: RoundingCause, found: Findings) -> bool:
    """Returns whether the blamed sites overflowed. More range fixes both that and an underflow."""
    overflowed = {hazard.event.site.module for hazard in found.hazards if isinstance(hazard, AbsorbedOverflow)}
    if not blame.sites:
        return bool(overflowed) and blame.phase == "forward"
    return any(site.module in overflowed for site in blame.sites)


def _feeders_of(names: list[str], found: Findings) -> list[str]:
    modules = [module.name for module in found.modules]
    graph = build_graph(modules, found.record.flow)
    inside = [module for module in modules if any(is_within(module, name) for name in names)]
    feeders = (feeder for module in inside for feeder in graph.predecessors(module))
    return list(dict.fromkeys(feeder for feeder in feeders if feeder not in inside))


def _is_fixed(before: Comparison, after: Comparison, left: float) -> bool:
    """Returns whether a fix worked. `left` is the size that the first symptom has afterwards."""
    if after.error is None or before.error is None:
        return False
    if not after.symptom and not after.lost:
        return True
    if not (before.is_off and before.symptom):
        return False
    return after.error < before.error / FIX_FACTOR and left < before.symptom.size / FIX_FACTOR
