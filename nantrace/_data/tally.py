"""Defines the counts that a run's last lines are made from."""

from dataclasses import dataclass, field


@dataclass
class Tally:
    steps: int = 0  # the number of the next
    first_step: int = 0  # of this job, if it was resumed
    failed: int = 0
    last_failed: int = -1  # a step may fail more than once, and counts once
    skipped: int = 0  # by a scaler
    back_offs: int = 0  # the skipped steps that had no fault
    late_back_offs: int = 0  # and that came after the first applied step
    has_applied_a_step: bool = False
    has_stalled: bool = False
    has_corrupted_weights: bool = False
    calls: int = 0  # of a model
    bad_calls: int = 0  # that ran with no gradient, and returned an inf or NaN
    has_run_backward: bool = False
    dropped: int = 0
    last_dropped: int = -1
    first_dropped: list[int] = field(default_factory=list)
    unfinished_checks: int = 0  # running now, or ended by an exception
    warnings: dict[str, str] = field(default_factory=dict)  # by kind, in short
    largest: tuple[float, str] | None = None  # value in the steps that were traced live, and its module

    @property
    def last_step(self) -> int:
        return max(self.steps - 1, 0)

    @property
    def checked(self) -> int:
        return self.steps - self.first_step

    @property
    def only_predicts(self) -> bool:
        return self.calls > 0 and not (self.steps or self.has_run_backward)

    def go_on_from(self, step: int) -> None:
        """Gives the step that has just been counted, this job's first, its number in the whole run."""
        self.first_step, self.steps = step, step + 1

    def count_failure(self, step: int) -> None:
        if step != self.last_failed:
            self.failed += 1
            self.last_failed = step

    def count_skip(self, is_routine: bool) -> None:
        self.skipped += 1
        if is_routine:
            self.back_offs += 1
            self.late_back_offs += self.has_applied_a_step

    def count_dropped(self, step: int) -> None:
        if step == self.last_dropped:
            return
        self.dropped, self.last_dropped = self.dropped + 1, step
        if len(self.first_dropped) < 8:
            self.first_dropped.append(step)
