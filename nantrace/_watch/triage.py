"""Decides what a checked step calls for: nothing, a count, or a replay and a report.

Every decision rests on flags and counters that all ranks share, so they replay together or not at all.
"""

import dataclasses
import math
from collections import deque
from typing import Any, NamedTuple

from .._data.diagnosis import Diagnosis, Moment
from .._report import Report
from .._rerun import Remembered
from .._torch.model import rank
from .._wording import runs
from .checker import Checker, Checkup
from .outcomes import Outcomes
from .replay import Replayer

# Separate budgets, so that a bad batch that keeps coming back cannot hide a collapse.
MAX_REPLAYS = {"exception": 32, "back-off": 64, "lone failure": 32, "run of failures": 32}
LONG_RUN = 32  # skipped steps in a row
HISTORY = 200


def has_collapsed(scale: float | None, skipped_in_a_row: int) -> bool:
    return scale is not None and (scale < 1 or skipped_in_a_row >= LONG_RUN)


class Update(NamedTuple):
    """An optimizer step, as it was made. A schedule may change the settings before the weights are checked."""

    optimizer: Any
    bad_setting: str | None
    call: Remembered | None


class Triage:
    def __init__(self, checker: Checker, replayer: Replayer, outcomes: Outcomes) -> None:
        self.checker, self.replayer, self.outcomes, self.ranks = checker, replayer, outcomes, checker.ranks
        self._history: deque[Moment] = deque(maxlen=HISTORY)
        self._replays = dict.fromkeys(MAX_REPLAYS, 0)
        self._bad_in_a_row = self._skipped_in_a_row = 0
        self._routine_above = math.inf  # a scale above this is known to overflow for no other reason
        self._last_good_scale = 0.0
        self._ruined = False

    def raised(self, step: int, call: Remembered) -> Report | None:
        """The report, if the call's exception came of an inf or NaN."""
        if self._is_spent("exception") or self.checker.index.is_sharded():
            return None
        self._replays["exception"] += 1
        diagnosis = self.replayer.explain_exception(call)
        return self._conclude(diagnosis, step, call) if diagnosis else None

    def spoilt_by(self, update: Update, step: int) -> Report | None:
        if self._ruined:
            return None
        self._ruined = True
        diagnosis = self.replayer.optimizer_damage(update.optimizer, update.bad_setting, self.checker.sound or [])
        return self._conclude(diagnosis, step, update.call)

    def judge(self, step: int, calls: list[Remembered], checkup: Checkup, obstacle: str | None) -> Report | None:
        """The report that stands for this step, if it failed. `obstacle` says why it cannot be replayed."""
        skipped = checkup.bad_gradients and checkup.scale is not None
        loss = checkup.loss if math.isfinite(checkup.loss) else None
        self._history.append(Moment(step, loss, checkup.scale, skipped))
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped else 0
        if not (checkup.bad_loss or checkup.bad_gradients or checkup.bad_buffers):
            self._bad_in_a_row, self._routine_above, self._last_good_scale = 0, math.inf, checkup.scale or 0.0
            self._ruined = self._ruined and self.checker.is_bad(self.checker.probe_weights())
            return None
        only_skipped = skipped and not checkup.bad_loss and not checkup.bad_buffers
        report = self._investigate(step, calls, checkup.scale if only_skipped else None, obstacle)
        # Without a scaler to skip it, this step now spoils the weights, and what follows is its consequence.
        self._ruined = self._ruined or checkup.scale is None
        return report

    def _investigate(
        self, step: int, calls: list[Remembered], scale: float | None, obstacle: str | None
    ) -> Report | None:
        """`scale` is given if all that is wrong is that the scaler skips the step."""
        stale = self.checker.is_bad(calls[0].leftovers)
        collapsed = has_collapsed(scale, self._skipped_in_a_row)
        may_be_routine = scale is not None and not collapsed and not stale
        # The scaler's first descent, and the skip after a growth, are at scales that no step has yet got through.
        untried = (scale or 0) > min(self._routine_above, self._last_good_scale)
        if may_be_routine and (untried or self._is_spent("back-off")):
            return None
        streak = self._bad_in_a_row + 1
        budget = "run of failures" if streak > 2 else "lone failure"
        due = (streak <= 4 or streak & (streak - 1) == 0) and not self._is_spent(budget)
        # The user may have skipped the update, or loaded a checkpoint, since the weights were last seen.
        self._ruined = self._ruined and self.checker.is_bad(self.checker.probe_weights())
        if self.outcomes.reports and (self._ruined or not due):
            if may_be_routine and streak == 1 and not self._ruined:
                return None
            self._bad_in_a_row = streak
            return self.outcomes.count_repeat()

        if stale:
            diagnosis, guilty = self.replayer.leftover_gradients(), 0
        elif obstacle:
            diagnosis, guilty = runs.unexplained(f"it could not be replayed: {obstacle}"), 0
        else:
            diagnosis, guilty = self._replay(calls, scale)
        cause = diagnosis.origin and diagnosis.origin.cause
        fault, overflow = self.ranks.any(cause not in (None, "other_rank", "loss_scale"), cause == "loss_scale")
        if may_be_routine and not fault:
            self._replays["back-off"] += 1
            self._bad_in_a_row = 0
            if overflow and not self.ranks.many:
                self._routine_above = diagnosis.max_loss_scale or math.inf
            return None
        alone = self.ranks.distributed and not self.ranks.many and bool(diagnosis.modules)
        if cause is None and (fault or overflow or alone):
            diagnosis = runs.from_another_rank("backward")
        if collapsed:
            diagnosis = runs.with_collapse(diagnosis, scale, self._skipped_in_a_row)
        self._bad_in_a_row = streak
        self._replays[budget] += 1
        return self._conclude(diagnosis, step, calls[guilty])

    def _is_spent(self, budget: str) -> bool:
        return self._replays[budget] >= MAX_REPLAYS[budget]

    def _replay(self, calls: list[Remembered], scale: float | None) -> tuple[Diagnosis, int]:
        diagnosis, guilty = self.replayer.replay(calls, self.checker.scaler)
        # An overflow that the scale caused can stand in front of one that it did not.
        hides = bool(diagnosis.origin and diagnosis.origin.cause == "loss_scale" and not diagnosis.max_loss_scale)
        if self.ranks.any(hides)[0] and scale:
            unscaled = self.replayer.replay(calls, None, divisor=scale)
            return unscaled if unscaled[0].origin else (diagnosis, guilty)
        return diagnosis, guilty

    def _conclude(self, diagnosis: Diagnosis, step: int, call: Remembered | None) -> Report:
        diagnosis = dataclasses.replace(diagnosis, step=step, rank=rank(), history=tuple(self._history))
        return self.outcomes.add(diagnosis, call)
