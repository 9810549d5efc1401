"""Decides what comes of an inf or NaN that a check has found: nothing, a count, or a replay and a report."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._report import Report
from .._torch.model import world_size
from .._wording import runs
from .checker import Checkup, non_finite
from .explainer import Explanation, Request
from .outcomes import Attachments
from .ranks import Ranks
from .step import AppliedUpdate

if TYPE_CHECKING:
    from .monitor import Monitor


def judge_checkup(
    monitor: Monitor, checkup: Checkup, number: int, ranks: Ranks, repeats: bool = False
) -> Report | None:
    """`repeats`: this step has been judged before, for another optimizer or another call of its closure."""
    if checkup.bad_step:
        request = Request(monitor.outline, number, ranks, monitor.scaler, checkup.scale)
        return _BadStep(monitor, checkup, request, repeats).judge()
    if checkup.bad_number or checkup.bad_output:
        monitor.judge_numbers(Request(monitor.outline, number, ranks, monitor.scaler, in_training=False), checkup)
    return None


def report_bad_update(monitor: Monitor, update: AppliedUpdate) -> Report:
    monitor.checker.forget_masks()
    monitor.triage.note_failure(update.step)
    diagnosis = update.diagnosis
    if diagnosis is None:
        ruined = non_finite(update.weights)
        diagnosis = monitor.explainer.optimizer_damage(ruined, update.optimizer, update.bad_setting, update.step)
    diagnosis = monitor.reporter.onsets.add_to_failure(diagnosis, None, update.step)
    return monitor.reporter.publish(diagnosis, update.step, update.attachments, is_last=monitor.stops)


def judge_error(monitor: Monitor, error: BaseException) -> Report | None:
    """The report, if the exception came of an inf or NaN."""
    if not monitor.outline.entries or not monitor.triage.spend_on_an_exception():
        return None
    request = Request(monitor.outline, monitor.triage.steps, Ranks(), monitor.scaler, in_training=False, error=error)
    explanation = monitor.explain(request)
    if explanation.origin is None or explanation.found is None or not explanation.found.raised_on_it:
        return None
    monitor.triage.note_failure(request.step)
    diagnosis, attachments = monitor.attach_to(explanation)
    diagnosis = monitor.reporter.onsets.add_to_failure(diagnosis, explanation.found, request.step)
    return monitor.reporter.publish_and_prove(diagnosis, attachments, explanation, request)


class _BadStep:
    """Its loss, a gradient or a buffer is not finite. Every rank that votes judges it together."""

    def __init__(self, monitor: Monitor, checkup: Checkup, request: Request, repeats: bool) -> None:
        self.monitor, self.checkup, self.request, self.repeats = monitor, checkup, request, repeats
        self.triage, self.ranks = monitor.triage, request.ranks
        # The gradients are still those of an earlier bad step.
        self.is_stale = checkup.uncleared and monitor.uncleared_across_steps and not repeats

    def judge(self) -> Report | None:
        """None if a loss scaler is only doing its job."""
        triage = self.triage
        may_be_routine = triage.may_be_routine(self.checkup) and not self.is_stale
        is_worth_a_replay, is_ruined = self._weigh_a_replay(may_be_routine)
        if may_be_routine and not (is_worth_a_replay or is_ruined):
            return None
        if is_ruined or not is_worth_a_replay:
            triage.note_failure(self.request.step)
            return self.monitor.outcomes.count_repeat()

        explanation, is_carried = self._explain()
        self.monitor.step.explanation = explanation
        is_fault, is_overflow = self.ranks.any_of_each(explanation.blames_this_rank, explanation.blames_the_scale)
        if not is_fault and not self.is_stale and triage.is_routine(self.checkup, is_overflow):
            triage.note_back_off(explanation.diagnosis.max_loss_scale)
            return None
        triage.spend_on_a_failure()
        triage.note_failure(self.request.step)
        return self._report(explanation, is_carried, is_explained_somewhere=is_fault or is_overflow)

    def _weigh_a_replay(self, may_be_routine: bool) -> list[bool]:
        """Whether one is worth its time, and whether the weights are ruined already, so that it could tell nothing."""
        monitor = self.monitor
        has_reported = bool(monitor.outcomes.failures) and not monitor.stops_at(self.checkup)
        is_ruined = has_reported and monitor.may_be_ruined and bool(non_finite(monitor.outline.weights()))
        is_worth_it = self.triage.is_worth_explaining(self.checkup, may_be_routine, has_reported)
        return self.ranks.any_of_each(is_worth_it, is_ruined)

    def _explain(self) -> tuple[Explanation, bool]:
        """And whether that is carried over from an earlier stretch of the step, whose harm this may be."""
        monitor = self.monitor
        if self.is_stale:
            return monitor.explainer.uncleared_gradients(monitor.checker.uncleared), False
        may_be_left_over = self.repeats or self.checkup.uncleared or monitor.step.spoilt_buffers
        earlier = monitor.step.explanation if may_be_left_over else None
        needs_a_replay = self.ranks.any(earlier is None)
        if needs_a_replay or earlier is None:
            return monitor.explain(self.request), False
        return earlier, True

    def _report(self, explanation: Explanation, is_carried: bool, is_explained_somewhere: bool) -> Report:
        monitor, reporter, number = self.monitor, self.monitor.reporter, self.request.step
        diagnosis, attachments = explanation.diagnosis, Attachments()
        if explanation.origin is None and (is_explained_somewhere or self._may_have_received_it(explanation)):
            diagnosis = runs.from_another_rank("backward")
        elif not is_carried:
            diagnosis, attachments = monitor.attach_to(explanation)
        diagnosis = reporter.onsets.add_to_failure(diagnosis, explanation.found, number)
        if is_carried:  # the outline that explained it is gone
            explanation = explanation._replace(is_the_step=False)
        if self.triage.has_stalled(self.checkup):
            diagnosis = runs.with_collapse(diagnosis, self.checkup.scale, self.triage.skipped_in_a_row)
            diagnosis = reporter.onsets.add_a_stall(diagnosis, number)
        is_last = monitor.stops_at(self.checkup)
        return reporter.publish_and_prove(diagnosis, attachments, explanation, self.request, is_last)

    def _may_have_received_it(self, explanation: Explanation) -> bool:
        """This rank does not vote, but its gradients are shared with other ranks, and its own replay was finite."""
        ranks = self.monitor.ranks  # the job's, where the request may be this rank's alone
        shares_gradients = ranks.distributed or self.monitor.outline.has_a_collective()
        is_finite = explanation.found is not None and not explanation.found.culprits
        return world_size() > 1 and not ranks.are_voting and shares_gradients and is_finite and not explanation.differs
