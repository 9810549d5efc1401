"""Notices a layer whose peak is climbing towards the format's limit."""

from __future__ import annotations

import itertools
import math
from collections import deque

from .._analysis.words import module_name
from .._diagnosis import StepWarning
from .._formats import NEAR, format_of, number
from .._record import Record

_LIMIT = format_of("float16").largest
FLOOR = _LIMIT / 256  # below this, growth is ordinary training
_SAMPLES, _HORIZON = 6, 100  # the horizon is in steps, or ten samples if that is longer
_MAX_WARNINGS = 16


class Trend:
    def __init__(self, every: int) -> None:
        self.horizon = max(_HORIZON, 10 * every)
        self._peaks: dict[str, deque[tuple[int, float]]] = {}
        self._warned: set[str] = set()
        self._count = 0

    def add(self, step: int, record: Record) -> StepWarning | None:
        parents = {layer.parent for layer in record.layers}
        climbing = {}
        for layer in record.layers:
            if layer.peak and not (layer.activation and layer.activation.kinds):
                samples = self._peaks.setdefault(layer.name, deque(maxlen=_SAMPLES))
                samples.append((step, layer.peak))
                if (left := self._steps_left(list(samples))) is not None:
                    climbing[layer.name] = left
        # Layers that climb together share one cause, and get one warning.
        news = bool(climbing) and self._warned.isdisjoint(climbing) and self._count < _MAX_WARNINGS
        self._warned.update(climbing)
        if not news:
            return None
        self._count += 1
        name = min(climbing, key=lambda name: (climbing[name], name in parents))
        (then, before), (_, now) = self._peaks[name][0], self._peaks[name][-1]
        return StepWarning(
            "climbing",
            name,
            f"Step {step}: the peak of {module_name(name)} has climbed from {number(before)} to {number(now)} in "
            f"{step - then} steps. At that rate it passes fp16's limit, {number(_LIMIT)}, "
            f"in about {climbing[name]:,.0f} "
            "more. Keep it in fp32 or use bfloat16, or slow its growth with a norm or weight decay.",
        )

    def _steps_left(self, samples: list[tuple[int, float]]) -> float | None:
        peak = samples[-1][1]
        if len(samples) < 3 or not FLOOR <= peak <= _LIMIT:
            return None
        rates = [math.log(b / a) / (later - earlier) for (earlier, a), (later, b) in itertools.pairwise(samples)]
        near = peak >= _LIMIT / NEAR
        # The slowest recent rate, so that one odd batch is no trend; near the limit, the overall rate is enough.
        rate = sum(rates) / len(rates) if near and sum(r > 0 for r in rates) > len(rates) / 2 else min(rates[-4:])
        if rate <= 0 or peak < 1.02 * samples[0][1]:
            return None
        left = math.log(_LIMIT / peak) / rate
        return left if left <= self.horizon * (10 if near else 1) else None
