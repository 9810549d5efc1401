"""Decides what a checked step calls for: nothing, a count, or a replay and a report. It also keeps the run's tally."""

import math
from collections import Counter
from collections.abc import Hashable

from .._data.formats import is_power_of_two
from .checker import Checkup

# Separate budgets, so that a bad batch that keeps coming back cannot hide a collapse.
MAX_REPLAYS = {"exception": 32, "number": 32, "back-off": 64, "lone failure": 32, "run of failures": 32}
_REPLAYS_OF_ONE_READ = 3
_ALL_EXPLAINED = 4  # bad steps in a row. After them, ever fewer are.
LONG_RUN = 32  # skipped steps in a row


class Triage:
    """One for a run, whichever threads it trains on."""

    def __init__(self, first_step: int = 0) -> None:
        self.steps = first_step  # the number of the next
        self.failed = 0
        self._last_failed = -1  # the step, which may fail more than once
        self.skipped = 0  # steps, by a scaler
        self.back_offs = 0  # those among them that had no fault
        self.late_back_offs = 0  # and that came after the first applied step
        self.has_ever_stalled = False
        self._has_applied = False
        self.skipped_in_a_row = 0
        self._skips: Counter[Hashable] = Counter()  # in a row, by optimizer
        self._replays: Counter[Hashable] = Counter()
        self._bad_in_a_row = 0
        self._routine_above = math.inf  # a scale above this is known to overflow for no other reason
        self._last_good_scale = math.inf

    @property
    def last_step(self) -> int:
        return max(self.steps - 1, 0)

    def note_attempt(self, optimizer: Hashable, checkup: Checkup, skipped: bool) -> None:
        """An update is about to be made or skipped."""
        if skipped:
            self._skips[optimizer] += 1
        else:
            self._skips.pop(optimizer, None)
        self.skipped_in_a_row = self._skips[optimizer]
        if not checkup.bad_step:
            self._bad_in_a_row, self._routine_above = 0, math.inf
            self._last_good_scale = checkup.scale or self._last_good_scale

    def note_step(self, checkup: Checkup, has_a_report: bool, is_cut_off: bool) -> None:
        """Once it has been judged. `is_cut_off`: if it has a report, it is dropped or stopped before the scaler."""
        if checkup.is_skipped and not (has_a_report and is_cut_off):
            self.skipped += 1
        if checkup.is_skipped and not has_a_report:
            self.back_offs += 1
            if self._has_applied:
                self.late_back_offs += 1
        if not checkup.bad_step:
            self._has_applied = True
        if self.has_stalled(checkup):
            self.has_ever_stalled = True

    def note_failure(self, step: int) -> None:
        self._bad_in_a_row += 1
        if step != self._last_failed:
            self.failed += 1
            self._last_failed = step

    def note_back_off(self, largest_scale: float | None) -> None:
        """A replay has shown the skip to be routine, or has shown nothing."""
        self._replays["back-off"] += 1
        self._bad_in_a_row, self._routine_above = 0, largest_scale or 0.0

    def has_stalled(self, checkup: Checkup) -> bool:
        too_small = checkup.scale is not None and checkup.scale < 1
        return self.skipped_in_a_row >= LONG_RUN or (too_small and self.skipped_in_a_row > 0)

    def may_be_routine(self, checkup: Checkup) -> bool:
        """All that is wrong is that a scaler skips the step."""
        is_more = checkup.bad_loss or checkup.bad_buffers or self.has_stalled(checkup)
        return checkup.scale is not None and not is_more

    def is_routine(self, checkup: Checkup, is_overflow: bool) -> bool:
        """Of a step in which no fault was found. `is_overflow`: the loss scale was found to be too high."""
        if checkup.bad_buffers or self.has_stalled(checkup):
            return False
        if checkup.scale is not None:
            return is_overflow or not checkup.bad_loss
        if checkup.bad_gradients:
            return False
        # The script has a scaler of its own; or another optimizer's gradients are left from an earlier step.
        return is_overflow or not (checkup.bad_loss or checkup.bad_earlier)

    def is_worth_explaining(self, checkup: Checkup, may_be_routine: bool, has_reported: bool) -> bool:
        if may_be_routine:
            # After a growth, the scale is one that no step has yet got through.
            untried = (checkup.scale or 0) > min(self._routine_above, self._last_good_scale)
            if untried or self._is_spent("back-off"):
                return False
        streak = self._bad_in_a_row + 1
        is_due = streak <= _ALL_EXPLAINED or is_power_of_two(streak)
        return not has_reported or (is_due and not self._is_spent(self._budget()))

    def spend_on_a_failure(self) -> None:
        self._replays[self._budget()] += 1

    def _budget(self) -> str:
        return "run of failures" if self._bad_in_a_row >= 2 else "lone failure"

    def spend_on_an_exception(self) -> bool:
        """False if there is nothing left to spend."""
        self._replays["exception"] += 1
        return self._replays["exception"] <= MAX_REPLAYS["exception"]

    def spend_on_numbers(self, places: set[Hashable]) -> bool:
        """A line that reads an inf on purpose, at every step, must not use up what the others need."""
        if self._is_spent("number") or all(self._replays[place] >= _REPLAYS_OF_ONE_READ for place in places):
            return False
        self._replays.update(["number", *places])
        return True

    def _is_spent(self, budget: str) -> bool:
        return self._replays[budget] >= MAX_REPLAYS[budget]
