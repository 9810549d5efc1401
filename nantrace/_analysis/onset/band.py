"""Computes the band of usual values for a run's loss."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ..._data.metrics import StepMetrics

WINDOW, LAG = 50, 5  # steps
_ENOUGH = 10  # losses, to know their scatter by
_LEAST_RISE, _RISE_WHILE_UNSURE = 0.25, 2.0  # over the median, as shares of it


class Band(NamedTuple):
    middle: float
    ceiling: float  # a loss above it has left the band


def band_of(steps: Sequence[StepMetrics]) -> Band | None:
    losses = sorted(each.loss for each in steps if math.isfinite(each.loss))
    if not losses:
        return None
    middle = statistics.median(losses)
    if len(losses) < _ENOUGH:
        return Band(middle, losses[-1] + _RISE_WHILE_UNSURE * abs(middle))
    return Band(middle, max(losses[-1], middle + _LEAST_RISE * abs(middle)))


def moved_up_to(band: Band, loss: float) -> Band:
    """Returns the band moved up to that loss, with its scatter in proportion."""
    if not band.middle < loss < math.inf:
        return band
    scatter = (band.ceiling - band.middle) / abs(band.middle) if band.middle else math.inf
    rise = min(scatter, _RISE_WHILE_UNSURE)
    return Band(loss, max(band.ceiling, loss + rise * abs(loss)))


def band_before(steps: Sequence[StepMetrics], at: int) -> Band | None:
    """Returns the band before a step. It lags, so that the start of a rise does not widen it."""
    end = max(at - LAG, 1)
    return band_of(steps[max(end - WINDOW, 0) : end])


def departure(steps: Sequence[StepMetrics]) -> int | None:
    """Returns the index at which the loss left its band, if it is still outside at the end."""
    earliest = len(steps)  # of those outside
    for at in reversed(range(1, len(steps))):
        band = band_before(steps, at)
        if band is not None and steps[at].loss > band.ceiling:
            earliest = at
        elif earliest - at > LAG:
            break
    return earliest if earliest < len(steps) else None
