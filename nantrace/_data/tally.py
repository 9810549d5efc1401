"""The counts that a run's last lines are made from."""

from dataclasses import dataclass, field


@dataclass
class Tally:
    steps: int = 0  # that were checked, which is also the number of the next
    failed: int = 0
    last_failed: int = -1  # a step may fail more than once, and counts once
    skipped: int = 0  # by a scaler
    back_offs: int = 0  # the skipped steps that had no fault
    late_back_offs: int = 0  # and that came after the first applied step
    has_applied_a_step: bool = False
    has_stalled: bool = False
    has_corrupted_weights: bool = False
    has_called_a_model: bool = False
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
