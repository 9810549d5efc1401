"""Takes a failed check from its flags to an incident: the replay, the report, and the search for a fix."""

from typing import NamedTuple

from torch import Tensor

from .._data import debug
from .._data.failures import Guard
from .._data.findings import Proof
from .._data.health import Health
from .._data.incident import (
    Diverging,
    FromAnotherRank,
    Incident,
    IncidentEvidence,
    Stall,
    UnclearedGradients,
    Unexplained,
)
from .._data.record import Label
from .._fix import Remedy
from .._policy import Action, Failure, Mode, Update, decide
from .._store import Attachments, Snapshot
from .._torch import private
from .._torch.devices import environment
from .._torch.distributed import rank, stage_that_runs, world_size
from .._torch.model import ModelIndex
from .._wording import runs
from .batches import FailingBatch, failing_batch
from .debugger import open_debugger
from .diagnosis import Explanation, Replayer, Request, obstacle_to
from .health import Checker
from .live import LiveTrace
from .onset import Onsets
from .search import can_be_searched, repeat_the_step, search_for_a_fix
from .session import Session
from .snapshots import fits
from .step import Step
from .updaters import with_nan


class Judgement(NamedTuple):
    """What is known about a step whose check failed."""

    step: int
    health: Health
    failure: Failure
    is_an_attempt: bool  # an optimizer was given these gradients, or the script looked at them and made no update
    incident: Incident | None = None  # None if the step was not replayed. It need not have a report.
    attachments: Attachments = Attachments()


class Investigator:
    """Investigates failed steps and publishes their reports.

    Ranks that check a step together all call `judge` together, and reach the same result.
    """

    def __init__(self, session: Session, checker: Checker, live: LiveTrace, onsets: Onsets, guard: Guard) -> None:
        self._session, self._checker, self._live, self._onsets, self._guard = session, checker, live, onsets, guard
        self._replayer = Replayer(session.names)
        self.last: Judgement | None = None  # until a step is healthy
        self._snapshots: dict[Incident, Snapshot] = {}  # of the reports since then

    def judge(self, step: Step, request: Request, facts: Judgement, mode: Mode) -> Judgement | None:
        """Completes the facts, and reports the step unless it is routine. Returns None if it was healthy after all."""
        policy, health, last = self._session.policy, facts.health, self.last
        is_stale = health.uncleared and not step.is_repeat and (last is None or last.is_an_attempt)
        may_be_routine = policy.may_be_routine(health) and not is_stale
        failure = facts.failure._replace(is_routine=may_be_routine, scale_may_help=not (health.bad_loss or is_stale))
        facts = facts._replace(failure=failure)

        has_reported = bool(self._session.reports.failures) and decide(failure, mode).action is not Action.STOP
        is_ruined = has_reported and not may_be_routine and bool(with_nan(request.outline.trained_weights()))
        is_news, is_worth_a_replay, is_ruined = request.meeting.any_of_each(
            "replay",
            is_stale or not self._is_left_over(step, facts),
            policy.is_worth_a_replay(health, may_be_routine, has_reported),
            is_ruined,
        )
        judgement: Judgement | None
        if not is_news and last is not None:
            debug.steps(f"step {facts.step} has the same inf or NaN as step {last.step}")
            failure = failure._replace(is_routine=last.failure.is_routine, scale_may_help=last.failure.scale_may_help)
            judgement = facts._replace(failure=failure, incident=last.incident, attachments=last.attachments)
        elif is_worth_a_replay and not is_ruined:
            judgement = self._diagnose(step, request, facts, mode, is_stale)
        else:
            debug.steps(f"step {facts.step} is not worth a replay")
            judgement = facts
            if not may_be_routine:
                self._count_failure(facts.step)
                self._session.reports.count_repeat()
        self.last = judgement
        return judgement

    def _is_left_over(self, step: Step, facts: Judgement) -> bool:
        """Returns whether the check only found the same failure as the last check."""
        if self.last is None:
            return False
        if self.last.step == facts.step and (step.is_repeat or (facts.health.bad_state and self.last.health.bad_state)):
            return True
        return facts.health.uncleared and not (facts.health.bad_loss or facts.health.bad_state)

    def _diagnose(self, step: Step, request: Request, facts: Judgement, mode: Mode, is_stale: bool) -> Judgement | None:
        policy, health, failure = self._session.policy, facts.health, facts.failure
        explanation = self._uncleared_gradients() if is_stale else self.explain(request)
        is_fault, is_overflow, is_accident, no_scale_helps, is_scaled = request.meeting.any_of_each(
            "cause",
            explanation.blames_this_rank,
            explanation.blames_the_scale,
            _is_an_accident([each.table[each.name] for each in self._checker.changed], explanation),
            not explanation.scale_may_help(health.scale),
            health.scale is not None or explanation.scale_used > 1,
        )
        if health.bad_state and not is_accident:
            debug.steps("the infinities in the model's state were put there on purpose")
            self._checker.accept_masks()
            health = health._replace(bad_state=False, bad_saved_state=False)
            if not health.is_bad_step:
                return None
        is_applied = failure.update is Update.APPLIES
        failure = failure._replace(
            is_routine=not (is_fault or is_stale) and policy.is_routine(health, is_scaled, is_overflow, is_applied),
            scale_may_help=failure.scale_may_help and not no_scale_helps,
            corrupted_state=failure.corrupted_state and health.bad_state,
        )
        facts = facts._replace(health=health, failure=failure)
        if failure.is_routine:
            policy.record_back_off(explanation.largest_scale)
            return facts._replace(incident=self.incident(request.step, explanation.evidence))

        policy.spend_on_a_failure()
        self._count_failure(request.step)
        if explanation.origin is None and (is_fault or is_overflow or _may_have_received_it(explanation, request)):
            incident, attachments = self.incident(request.step, FromAnotherRank("backward")), Attachments()
        else:
            incident, attachments = self.incident_in_its_batch(
                step, request, self._repeated(step, request, explanation)
            )
        incident.began = self._onsets.at_a_failure(incident, explanation.found)
        if policy.has_collapsed(health):
            incident.stall = Stall(health.scale, policy.lost_in_a_row)
            incident.began = incident.began or self._onsets.at_a_stall()
        is_last = decide(failure, mode).action is Action.STOP and not failure.is_stalled
        incident = self.publish_and_prove(incident, attachments, explanation, request, is_last)
        return facts._replace(incident=incident, attachments=attachments)

    def _repeated(self, step: Step, request: Request, explanation: Explanation) -> Explanation:
        """Adds how the step fares when it is run a few more times, if its replay was finite."""
        evidence = explanation.evidence
        if not isinstance(evidence, Unexplained) or evidence.found is None or evidence.found.culprits:
            return explanation
        loss = sum(step.losses) / (1.0 if step.call_count else request.scale or 1.0)
        repeats = repeat_the_step(self._session.names.model_of(request.entries()), request, loss)
        return explanation._replace(evidence=evidence._replace(repeats=repeats))

    def _count_failure(self, step: int) -> None:
        self._session.tally.count_failure(step)
        self._session.policy.record_failure(self._onsets.has_an_odd_batch)

    def judge_error(self, step: Step, request: Request) -> Incident | None:
        """Reports the request's exception, if it came of an inf or NaN."""
        if not request.outline.log or not self._session.policy.spend_on_an_exception():
            return None
        explanation = self.explain(request)
        if explanation.origin is None or explanation.found is None or not explanation.found.raised_on_it:
            return None
        self._count_failure(request.step)
        incident, attachments = self.incident_in_its_batch(step, request, explanation)
        incident.began = self._onsets.at_a_failure(incident, explanation.found)
        incident = self.publish_and_prove(incident, attachments, explanation, request)
        self.save_snapshot(incident)
        return incident

    # Explanations

    def explain(self, request: Request) -> Explanation:
        """Explains the step by its live trace, if it had one that leaves no doubt, and else by a replay."""
        record = self._live.finish(request.error)
        live = None if record is None else Explanation.of_record(record, request)
        if not request.meeting.any("live", live is None or not live.is_conclusive) and live is not None:
            return live
        entries = request.outline.entries
        orders = [entry.order for entry in entries]  # a replay puts its own in their place
        replayed = self._replayer.explain(request)
        if live is None or not _tells_more(live, replayed, self._live.is_whole):
            return replayed
        for entry, order in zip(entries, orders):
            entry.order = order
        return live._replace(is_the_scale=replayed.is_the_scale)

    def _uncleared_gradients(self) -> Explanation:
        if not self._checker.uncleared:
            return Explanation(FromAnotherRank("backward"))
        owner, name = self._session.names.of_weight(self._checker.uncleared[0])
        return Explanation(UnclearedGradients(Label("gradient", owner, f"{name}.grad")))

    # Incidents and their reports

    def incident(self, step: int, evidence: IncidentEvidence) -> Incident:
        return Incident(step, evidence, rank(), environment(), warnings=tuple(self._session.climbing))

    def incident_in_its_batch(
        self, step: Step, request: Request, explanation: Explanation
    ) -> tuple[Incident, Attachments]:
        incident, batch = self.incident(request.step, explanation.evidence), FailingBatch()
        with self._guard("keep the batch"):
            batch = failing_batch(step, request.outline, explanation, self._session.names)
        incident.micro_batch, incident.samples = batch.micro_batch, batch.samples
        if self._session.tally.only_predicts:
            incident.call = self._number_of_the_call(request, explanation.order)
        if request.outline.has_received:
            incident.stage = self._stage_of(explanation, request)
        return incident, batch.attachments

    def _number_of_the_call(self, request: Request, order: int | None) -> int | None:
        """Returns the number of the model call at `order` in the trace, or else of the first with a bad output."""
        units = [entry for entry in request.outline.entries if entry.unit is not None]
        if order is None:
            at = next((at for at, entry in enumerate(units) if entry.has_a_bad_output()), len(units) - 1)
        else:
            at = max(sum(entry.order < order for entry in units) - 1, 0)
        return self._session.tally.calls - len(units) + at if units else None

    def _stage_of(self, explanation: Explanation, request: Request) -> int | None:
        """Returns the pipeline stage that contains the origin. A rank may run several stages."""
        modules = ModelIndex(self._session.names.model_of(request.entries())).modules
        blamed = modules.get(explanation.origin.module or "\0") if explanation.origin else None
        return stage_that_runs(modules.values() if blamed is None else [blamed])

    def publish(
        self,
        incident: Incident,
        attachments: Attachments | None = None,
        is_last: bool = False,
        awaits_a_fix: bool = False,
    ) -> Incident:
        incident.history = self._onsets.chart(incident.began)
        session, attachments = self._session, attachments or Attachments()
        incident = session.reports.add(incident, attachments, is_last, awaits_a_fix)
        if incident in session.reports and attachments.snapshot is not None:
            self._snapshots[incident] = attachments.snapshot
        is_first = len(session.reports.failures) == 1
        if session.settings.snapshot and (is_first or not session.settings.sees_everything):
            self.save_snapshot(incident)
        return incident

    def forget_failures(self) -> None:
        """Clears the last failure and its snapshots. Call it when a step is healthy, or the training has ended."""
        self.last = None
        self._snapshots.clear()

    def save_snapshot(self, incident: Incident) -> None:
        """Saves the incident's weights. Call it only while they are still those that its step began with."""
        reports, wanted = self._session.reports, self._session.settings.snapshot
        snapshot = self._snapshots.pop(incident, None)
        if snapshot is None or wanted is False or reports.folder is None or not reports.can_take_a_snapshot(incident):
            return
        if wanted or fits(snapshot, reports.folder.path):
            reports.add_snapshot(incident, snapshot)
        else:
            self._session.log.warning("nantrace: %s", runs.snapshot_not_saved(snapshot.nbytes))

    def report_a_bad_update(
        self, step: int, evidence: IncidentEvidence, attachments: Attachments, is_last: bool
    ) -> Incident:
        self._count_failure(step)
        incident = self.incident(step, evidence)
        incident.began = self._onsets.at_a_failure(incident, None)
        incident = self.publish(incident, attachments, is_last)
        self._debug(incident, None)
        return incident

    def _debug(self, incident: Incident, request: Request | None) -> None:
        """Opens the debugger for the run's first failure, if that was asked for."""
        session = self._session
        if session.settings.opens_the_debugger and not session.has_opened_the_debugger and incident in session.reports:
            session.has_opened_the_debugger = True
            session.reports.flush()
            model = session.names.model_of(request.entries() if request else [])
            outline = request.outline if request and not obstacle_to(request) else None
            open_debugger(incident.origin, model, outline, session.log)

    def report_divergence(self, step: int, after_an_overflow_error: bool = False) -> None:
        """Reports the run as diverging, if its history says so. That never stops it."""
        began = self._onsets.at_an_overflow_error() if after_an_overflow_error else self._onsets.alarm()
        if began is not None:
            incident = self.incident(step, Diverging())
            incident.began, incident.layer_history = began, self._session.history.recent_layers()
            self.publish(incident)
            self._session.reports.flush()

    def add_the_stall(self, step: int) -> None:
        """Adds a stall to the latest report, which may have been written before more steps were skipped."""
        latest = self._session.reports.latest
        if latest is not None and latest.began is None and (began := self._onsets.at_a_stall()) is not None:
            latest.began, latest.history = began, self._onsets.chart(began)
            self._session.reports.reword(latest, at_step=step)

    def publish_and_prove(
        self,
        incident: Incident,
        attachments: Attachments,
        explanation: Explanation,
        request: Request,
        is_last: bool = False,
    ) -> Incident:
        """Publishes the report, then searches for a fix. The report comes first because the search may be cut short."""
        session, origin = self._session, explanation.origin
        is_searchable = can_be_searched(explanation)
        incident = self.publish(incident, attachments, is_last, awaits_a_fix=is_searchable)
        is_fix_due = session.settings.mode.applies_fixes and session.policy.is_fix_due()
        gathered = session.fixes.gathered if session.tally.only_predicts else None
        is_wanted = False
        if is_searchable and origin is not None:
            is_new = incident in session.reports and incident.search is None
            is_for_a_rescue = is_fix_due and not session.rescue.has_searched(origin)
            # Another input may need more modules in fp32, even for the same origin.
            may_need_more = gathered is not None and origin.cause == "overflow"
            is_wanted = is_new or is_for_a_rescue or may_need_more
        model = session.names.model_of(request.entries())
        search = search_for_a_fix(model, request, explanation, gathered or session.rescue.latest_fix, is_wanted)
        if is_wanted and origin is not None:
            incident.search = search
            session.rescue.remember(origin, search)
            session.reports.reword(incident)
            if search is not None and isinstance(search.result, Proof) and session.settings.sees_everything:
                session.fixes.add_proven(search.result.modules, model)
        self._debug(incident, request)
        # Even with nothing to share, this waits for the ranks that are still searching.
        fixes = request.meeting.exchange("fix", session.rescue.fix_for(origin) if is_fix_due else None)
        if fixes:
            self._apply([Remedy(*each) for each in fixes], incident, request)
        return incident

    def _apply(self, fixes: list[Remedy], incident: Incident, request: Request) -> None:
        """Applies all the ranks' fixes on each, so that they stay alike. One that is alone must change nothing."""
        session = self._session
        is_alone = rank() is not None and not request.meeting.is_joined and request.outline.is_distributed()
        if is_alone or request.outline.has_received:  # the next stage of a pipeline expects the dtype that it had
            return
        applied = session.rescue.apply(fixes, session.names.model_of(request.entries()), request.scaler)
        session.reports.add_rescue(session.reports.first_like(incident), applied, request.step)
        session.policy.begin_training()


def _tells_more(live: Explanation, replayed: Explanation, is_whole: bool) -> bool:
    """Returns whether the live trace explains more than the replay.

    An op explains more than an origin alone, which counts only if the live trace saw the whole segment.
    """
    if live.origin is None or (live.blames_the_scale and replayed.blames_this_rank):
        return False
    if live.origin.op:
        return replayed.origin is None or not replayed.origin.op
    return is_whole and replayed.origin is None


def _is_an_accident(changed: list[Tensor], explanation: Explanation) -> bool:
    """Returns whether non-finite state is corrupted. A trace recognizes an infinity that the code sets on purpose."""
    if not changed or with_nan(changed):
        return bool(changed)
    if explanation.found is not None and not explanation.differs:
        return explanation.found.reached("buffer") or explanation.found.reached("parameter")
    with private.Quiet():
        return any(tensor.isposinf().any() for tensor in changed)


def _may_have_received_it(explanation: Explanation, request: Request) -> bool:
    """Returns whether this rank replayed alone, found nothing, and shares its gradients with other ranks."""
    shares_gradients = request.outline.is_distributed() or request.outline.has_a_collective()
    is_finite = explanation.found is not None and not explanation.found.culprits and not explanation.differs
    return (
        world_size() > 1 and not request.meeting.is_joined and shares_gradients and is_finite and request.step_is_over
    )
