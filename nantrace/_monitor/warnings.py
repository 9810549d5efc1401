"""Warns, once for each kind, about problems that stop a run from learning without any inf or NaN."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._compare import lost_updates
from .._data.findings import Findings
from .._data.formats import FP16, is_power_of_two, printable
from .._data.metrics import LayerPeaks, StepMetrics
from .._data.record import Record
from .._data.tally import Tally
from .._replay import Outline, OutlineStep
from .._torch import private
from .._torch.model import gradient_of
from .._torch.tensors import is_readable, local
from .._wording import run_warnings, warning_for
from .names import Names
from .samples import WITHOUT_GRADIENT
from .track import Track
from .updaters import Updater

_STUCK = 0.3  # of the sampled values. Only then is the update tried in fp32.
_TRIED_WEIGHTS, _TRIED_ELEMENTS = 4, 1 << 24
_OVERSHOOT = 20  # times the rate, which is about how far an optimizer moves a weight if it divides by a mean square
_MOST_LOOKS = 4


class RunWarnings:
    def __init__(self, names: Names, tally: Tally, log: logging.Logger) -> None:
        self._names, self._tally, self._log = names, tally, log
        self._hazards: set[str] = set()
        self._tried_while: set[bool] = set()  # the rate was rising, and it was not
        self._looks_at_state = 0

    def _say(self, kind: str, warning: run_warnings.RunWarning) -> None:
        if kind not in self._tally.warnings:
            self._tally.warnings[kind] = warning.in_short
            self._log.warning("nantrace: Warning: %s", warning.message)

    def record_the_largest(self, record: Record) -> None:
        parents = {layer.parent for layer in record.layers}
        layers = [(layer.peak or 0.0, layer.name not in parents, layer.name) for layer in record.layers]
        self._keep_the_largest(layers, uses_fp16="float16" in record.formats)

    def record_sampled_peaks(self, peaks: list[LayerPeaks]) -> None:
        layers = [(each.activation, len(each.name), each.name) for each in peaks if math.isfinite(each.activation)]
        self._keep_the_largest(layers, uses_fp16=any(each.dtype == "float16" for each in peaks))

    def _keep_the_largest(self, layers: Sequence[tuple[float, int, str]], uses_fp16: bool) -> None:
        """Updates the run's largest value. A layer is its peak, its depth for breaking ties, and its name."""
        if uses_fp16:  # a larger value was then held in fp32, where it is safe
            layers = [layer for layer in layers if layer[0] <= FP16.largest]
        peak, _, name = max(layers, key=lambda layer: layer[:2], default=(0.0, 0, ""))
        if peak > (self._tally.largest or (0.0, ""))[0]:
            self._tally.largest = (peak, name)

    def warn_of_hazards(self, found: Findings, step: int, is_early: bool) -> None:
        """Tells what a live trace found. Mistakes in the loop show from the start, so later only overflows count."""
        for warning in map(warning_for, found.hazards):
            is_hidden_overflow = warning.kind == "absorbed_overflow"
            if not is_early and (found.culprits or not is_hidden_overflow):
                continue
            if found.culprits and warning.kind == "poisoned_state":  # the step's report has it
                continue
            # Several mistakes in a loop share that kind, and are told apart by their first words.
            about = warning.message[:40] if warning.kind == "loop" else warning.kind
            if about not in self._hazards:
                self._hazards.add(about)
                when = "" if is_early else f" at step {step:,}"
                self._log.warning("nantrace: Warning%s: %s", when, printable(warning.message))
            if is_hidden_overflow:
                self._tally.warnings[warning.kind] = run_warnings.HIDDEN_OVERFLOW

    def look_at_the_update(self, track: Track, updater: Updater, outline: Outline) -> None:
        """Checks for a negative rate, zero gradients and lost updates. Call it before a healthy update."""
        history, optimizer, weights = track.history, updater.optimizer, updater.weights
        if history.steps and min(history.steps[-1].rates, default=0.0) < 0:
            now = history.steps[-1]
            self._say("negative rate", run_warnings.negative_rate(min(now.rates), now.step))
        if history.count % WITHOUT_GRADIENT == 0 and is_power_of_two(history.count):
            self._look_for_gradients(list(history.steps)[-WITHOUT_GRADIENT:], weights)
        if history.count > 2 and history.steps[-1].scale is None and history.steps[-2].stuck is not None:
            last, now, sampled = history.steps[-2], history.steps[-1], track.followed()
            self._look_for_an_overshoot(last, optimizer, sampled)
            self._try_the_update(last, now, optimizer, sampled, outline)

    def _look_for_gradients(self, steps: Sequence[StepMetrics], weights: list[Tensor]) -> None:
        """Warns if all gradients are zero. It reads this step's in full, because the samples may have missed some."""
        if "no gradient" in self._tally.warnings or any(each.has_gradient for each in steps):
            return
        with private.Quiet():
            gradients = [local(gradient) for weight in weights if (gradient := gradient_of(weight)) is not None]
            if all(gradient is not None and not gradient.any() for gradient in gradients):
                self._say("no gradient", run_warnings.no_gradient(len(steps)))

    def _look_for_an_overshoot(self, last: StepMetrics, optimizer: Any, weights: list[Tensor]) -> None:
        """Warns if the optimizer's state has underflowed and the weights move too far.

        A trial in fp32 cannot show what the state has already lost, because it starts from that state.
        """
        rate, move = max(last.rates, default=0.0), last.largest_move or 0.0
        has_overshot = 0 < _OVERSHOOT * rate < move
        if "lost update" in self._tally.warnings or not has_overshot or self._looks_at_state >= _MOST_LOOKS:
            return
        self._looks_at_state += 1
        for weight in weights:
            if (key := _underflowed_state(optimizer.state.get(weight, {}), weight)) is not None:
                self._say("lost update", run_warnings.overshoot(self._names.of_weight(weight), key, move / rate))

    def _try_the_update(
        self, last: StepMetrics, now: StepMetrics, optimizer: Any, weights: list[Tensor], outline: Outline
    ) -> None:
        """Compares the update with fp32. During a warmup small updates are intended, so only an overshoot counts."""
        is_warming_up = now.rates > last.rates
        is_suspect = (last.stuck or 0.0) > _STUCK or any(weight.dtype is torch.float16 for weight in weights)
        if "lost update" in self._tally.warnings or is_warming_up in self._tried_while or not is_suspect:
            return
        if private.mode_count():  # a live trace would take the trial for the script's own update
            return
        self._tried_while.add(is_warming_up)
        few = [weight for weight in weights if weight.numel() <= _TRIED_ELEMENTS][:_TRIED_WEIGHTS]
        step = OutlineStep([], outline.state, self._names.model_of(outline.entries), None)
        lost = [each for each in lost_updates(step, optimizer, few) if each.overshoot or not is_warming_up]
        if lost:
            self._say("lost update", run_warnings.lost_update(max(lost, key=lambda each: each.overshoot or 0.0)))

    def look_at_a_cast(self, module: nn.Module, before: dict[str, Tensor]) -> None:
        """Warns if a cast to fp16 made a buffer inf.

        Later, such an inf would look like a mask. A large negative value is a mask, and may become -inf.
        """
        for name, new in module.named_buffers(recurse=False):
            old = before.get(name, new)
            if new.dtype is not torch.float16 or old.dtype not in (torch.float32, torch.bfloat16, torch.float64):
                continue
            if type(old) is Tensor and old.layout is torch.strided and is_readable(old) and is_readable(new):
                with private.Quiet():
                    lost = old[new.isposinf().to(old.device) & old.isfinite()]
                    if lost.numel():
                        self._say(
                            "cast", run_warnings.overflow_in_a_cast(type(module).__name__, name, float(lost.max()))
                        )

    def warn_of_unwritten(self, names: list[str]) -> None:
        self._say(f"unwritten {names[0]}", run_warnings.unwritten(names))

    def explain_a_refusal(self, weights: list[Tensor]) -> None:
        """Explains why the scaler raised instead of unscaling these weights' gradients."""
        halves = [weight for weight in weights if weight.grad is not None and weight.grad.dtype is torch.float16]
        if halves:
            owners = [self._names.of_weight(weight)[0] for weight in halves[:8]]
            distinct = list(dict.fromkeys(owners))
            self._say("refused", run_warnings.refused(distinct, len(halves), is_all=len(halves) == len(weights)))


def _underflowed_state(state: dict[str, Any], weight: Tensor) -> str | None:
    """Returns the key of an fp16 second moment that is 0 where another moment shows that there were gradients."""
    alike = {key: value for key, value in state.items() if type(value) is Tensor and value.shape == weight.shape}
    with private.Quiet():
        for key, squares in alike.items():
            if squares.dtype is torch.float16 and squares.min() >= 0:
                if any((other.ne(0) & squares.eq(0)).any() for other in alike.values()):
                    return key
    return None
