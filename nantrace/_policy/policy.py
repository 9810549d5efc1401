"""Tracks a run's streaks and budgets: which failures are routine, which get a replay, and when one recurs."""

import math
from collections import Counter, deque
from collections.abc import Hashable
from typing import NamedTuple

from .._data.formats import is_power_of_two
from .._data.health import Health

# Separate budgets, so that a bad batch that keeps coming back cannot hide a collapse.
MAX_REPLAYS = {"exception": 32, "number": 32, "back-off": 64, "lone failure": 32, "run of failures": 32}
LONG_RUN = 32  # lost updates in a row
_RECURS = 4  # failed steps in a row. Up to that many are all replayed, and after that ever fewer.
_FREQUENT, _RECENT = 8, 32  # so many failures in so many steps


class _Streak(NamedTuple):
    length: int = 0
    first_scale: float | None = None


class Policy:
    """The streaks and budgets of one run, shared by all its threads."""

    def __init__(self) -> None:
        self._replays: Counter[Hashable] = Counter()
        self.begin_training()

    def begin_training(self) -> None:
        """Forgets the streaks, as after a stop or a fix. The budgets are the whole run's."""
        self._streaks: dict[Hashable, _Streak] = {}  # of lost updates, by optimizer
        self._streak = _Streak()  # the latest
        self._failed_in_a_row = 0
        self._recent: deque[bool] = deque(maxlen=_RECENT)  # whether each step failed on a batch like the others
        self._routine_above = math.inf  # a scale above this is known to overflow for no other reason
        self._last_good_scale = math.inf

    # What has happened

    def record_update(self, optimizer: Hashable, health: Health, is_lost: bool) -> None:
        """Records an update. `is_lost` means that it is skipped or dropped, by the script if `optimizer` is None."""
        streak = self._streaks.pop(optimizer, None) or _Streak(0, health.scale)
        self._streak = _Streak()
        if is_lost:
            self._streak = self._streaks[optimizer] = streak._replace(length=streak.length + 1)
        if not health.is_bad_step:
            self._failed_in_a_row, self._routine_above = 0, math.inf
            self._last_good_scale = health.scale or self._last_good_scale
            self._recent.append(False)
            self._streaks.pop(None, None)

    def record_failure(self, has_an_odd_batch: bool = False) -> None:
        self._failed_in_a_row += 1
        self._recent.append(not has_an_odd_batch)

    def record_back_off(self, largest_scale: float | None) -> None:
        """Records a skip that a replay has shown to be routine, or about which it has shown nothing."""
        self._replays["back-off"] += 1
        self._failed_in_a_row, self._routine_above = 0, largest_scale or 0.0

    # What follows from it

    @property
    def lost_in_a_row(self) -> int:
        return self._streak.length

    @property
    def is_stalled(self) -> bool:
        return self._streak.length >= LONG_RUN

    def has_collapsed(self, health: Health) -> bool:
        """Returns whether the skips are more than a scaler lowering its scale to one that fits."""
        if not self._streak.length:
            return False
        if health.scale is None or self._streak.first_scale is None:
            return self.is_stalled
        return health.scale < 1 or (self.is_stalled and health.scale >= self._streak.first_scale)

    def may_be_routine(self, health: Health) -> bool:
        """Returns whether the only known problem is that a scaler skips the step."""
        return health.scale is not None and not (health.bad_loss or health.bad_state or self.has_collapsed(health))

    def is_routine(self, health: Health, is_scaled: bool, is_overflow: bool, is_applied: bool) -> bool:
        """Judges a step in which a replay found no fault.

        `is_scaled`: the loss is, by a scaler or by the script. `is_overflow`: that scale was found to be too high.
        `is_applied`: the gradients are sure to be applied.
        """
        if health.bad_state or self.has_collapsed(health) or (health.bad_gradients and is_applied):
            return False
        if is_scaled:
            return is_overflow or not health.bad_loss
        # Another optimizer's gradients may be left from an earlier step.
        return is_overflow or not (health.bad_loss or health.bad_gradients or health.bad_earlier)

    def is_fix_due(self) -> bool:
        """Returns whether failures recur. A lone overflow is usually bad data, which fp32 would let into the model."""
        return self._failed_in_a_row >= _RECURS or sum(self._recent) >= _FREQUENT

    # Replays

    def is_worth_a_replay(self, health: Health, may_be_routine: bool, has_reported: bool) -> bool:
        if self.is_stalled and is_power_of_two(self.lost_in_a_row):  # to learn whether a smaller scale would help
            return True
        if may_be_routine:
            # After a growth, the scale is one that no step has yet got through.
            is_untried = (health.scale or 0) > min(self._routine_above, self._last_good_scale)
            if is_untried or self._is_spent("back-off"):
                return False
        streak = self._failed_in_a_row + 1
        is_due = streak <= _RECURS or is_power_of_two(streak)
        return not has_reported or (is_due and not self._is_spent(self._budget()))

    def spend_on_a_failure(self) -> None:
        self._replays[self._budget()] += 1

    def spend_on_an_exception(self) -> bool:
        """Returns False if there is nothing left to spend."""
        self._replays["exception"] += 1
        return self._replays["exception"] <= MAX_REPLAYS["exception"]

    def spend_on_numbers(self, places: set[Hashable]) -> bool:
        """Spends one replay on non-finite numbers read at these places, and returns whether the budget allowed it.

        A line that reads an inf on purpose at every step must not use up the budget of the other lines.
        """
        if self._is_spent("number") or all(self._replays[place] >= _RECURS for place in places):
            return False
        self._replays.update(["number", *places])
        return True

    def _budget(self) -> str:
        return "run of failures" if self._failed_in_a_row >= 2 else "lone failure"

    def _is_spent(self, budget: str) -> bool:
        return self._replays[budget] >= MAX_REPLAYS[budget]
