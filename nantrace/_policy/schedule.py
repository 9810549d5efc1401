"""Decides which healthy steps are traced as they run. Only a trace sees an overflow that a later op hides."""

import math
from collections.abc import Hashable

from .budget import Budget

FIRST_STEPS = 3  # are all traced, for their warnings
_FIRST_GAP, _GROWTH, _LONGEST_GAP = 13, 4, 499  # steps. Each gap is odd, so that two optimizers get turns.
_SHORTEST_GAP = 3
_FREE_SECONDS = 0.02  # of a traced step. One that takes longer puts the next off, unless values have grown.
_GROWN = 4  # a peak is this many times what it was at the last trace


class TraceSchedule:
    """Schedules traces less and less often, and sooner when values have grown."""

    def __init__(self) -> None:
        self.last: int | None = None  # the last step that was traced
        self._next, self._gap = 0, _FIRST_GAP
        self._budget, self._has_grown = Budget(), False
        self._peaks: dict[Hashable, float] = {}  # the highest that a trace has been asked for at

    def is_due(self, step: int) -> bool:
        if step >= self._next > FIRST_STEPS and not (self._has_grown or self._budget.is_due()):
            self._next = step + 1
        return step >= self._next

    def record_trace(self, step: int, seconds: float = 0.0) -> None:
        """Schedules the next trace. `seconds` is how long the traced step took."""
        self._budget.spend(seconds - _FREE_SECONDS)
        self._has_grown = False
        if step >= self._next and step >= FIRST_STEPS:
            self._gap = min(self._gap * _GROWTH + 1, _LONGEST_GAP)
        self.last = step
        self._next = step + 1 if step + 1 < FIRST_STEPS else step + self._gap

    def record_peak(self, of: Hashable, peak: float) -> None:
        """Moves the next trace earlier if a peak has grown. `of` names the peak, such as a batch's or the layers'."""
        if 0 < peak < math.inf and peak > _GROWN * self._peaks.setdefault(of, peak):
            self._peaks[of], self._has_grown = peak, True
            self._next = min(self._next, (self.last or 0) + _SHORTEST_GAP)

    def has_kept_up(self, steps: int) -> bool:
        """Returns whether a run of that many steps has been traced about as often as planned."""
        return steps <= self._next + _SHORTEST_GAP
