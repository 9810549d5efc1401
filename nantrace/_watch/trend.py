"""Notices a layer whose peak is climbing towards the format's limit."""

import itertools
import math
from collections import defaultdict, deque

from .._data.findings import Climb
from .._data.formats import FP16, NEAR, is_power_of_two
from .._data.record import Record

FLOOR = FP16.largest / 256  # below this, growth is ordinary training
_SAMPLES, _HORIZON = 6, 100  # the horizon is in steps, or ten samples if that is longer
_MAX_WARNINGS = 16


class _PeakSamples:
    """A layer's latest samples, and the highest of the older half of them all."""

    def __init__(self) -> None:
        self.latest: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)
        self.count = 0
        self.highest = 0.0
        self.at_last_doubling = 0.0  # the highest, when the count last reached a power of two
        self.usual = 0.0  # and at the one before

    def add(self, step: int, peak: float) -> None:
        self.latest.append((step, peak))
        self.count += 1
        self.highest = max(self.highest, peak)
        if is_power_of_two(self.count):
            self.usual, self.at_last_doubling = self.at_last_doubling, self.highest


class Trend:
    def __init__(self, every: int) -> None:
        self.horizon = max(_HORIZON, 10 * every)
        self._peaks: defaultdict[str, _PeakSamples] = defaultdict(_PeakSamples)
        self._warned: set[str] = set()
        self._count = 0

    def add(self, step: int, record: Record) -> Climb | None:
        parents = {layer.parent for layer in record.layers}
        climbing = {}
        for layer in record.layers:
            if layer.peak and not (layer.activation and layer.activation.kinds):
                self._peaks[layer.name].add(step, layer.peak)
                if (left := self._steps_left(self._peaks[layer.name])) is not None:
                    climbing[layer.name] = left
        # Layers that climb together share one cause, and get one warning.
        news = bool(climbing) and self._warned.isdisjoint(climbing) and self._count < _MAX_WARNINGS
        self._warned.update(climbing)
        if not news:
            return None
        self._count += 1
        name = min(climbing, key=lambda name: (climbing[name], name in parents))
        return Climb(name, self._peaks[name].latest[0], self._peaks[name].latest[-1], climbing[name])

    def _steps_left(self, peaks: _PeakSamples) -> float | None:
        """Returns the number of steps until the limit, if the peak is growing and will reach it soon."""
        samples = list(peaks.latest)
        (then, before), (now, peak) = samples[0], samples[-1]
        if len(samples) < 3 or not max(FLOOR, before * 1.02) <= peak <= FP16.largest:
            return None
        # Batches differ, so growth counts only once it is well clear of the layer's earlier range.
        margin = 1.2 if peaks.count >= 16 else 1.5
        if min(value for _, value in samples[-2:]) < peaks.usual * margin:
            return None
        rate = math.log(peak / before) / (now - then)
        near = peak >= FP16.largest / NEAR
        if not near:  # the slowest recent rate, so that one odd batch is no trend
            rate = min(math.log(b / a) / (t - s) for (s, a), (t, b) in itertools.pairwise(samples[-4:]))
        left = math.log(FP16.largest / peak) / rate if rate > 0 else math.inf
        horizon = 10 * self.horizon if near else self.horizon
        return left if left <= horizon else None
