"""Drops a bad step, as if its batch had never come, and gives up when too many follow each other."""

from typing import Any

import torch
from torch import Tensor

from .._data.verdict import Row
from .._wording import rescue
from . import hooks
from .reporter import Reporter
from .run_log import RunLog
from .step import Verdict

MAX_DROPS = 16  # steps in a row


def drop_gradients(weights: list[Tensor], optimizer: Any, scaler: Any) -> None:
    for weight in weights:
        # An optimizer does nothing to a weight with no gradient. A hand-written update expects one.
        if optimizer is None and weight.grad is not None:
            weight.grad = torch.zeros_like(weight.grad)
        else:
            weight.grad = None
    if scaler:
        hooks.drop_step(scaler)


class DroppedSteps:
    """Counts one monitor's dropped steps. Under a rescue, it also tells in the report what became of each."""

    def __init__(self, run: RunLog, reporter: Reporter) -> None:
        self.run, self.reporter = run, reporter
        self._in_a_row = 0

    @property
    def are_too_many(self) -> bool:
        return self._in_a_row >= MAX_DROPS

    def note_sound_step(self) -> None:
        self._in_a_row = 0

    def note_impossible(self, verdict: Verdict) -> None:
        """The update has been made, or else it is DeepSpeed's."""
        self._tell(verdict, rescue.too_late() if verdict.checkup.bad_update else rescue.not_ours())

    def count(self) -> None:
        self._in_a_row += 1

    def tell_of(self, verdict: Verdict) -> None:
        """Of the step that has just been dropped."""
        self.reporter.note_buffers_restored(verdict.report)
        if self.are_too_many:
            self._tell(verdict, rescue.gave_up(self._in_a_row))
        elif self.run.rescue is not None:
            number = self.run.triage.steps - 1
            self.run.rescue.note_dropped(number)
            if verdict.report in self.run.outcomes.reports and verdict.report.step == number:
                self._tell(verdict, rescue.dropped())

    def _tell(self, verdict: Verdict, news: Row) -> None:
        if self.run.rescue is not None:
            number = None if verdict.checkup.bad_update else self.run.triage.steps - 1
            self.reporter.tell(verdict.report, news, number)
