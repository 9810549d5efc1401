"""Computes the largest loss scale at which a step's gradients fit."""

import math

from .._data.findings import Culprit, SafeScale
from .._data.formats import format_of, is_narrow, power_below
from .._data.record import Record


def find_safe_scale(record: Record, culprits: list[Culprit]) -> SafeScale | None:
    culprits = [culprit for culprit in culprits if culprit.origin.phase != "optimizer"]
    used = culprits[0].scale if culprits else record.scale_used or 1.0
    if not _has_a_safe_scale(record, culprits) or used is None or not 0 < used < math.inf:
        return None
    measured = _limits_of_the_passes(record)
    predicted = not culprits and (not measured or record.dtype != "float16")
    limits = [] if predicted else measured
    if (predicted or not record.ops) and (peak := _peak_gradient(record)):
        limits.append(used * format_of(record.dtype).largest / peak)
    limits += [_limit_set_by(culprit, used) for culprit in culprits]
    limit = min(limits, default=math.inf)
    return SafeScale(power_below(limit), used, predicted) if 0 < limit < math.inf else None


def _has_a_safe_scale(record: Record, culprits: list[Culprit]) -> bool:
    if not record.passes or record.cut_short:
        return False
    if not culprits:
        return is_narrow(record.dtype)  # any other format needs no scale
    return all(culprit.origin.cause == "loss_scale" for culprit in culprits)


def _limits_of_the_passes(record: Record) -> list[float]:
    return [(each.scale or 1.0) * each.fits for each in record.passes if each.fits and each.scale != math.inf]


def _limit_set_by(culprit: Culprit, used: float) -> float:
    scale, magnitude = culprit.scale or used, culprit.origin.magnitude
    return scale * format_of(culprit.event.stats.dtype).largest / magnitude if magnitude else scale / 2


def _peak_gradient(record: Record) -> float:
    """Returns the largest gradient. It skips a scalar's, which is the loss's own and stays in fp32."""
    outputs = [layer.gradient for layer in record.layers if layer.gradient and layer.gradient.size > layer.calls]
    weights = [layer.parameter_gradient for layer in record.layers if layer.parameter_gradient]
    return max((stats.peak for stats in outputs + weights), default=0.0)
