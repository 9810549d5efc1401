"""Carries out the policy for a failure: restores the model, reports a dropped step, or prepares a stop."""

from typing import Any, NamedTuple

from .._data import debug
from .._data.health import Health
from .._data.incident import GaveUp, Incident, IncidentEvidence, Rescued, Unexplained
from .._measure import non_finite
from .._policy import Action, Failure, Mode, Update, decide
from .._report import Report
from .._store import Attachments
from .diagnosis import Request
from .failures import Investigator, Judgement
from .health import Checker
from .pending import PendingUpdate
from .session import Session
from .step import Step
from .updaters import Updater


class Stop(NamedTuple):
    """A request to end the training."""

    report: Report
    reason: str
    is_finite: bool = True  # the model, now that all that could be put back has been
    optimizer: Any = None  # None if the update is hand-written
    is_shared: bool = True  # the other ranks are expected to stop at this step too
    can_raise: bool = True  # False where an exception would cost a file, or strike the next training


class Response(NamedTuple):
    judgement: Judgement | None = None  # None if the step was healthy after all
    action: Action = Action.GO_ON
    stop: Stop | None = None


class Responder:
    def __init__(self, session: Session, checker: Checker, investigator: Investigator) -> None:
        self._session, self._checker, self._investigator = session, checker, investigator

    def to_a_bad_step(
        self, step: Step, updater: Updater | None, health: Health, request: Request, mode: Mode, was_touched: bool
    ) -> Response:
        """Responds to a step that failed its check.

        If `updater` is None, the step is not over. `was_touched` means that the script has accessed the gradients.
        """
        session = self._session
        # A script that looks at bad gradients, and then makes no update, has a scaler or a guard of its own.
        is_skipped_by_the_script = updater is None and was_touched and health.bad_earlier and health.scale is None
        if is_skipped_by_the_script:
            session.policy.record_update(None, health, is_lost=True)
        is_an_attempt = is_skipped_by_the_script or (updater is not None and updater.optimizer is not None)
        facts = Judgement(request.step, health, self._failure(step, updater, health, request, mode), is_an_attempt)
        judgement = self._investigator.judge(step, request, facts, mode)
        if judgement is None:
            return Response()

        failure = judgement.failure._replace(
            is_stalled=session.policy.is_stalled,  # a fix may have just ended that
            is_out_of_touch=bool(request.group.ranks) and not request.meeting.is_joined,
        )
        _, action, reason = decide(failure, mode)
        debug.steps(f"step {judgement.step}: {action.name}, since {reason}")
        if updater is not None and not step.is_repeat:
            self._count_skip(judgement, action)
        if action in (Action.DROP, Action.RESTORE):
            self._restore_state(step, judgement.incident)
        if action is Action.DROP:
            self._tell_of_a_drop(judgement.incident, judgement.step, Rescued.DROPPED)
        if action is not Action.STOP:
            return Response(judgement, action)

        incident = self._reported(judgement)
        self._restore_state(step, incident)
        if mode.drops and not mode.is_strict:
            self._tell_why_not_rescued(incident, failure, judgement.step)
        corrupted = self._checker.corrupted_weights(updater or Updater(request.outline.trained_weights()))
        session.saved_models.mark_corrupted(corrupted)
        is_finite = not (corrupted or failure.corrupted_weights)
        session.tally.has_corrupted_weights |= not is_finite
        if is_finite and not (updater is not None and updater.has_run):
            self._save_snapshot(incident, judgement)
        is_shared = health.has_bad_passes or request.meeting.is_joined
        stop = Stop(session.reports.report_on(incident), reason, is_finite, is_shared=is_shared)
        return Response(judgement, action, stop)

    def _save_snapshot(self, incident: Incident, judgement: Judgement) -> None:
        """Saves the weights if they are still those of the reported step.

        After a stall the report is about an earlier step. The weights are the same only if no update came between.
        """
        if incident.step >= judgement.step - self._session.policy.lost_in_a_row:
            self._investigator.save_snapshot(incident)

    def _failure(self, step: Step, updater: Updater | None, health: Health, request: Request, mode: Mode) -> Failure:
        """Returns what is known before any replay."""
        update = Update.NONE if updater is None else updater.effect()
        corrupted_weights = False
        is_in_doubt = health.bad_loss or (update is Update.UNKNOWN and health.bad_gradients)
        if updater is not None and is_in_doubt and not step.is_repeat:
            corrupted_weights = request.meeting.any("weights", bool(self._checker.corrupted_weights(updater)))
        is_training = self._session.tally.has_run_backward or updater is not None
        is_lasting = is_training and (request.meeting.is_joined or not request.group.replaces_the_buffers)
        return Failure(
            update=update,
            bad_gradients=health.bad_gradients,
            bad_elsewhere=health.bad_elsewhere,
            corrupted_state=is_lasting and (health.bad_saved_state or (mode.drops and health.bad_state)),
            corrupted_weights=corrupted_weights,
            is_stalled=self._session.policy.is_stalled,
            can_drop=self._checker.keeps_gradients and not (updater is not None and updater.has_run),
        )

    def _count_skip(self, judgement: Judgement, action: Action) -> None:
        tally, health = self._session.tally, judgement.health
        has_collapsed = self._session.policy.has_collapsed(health)
        reaches_the_scaler = action is Action.GO_ON or (action is Action.STOP and has_collapsed)
        if judgement.failure.update is Update.SKIPS and health.bad_gradients and reaches_the_scaler:
            tally.count_skip(judgement.failure.is_routine)
        if has_collapsed:
            tally.has_stalled = True
            self._investigator.add_the_stall(judgement.step)

    def _restore_state(self, step: Step, incident: Incident | None) -> None:
        self._checker.restore(step.saved())
        if incident is not None and not incident.is_state_restored:
            incident.is_state_restored = True
            self._session.reports.reword(incident)

    def _reported(self, judgement: Judgement) -> Incident:
        """Returns the step's incident, and publishes it if needed.

        A harmful step always gets a report, even if it seemed routine or only repeats another.
        """
        reason = "it was not replayed, since many steps had failed before it"
        incident = judgement.incident or self._investigator.incident(judgement.step, Unexplained(reason, True))
        if judgement.failure.is_routine:
            self._session.tally.count_failure(judgement.step)
        reports = self._session.reports
        if judgement.failure.is_stalled and (first := reports.first_like(incident)) is not incident:
            first.stall = incident.stall  # the steps all tell the same
            reports.reword(first, at_step=judgement.step)
            return first
        if incident in reports:
            return incident
        return self._investigator.publish(incident, judgement.attachments, is_last=True)

    def _tell_of_a_drop(self, incident: Incident | None, step: int, how: Rescued) -> None:
        session = self._session
        session.tally.count_dropped(step)
        if session.settings.mode.applies_fixes and incident is not None and incident in session.reports:
            if how not in incident.rescue:
                session.reports.add_rescue(incident, how, step)

    def _tell_why_not_rescued(self, incident: Incident, failure: Failure, step: int) -> None:
        reports = self._session.reports
        if not self._checker.keeps_gradients:
            reports.add_rescue(incident, Rescued.NOT_UNDER_DEEPSPEED, step)
        elif failure.is_out_of_touch:
            reports.add_rescue(incident, Rescued.NOT_UNANIMOUS, step)
        elif failure.is_stalled:
            reports.add_rescue(incident, GaveUp(self._session.policy.lost_in_a_row), step)
        else:
            reports.add_rescue(incident, Rescued.TOO_LATE, step)

    def to_a_bad_update(self, pending: PendingUpdate, mode: Mode) -> Stop | None:
        """Responds to an update that made weights non-finite."""
        session, judgement = self._session, pending.judgement
        self._checker.look_for_masks_again()
        evidence = pending.evidence(session.names)
        is_restored = pending.backup is not None and pending.backup.restore() and not non_finite(pending.weights)
        if is_restored:
            self._checker.restore(pending.state)
        _, action, reason = decide(Failure(corrupted_state=is_restored, corrupted_weights=not is_restored), mode)
        debug.steps(f"the update of step {pending.step} has corrupted the weights: {action.name}, since {reason}")
        session.tally.has_corrupted_weights |= not is_restored or action is Action.GO_ON

        if judgement is None or (judgement.failure.is_routine and judgement.incident is None):
            is_last = action is Action.STOP
            incident = self._investigator.report_a_bad_update(pending.step, evidence, pending.attachments, is_last)
        elif action is Action.STOP or (judgement.failure.is_routine and not session.reports.failures):
            incident = self._reported(judgement)
        else:
            incident = judgement.incident or self._investigator.incident(pending.step, evidence)
        if action is Action.DROP:
            self._tell_of_a_drop(incident, pending.step, Rescued.UNDONE)
        if action is not Action.STOP:
            return None
        if mode.drops and not is_restored:
            session.reports.add_rescue(incident, Rescued.TOO_LATE, pending.step)
        session.saved_models.mark_corrupted(non_finite(pending.weights))
        if is_restored and judgement is not None:
            self._save_snapshot(incident, judgement)
        return Stop(session.reports.report_on(incident), reason, is_restored)

    def to_bad_weights(self, evidence: IncidentEvidence, mode: Mode) -> Stop | None:
        """Responds to a model that has become non-finite and is about to be saved."""
        session, tally = self._session, self._session.tally
        _, action, reason = decide(Failure(corrupted_weights=True), mode)
        stops = tally.has_run_backward and action is Action.STOP
        incident = session.reports.latest
        if incident is None or not tally.has_corrupted_weights or (stops and incident.step < tally.last_step - 1):
            incident = self._investigator.incident(tally.last_step, evidence)
            incident = self._investigator.publish(incident, is_last=stops)
        tally.has_corrupted_weights |= tally.has_run_backward
        return Stop(session.reports.report_on(incident), reason, is_finite=False, is_shared=False) if stops else None

    def to_a_side_issue(
        self, step: int, evidence: IncidentEvidence, mode: Mode, attachments: Attachments | None = None
    ) -> Stop | None:
        """Reports what harms neither the gradients nor the model that is being trained."""
        return self.stop_if_strict(
            self._investigator.publish(self._investigator.incident(step, evidence), attachments), mode
        )

    def stop_if_strict(self, incident: Incident | None, mode: Mode) -> Stop | None:
        _, action, reason = decide(Failure(), mode)
        if incident is None or action is not Action.STOP or not self._session.settings.sees_everything:
            return None
        return Stop(self._session.reports.report_on(incident), reason)
