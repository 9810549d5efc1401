"""Decides what each traced stretch of a script amounts to: nothing, a bad metric, a back-off or a failure."""

import dataclasses
import math
from collections import deque
from collections.abc import Callable
from pathlib import Path

from .._analysis import analyse
from .._data.diagnosis import Diagnosis, Moment
from .._data.findings import Findings
from .._data.record import Record
from .._torch.model import rank
from .._watch import HISTORY, Options, Outcomes, has_collapsed
from .._wording import describe, runs
from .console import log
from .ending import exit_at_once, failed_elsewhere, not_killed, wait_for_the_other_ranks

_READ_OUT = ("metric", "output")
_SCALERS_BUSINESS = ("loss_scale", "other_rank", "unknown")  # as the cause of nothing but bad gradients


class Judge:
    def __init__(self, folder: Path, keep_going: bool) -> None:
        self.keep_going = keep_going
        options = Options(folder, "log", None, False)
        self._failures, self._metrics = Outcomes(options, log=log), Outcomes(options, log=log)
        self._history: deque[Moment] = deque(maxlen=HISTORY)
        self._checked: tuple[int, int] = (0, -1)  # how many steps, and the last
        self._failed, self._partial = (0, -1), 0
        self._skipped_in_a_row, self._last_skipped = 0, -1
        self._nearest: tuple[float, str] | None = None
        self._said_unseen = False

    def judge(self, record: Record, all_finite: bool, step: int, updated: bool, last: bool = False) -> bool:
        """Whether the script has failed. Unless this is the `last` stretch, it is then stopped here."""
        trained = bool(record.passes) or updated
        self._keep_figures(record, step)
        if all_finite:
            return False
        with not_killed():
            found = analyse(_only(record, lambda role: role not in _READ_OUT and (trained or role == "checked")))
            diagnosis = self._failure(found, step) if found.culprits else None
            if diagnosis is None:
                self._report_a_metric(analyse(_only(record, lambda role: role in _READ_OUT)), step)
                return False
            self._failed = (self._failed[0] + (step != self._failed[1]), step)
            self._failures.add(self._placed(diagnosis, step))
            if self.keep_going:
                return False
            wait_for_the_other_ranks(began_here=found.culprits[0].origin.cause != "other_rank")
            if not last:
                log.error("nantrace stopped the script. With --keep-going it would have gone on.")
                exit_at_once()
        return True

    def _keep_figures(self, record: Record, step: int) -> None:
        parents = {layer.parent for layer in record.layers}
        top = max(record.layers, key=lambda layer: (layer.peak or 0.0, layer.name not in parents), default=None)
        if top and top.peak and (self._nearest is None or top.peak > self._nearest[0]):
            self._nearest = (top.peak, top.name)
        if record.unseen and not self._said_unseen:
            self._said_unseen = True
            log.warning("nantrace: At step %d, not all could be checked: %s.", step, record.unseen[0])
        if record.passes and step != self._checked[1]:
            self._checked = (self._checked[0] + 1, step)
            self._partial += bool(record.unseen or (record.cut_short and not record.raised))
            losses = [each.loss for each in record.passes if each.loss is not None]
            loss = sum(losses) if losses and math.isfinite(sum(losses)) else None
            self._history.append(Moment(step, loss, record.scale_used if record.scaler else None, False))

    def _failure(self, found: Findings, step: int) -> Diagnosis | None:
        """None if a loss scaler is only doing its job."""
        first, harmed = found.culprits[0].origin, set(found.damage.harmed if found.damage else ())
        scale, scaler = found.record.scale_used, found.record.scaler
        if scaler and "gradient" in harmed and step != self._last_skipped:
            self._skipped_in_a_row = 1 + self._skipped_in_a_row * (step == self._last_skipped + 1)
        elif first.phase == "parameter" and harmed == {"gradient"} and step == self._last_skipped:
            return None  # a long step was traced in parts, and an earlier part overflowed
        if "gradient" in harmed:
            self._last_skipped = step
            if scaler and self._history:
                self._history[-1] = dataclasses.replace(self._history[-1], skipped=True)
        # A scaler of the script's own shows only in that the weights were spared.
        routine = first.cause == "loss_scale" and harmed <= {"gradient", "loss"}
        routine = (
            routine
            or ((scale or 0) > 1 or bool(scaler))
            and harmed == {"gradient"}
            and first.cause in _SCALERS_BUSINESS
        )
        collapsed = routine and bool(scaler) and has_collapsed(scale, self._skipped_in_a_row)
        failed = collapsed or not routine
        if failed_elsewhere(step, failed, ask=not failed and first.cause == "other_rank") or failed:
            return runs.with_collapse(describe(found), scale, self._skipped_in_a_row) if collapsed else describe(found)
        return None

    def _report_a_metric(self, found: Findings, step: int) -> None:
        if found.origin and found.origin.cause != "loss_scale" and not (self._metrics.reports or self._failed[0]):
            text = "This is outside a training step, as in validation, so the script goes on. It is reported once."
            self._metrics.add(self._placed(runs.with_line(describe(found), "run", text), step))

    def _placed(self, diagnosis: Diagnosis, step: int) -> Diagnosis:
        return dataclasses.replace(diagnosis, step=step, rank=rank(), history=tuple(self._history))

    def summarise(self, steps: int, first: int) -> None:
        self._failures.close()
        text = runs.summarise_run(self._checked[0], self._failed[0], self._partial, self._nearest)
        log.info("nantrace: %s", runs.ended_early(steps, first) if first and steps <= first else text)


def _only(record: Record, is_harm: Callable[[str], bool]) -> Record:
    """Inputs and the outputs beside a loss are never harm, but they explain it."""
    kept = (
        s
        for s in record.sightings
        if is_harm(s.label.role)
        or s.label.role == "input"
        or (s.label.role == "output" and (record.passes or record.raised))
    )
    return record._replace(sightings=tuple(kept))
