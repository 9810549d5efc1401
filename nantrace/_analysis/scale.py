"""The largest loss scale at which a step's gradients fit."""

import math

from .._data.findings import Culprit, SafeScale
from .._data.formats import format_of, is_narrow, power_below
from .._data.record import Record


def find_safe_scale(record: Record, culprits: list[Culprit]) -> SafeScale | None:
    culprits = [culprit for culprit in culprits if culprit.origin.phase != "optimizer"]
    if not culprits and not is_narrow(record.dtype):  # such a format needs no scale
        return None
    if not record.passes or record.cut_short or any(culprit.origin.cause != "loss_scale" for culprit in culprits):
        return None
    used = next((culprit.scale for culprit in culprits), record.scale_used or 1.0)
    if used is None or not 0 < used < math.inf:
        return None
    limits = [(each.scale or 1.0) * each.fits for each in record.passes if each.fits and each.scale != math.inf]
    predicted = not culprits and (not limits or record.dtype != "float16")
    if predicted or not record.ops:
        peak = _peak_gradient(record)
        limits = [] if predicted else limits
        limits += [used * format_of(record.dtype).largest / peak] if peak else []
    for culprit in culprits:
        scale, magnitude = culprit.scale or used, culprit.origin.magnitude
        limits.append(scale * format_of(culprit.event.stats.dtype).largest / magnitude if magnitude else scale / 2)
    if not limits or not 0 < min(limits) < math.inf:
        return None
    return SafeScale(power_below(min(limits)), used, predicted)


def _peak_gradient(record: Record) -> float:
    """A scalar's gradient is the loss's own, which stays in fp32."""
    outputs = [layer.gradient for layer in record.layers if layer.gradient and layer.gradient.size > layer.calls]
    weights = [layer.parameter_gradient for layer in record.layers if layer.parameter_gradient]
    return max((stats.peak for stats in outputs + weights), default=0.0)
