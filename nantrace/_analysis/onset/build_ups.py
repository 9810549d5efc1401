"""Explains an alarm by growth over many steps, and finds the metric that shows each cause."""

import math
from collections.abc import Hashable, Iterable

from ..._data.metrics import Probe, StepMetrics, Trouble

_GROWN = 10
_LARGE_LOGIT, _ONE_HOT = 1000.0, 0.9


def of_attention(probes: list[Probe], best_step: int) -> Trouble | None:
    """Explains a loss that has risen since `best_step` by attention logits.

    Some models have large logits from the start, so the logits must have grown.
    """
    if not probes or not probes[-1].attention:
        return None
    module, now = max(probes[-1].attention.items(), key=lambda item: item[1])
    series = {probe.step: probe.attention[module].largest_logit for probe in probes if module in probe.attention}
    before = series[max((step for step in series if step <= best_step), default=min(series))]
    if now.largest_logit < max(_LARGE_LOGIT, _GROWN * before) or now.sharpness < _ONE_HOT:
        return None
    return Trouble(best_step, "attention_logits", before, now.largest_logit, series=series, subjects=(module,))


def of_activations(probes: list[Probe], module: Hashable) -> Trouble | None:
    """Returns the growth of that module's output, or of the largest output if the module was not probed."""
    if len(probes) < 3:
        return None
    if module not in probes[-1].peaks:
        module = max(probes[-1].peaks, key=lambda each: probes[-1].peaks[each])
    series = {probe.step: peak for probe in probes if 0 < (peak := probe.peaks.get(module, 0.0)) < math.inf}
    peaks = list(series.values())
    if len(peaks) < 3 or max(peaks[-3:]) < _GROWN * peaks[0]:
        return None
    step = next(step for step, peak in series.items() if peak > _GROWN**0.5 * peaks[0])
    return Trouble(step, "diverging", peaks[0], max(peaks[-3:]), "activation", series, (module,))


def series_of(trouble: Trouble, steps: Iterable[StepMetrics]) -> dict[int, float]:
    return {step.step: value for step in steps if (value := _figure_of(trouble, step)) is not None}


def _figure_of(trouble: Trouble, step: StepMetrics) -> float | None:
    if trouble.cause == "optimizer_reset":
        return step.with_state
    if trouble.cause == "weights_replaced":
        return max(step.replaced.values(), default=None)
    if trouble.cause == "bad_batch":
        spread = step.batch.get(trouble.subjects[0])
        if spread is None:
            return None
        return spread.peak if trouble.figure == "peak" else spread.deviation
    return step.update
