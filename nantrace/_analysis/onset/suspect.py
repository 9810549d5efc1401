"""Tracks an event whose harm has not shown yet."""

import statistics
from collections import deque
from collections.abc import Sequence

from ..._data.metrics import StepMetrics, Trouble
from .band import LAG, WINDOW, Band, moved_up_to

_HARMED = 3  # of five losses in a row must lie outside the band
_JOLT, _UPHEAVAL = 2, 10  # times the usual update
_LONG_PATIENCE = 3 * WINDOW  # steps. The history still holds the window before the event.


class SuspectEvent:
    def __init__(self, event: Trouble, band: Band, before: Sequence[StepMetrics], now: StepMetrics) -> None:
        self.event, self._age = event, 0
        self._outside: deque[bool] = deque(maxlen=LAG)  # whether each of the last losses was
        # These act through the update, which comes after this step's loss. If that is high, the data are harder.
        is_of_the_update = event.cause in ("rate_jump", "optimizer_reset", "setting_changed", "group_added")
        if is_of_the_update:
            band = moved_up_to(band, now.loss)
        self._ceiling = band.ceiling
        updates = [each.update for each in before if each.update]
        self._usual_update = statistics.median(updates) if updates else None
        self._largest_update = 0.0  # of the first few after the event

    def follow(self, last: StepMetrics, now: StepMetrics) -> None:
        if last.step >= self.event.step and self._age <= LAG:
            self._largest_update = max(self._largest_update, last.update or 0.0)
        self._age += 1
        # The later a rise comes, the likelier it is to be chance.
        margin = abs(self._ceiling) if self.is_old else 0
        self._outside.append(now.loss > self._ceiling + margin)

    @property
    def is_old(self) -> bool:
        return self._age > WINDOW

    @property
    def is_cleared(self) -> bool:
        """Returns whether enough time has passed without harm.

        If a model gathers its own data, as a policy does, the harm of a learning rate shows only with the next data.
        """
        if self.event.cause == "rate_jump" and self._updates_grew(_UPHEAVAL):
            return self._age > _LONG_PATIENCE
        return self._age > (LAG if self.event.cause == "bad_batch" else WINDOW)

    @property
    def has_harmed(self) -> bool:
        """Returns whether the event has done harm.

        A reset can do harm only through larger updates. Losing SGD's momentum, for example, makes them smaller.
        """
        if self.event.cause == "optimizer_reset" and self._usual_update and not self._updates_grew(_JOLT):
            return False
        return sum(self._outside) >= _HARMED

    def _updates_grew(self, factor: float) -> bool:
        return self._usual_update is not None and self._largest_update > factor * self._usual_update
