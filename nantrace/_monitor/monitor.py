"""Drives one thread's steps through their life cycle: records each, checks it, and passes any failure on."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._data import debug, signals
from .._data.failures import Guard
from .._data.health import Health
from .._data.incident import IncidentEvidence, Traced
from .._hooks import calls, updates
from .._hooks.events import in_rerun
from .._measure import FetchQueue, probe
from .._policy import Action, Mode
from .._replay import Outline, Recorder, hook_loaders, tensors_within
from .._report import Report
from .._store import Attachments
from .._torch import private
from .._torch.deepspeed import Engine, on_each_gradient
from .._torch.distributed import Ranks, world_size
from .._torch.model import gradient_of, gradients_of, weights_of
from .batches import batch_file_in, batch_file_of
from .diagnosis import Request
from .failures import Investigator
from .group import Group, Groups
from .health import Checker, Subject
from .live import LiveTrace
from .meeting import Meeting, announce, posting_a_failure
from .metrics import Metrics
from .numbers import Numbers
from .onset import Onsets
from .optimizer_state import OptimizerStates
from .pending import PendingUpdate, harm_of_a_traced_update
from .responder import Responder, Response, Stop
from .retrace import retrace_update
from .session import Session
from .step import Phase, Step
from .unwritten import UnwrittenTensors
from .updaters import Backup, Updater

_ONLY_REPORTS = Mode(stops=False)


class _Trained(NamedTuple):
    """The objects that the last step updated. They are kept for the checks at the end of the run."""

    optimizer: Any
    models: list[nn.Module]
    turns: set[int]  # the ids of the optimizers that have had theirs in that step
    was_dropped: bool


class Monitor:
    """Checks the steps of one training thread. `run` and `watch` send it events, and differ only in their settings.

    `stop` ends the training, usually by raising. `on_a_healthy_step` is called while the step's outline still exists.
    """

    def __init__(
        self,
        session: Session,
        stop: Callable[[Stop], None],
        on_a_healthy_step: Callable[[Step, Outline, Updater, Health], None] | None = None,
    ) -> None:
        self.session, self._stop, self._on_a_healthy_step = session, stop, on_a_healthy_step
        self.guard = Guard(session.guard.add_note)
        self.outline = Outline(session.names.model_around)
        self.recorder = Recorder(self.outline, self, self.guard)
        self.step = Step()
        self.groups = Groups(self.guard.add_note)
        self._group = Group()  # of the last update
        self.scaler: Any = None
        self.engine: Engine | None = None
        self._pending: PendingUpdate | None = None
        self._trained: _Trained | None = None
        self._usual_passes = 0  # backward ones, in the last healthy step

        self.metrics = Metrics(self.guard, session)
        self.live = LiveTrace(session, self.outline, self.guard, self._before_collective)
        self.marks_allocations = session.settings.sees_everything
        self._checker = Checker()
        self._optimizer_states = OptimizerStates()
        onsets = Onsets(self.metrics, session.names, self.outline)
        self._investigator = Investigator(session, self._checker, self.live, onsets, self.guard)
        self._responder = Responder(session, self._checker, self._investigator)
        self._numbers = Numbers(session, self._investigator)

        self.undo = ExitStack()
        calls.hook_units(self.undo)
        calls.add_recorder(self.undo, self.recorder)
        hook_loaders(self.undo)
        self.undo.callback(self.metrics.close)
        self._unwritten = UnwrittenTensors(self.undo, self.live, self.guard, session.warnings.warn_of_unwritten)
        self._engine_hooks = self.undo.enter_context(ExitStack())

    @property
    def has_trained(self) -> bool:
        return self._trained is not None

    def follow_engine(self, engine: Engine) -> None:
        self._engine_hooks.close()
        updates.hook_engine(self._engine_hooks, engine)
        self.engine, self.scaler = engine, engine.scaler
        self._checker.keeps_gradients = False
        for weight in engine.engine.parameters():
            if weight.requires_grad:
                self._engine_hooks.callback(on_each_gradient(weight, self._probe_on_arrival).remove)

    def _before_collective(self, name: str, ranks: Ranks) -> None:
        if (entry := self.recorder.unit) is not None:
            self.groups.record_collective(entry.unit, ranks)

    @property
    def is_among_ranks(self) -> bool:
        """Returns whether the segment has called a model that other ranks run too."""
        return world_size() > 1 and (
            bool(self._group.ranks) or self.outline.has_received or self.outline.is_distributed()
        )

    @property
    def can_judge_an_update_alone(self) -> bool:
        """Returns whether this rank can check an update alone.

        With sharded weights, the next step's meeting does that.
        """
        return not self._group.meets_at_each_step

    def _enter(self, phase: Phase) -> None:
        if self.step.phase is Phase.UPDATING:  # the optimizer calls its closure again, or has raised
            self.step = Step()
        pending = self._pending
        if pending is not None and pending.is_hand_written and pending.backup and phase is not Phase.CHECKING:
            self.check_last_update()
        self.step.enter(phase)

    # Forward and backward passes

    def begin_forward(self) -> None:
        self._enter(Phase.FORWARD)

    def before_unit(self, unit: object, args: Any, kwargs: Any) -> None:
        sees_everything, outline = self.session.settings.sees_everything, self.outline
        self._enter(Phase.FORWARD)
        if id(unit) in outline.called:  # a loop has come round
            # A script that looks at the gradients and makes no update has skipped the step, unless it accumulates.
            has_skipped = self.step.untouched is not None and self.step.passes >= self._usual_passes
            has_doubts = bool(outline.bad_reads or outline.raised_at) or has_skipped
            if outline.is_full:
                self.when_overdue()
            elif sees_everything and has_doubts and not self.is_among_ranks:
                self.check_segment()
        else:
            announce()
        if not sees_everything:
            return
        self.session.tally.calls += 1
        if id(unit) not in outline.called and isinstance(unit, nn.Module):
            self._before_a_first_call(self.session.names.model_around(unit))
        if id(unit) not in outline.called and isinstance(unit, private.engine_types()):
            if self.engine is None or self.engine.engine is not unit:
                with self.guard("follow DeepSpeed"):
                    self.follow_engine(Engine(unit))
        is_training = torch.is_grad_enabled()
        if is_training and self.step.first_unit in (None, id(unit)):
            self.step.first_unit = id(unit)
            self.metrics.measure_batch(tensors_within((*args, *kwargs.values())))
        self.live.start_if_due(before_a_training_pass=is_training)

    def _before_a_first_call(self, model: nn.Module) -> None:
        if model not in self.session.called_models:
            self.session.called_models.add(model)
            with self.guard("look for uninitialized weights"):
                self._unwritten.look_at(model)
            with self.guard("apply the fixes"):
                self.session.fixes.apply_to(model)

    def after_compiled_function(self) -> None:
        """Starts a live trace that is due. A trace can neither begin nor end inside a compiled function."""
        self.live.start_if_due(before_a_training_pass=torch.is_grad_enabled())

    def when_overdue(self) -> None:
        if not self.step.passes:
            self.live.skip_this_step()
        self._look_at_what_is_held()
        self.check_segment()

    def _look_at_what_is_held(self) -> None:
        if self.session.settings.sees_everything and not self.step.passes:
            with self.guard("look at the script's tensors"):
                self._numbers.look_at_what_is_held(self.outline)

    def before_backward(self, losses: list[Tensor]) -> None:
        self._enter(Phase.BACKWARD)
        self.session.tally.has_run_backward = True
        self.step.passes += 1
        self.outline.graph = None
        with self.guard("look at the gradients"), private.unobserved():
            self._checker.before_backward()
            self.step.new_losses += [loss.detach() for loss in losses if loss.numel() == 1]
        self.metrics.before_backward()
        if self.session.settings.sees_everything:
            self.metrics.measure_other_data(self.outline.new_data)
            self.outline.new_data = []

    def after_backward(self) -> None:
        if self.step.phase is Phase.BACKWARD:
            self.step.enter(Phase.READY)

    def before_gradients_change(self) -> bool:
        """Probes the gradients before the script repairs or clears them. Returns whether they await an update."""
        step = self.step
        if step.phase in (Phase.FORWARD, Phase.READY) and step.passes > step.passes_probed and self.engine is None:
            step.passes_probed = step.passes
            with self.guard("look at the gradients"), private.Quiet():
                step.untouched = (step.untouched or []) + probe(map(gradient_of, self.outline.weights()))
        return step.passes > 0 and step.phase is not Phase.UPDATING

    def _probe_on_arrival(self, gradient: Tensor) -> None:
        if not in_rerun():
            with private.Quiet():
                self.step.arrived += probe([gradient])

    # Updates

    def update_in_backward(self, optimizer: Any) -> None:
        """Handles an update inside the backward pass. The step is checked when that pass has ended."""
        self.step.was_updated_in_backward = True
        self.outline.obstacle = "the weights were updated inside the backward pass"
        for gradient in gradients_of(optimizer):
            self._probe_on_arrival(gradient)

    def before_update(self, updater: Updater, again: bool = False, mode: Mode | None = None) -> None:
        """Checks the step. `again`: the optimizer has called its closure once more."""
        self.after_backward()  # in case a signal handler's exception has kept that from being told
        self._enter(Phase.CHECKING)
        self.step.optimizer = updater.optimizer
        step, tally, trained = self.step, self.session.tally, self._trained
        has_run = step.passes or self.outline.called
        step.is_repeat = again or (not has_run and trained is not None and id(updater.optimizer) not in trained.turns)
        step.number = tally.last_step if step.is_repeat else tally.steps
        try:
            self._check(updater, mode or self.session.settings.mode)
        finally:
            if self.step is step:
                step.enter(Phase.UPDATING)
                self.outline.cut(self._spans_updates)

    def _spans_updates(self, tensor: Tensor) -> bool:
        """Returns whether a later step's backward pass may go through the tensor, as in a GAN."""
        has_several = self.session.settings.sees_everything and len(self.session.optimizers) != 1
        return has_several and tensor.grad_fn is not None

    def is_updating_with(self, optimizer: Any) -> bool:
        return self.step.phase is Phase.UPDATING and self.step.optimizer is optimizer

    def before_step(self, optimizer: Any) -> None:
        self.live.before_step(optimizer, has_finite_gradients=self._pending is not None and not self._pending.judgement)

    def after_update(self) -> None:
        """Ends the step. With a hand-written update, call it right after `before_update`."""
        had_units = self.step.first_unit is not None
        self.step, pending = Step(), self._pending
        self.metrics.after_update()
        is_due = pending is not None and not pending.is_hand_written and pending.probes is None
        if pending is not None and is_due:
            with self.guard("check an update"):
                pending.end()
                self._optimizer_states.after_update(pending.updater.optimizer, pending.step)
        record = self.live.finish()
        if pending is not None and is_due:
            if pending.judgement is None and (record is not None or pending.outline is not None):
                with self.recorder.suspended(), self.guard("evaluate an update"):
                    pending.traced = self._retrace(pending) if record is None else harm_of_a_traced_update(record)
                self._report_traced_state(pending)
            pending.outline = None
            # On a device, a healthy update waits for the next step's sync, or for the script to save.
            is_free = all(each.is_cpu for each in pending.probes or ())
            if (pending.judgement or pending.traced or is_free) and self.can_judge_an_update_alone:
                self.check_last_update()
        self.live.start_if_due(before_a_training_pass=not had_units)

    def _retrace(self, pending: PendingUpdate) -> Traced | None:
        """Checks what an optimizer with code of its own has left. It syncs, since the gradients are about to go."""
        optimizer, outline = pending.updater.optimizer, pending.outline
        if outline is None or not (pending.has_corrupted_the_weights() or self._optimizer_states.is_bad(optimizer)):
            return None
        pending.attachments = batch_file_in(outline) if pending.attachments.batch is None else pending.attachments
        with signals.held_back():
            return retrace_update(optimizer, self.session.names.model_of(outline.entries))

    def _report_traced_state(self, pending: PendingUpdate) -> None:
        """Reports a traced update that corrupted only the optimizer's state."""
        if (traced := pending.traced) is not None and not traced.found.reached("parameter"):
            pending.traced = None
            self._optimizer_states.mark_reported(pending.updater.optimizer)
            respond = self._responder.to_a_side_issue
            self._respond_by(respond, pending.step, traced, self._mode_when_alone(), pending.attachments)

    def check_last_update(self, can_raise: bool = True, mode: Mode | None = None) -> None:
        """Checks the weights now, and not with the next step."""
        pending, is_bad = self._pending, False
        if pending is None or (pending.probes is None and not pending.is_hand_written):
            return
        with self.recorder.suspended(), self.guard("check an update"):
            is_bad = pending.has_corrupted_the_weights()
        if is_bad or not pending.is_hand_written:
            self._pending = None
        if is_bad:
            mode = mode or self.session.settings.mode
            self._respond_by(self._responder.to_a_bad_update, pending, mode, can_raise=can_raise)

    # Checks

    def check_segment(self, mode: Mode | None = None, can_raise: bool = True) -> None:
        """Checks what has been recorded, on this rank alone, and forgets it. The step goes on."""
        step = self.step
        try:
            self._check(None, mode or self._mode_when_alone(), can_raise)
        finally:
            step.passes_before, step.calls = step.passes, []
            if not step.passes and not self._checker.changed:  # nothing of the step has happened yet
                step.start = {}
            self.outline.cut(lambda tensor: True)
        self.live.finish()
        self.live.start_if_due()

    def _mode_when_alone(self) -> Mode:
        """Returns the mode for a failure that only this rank knows of.

        A rank that stopped or changed its model on its own would leave the others waiting.
        """
        return _ONLY_REPORTS if self.is_among_ranks else self.session.settings.mode

    def _check(self, updater: Updater | None, mode: Mode, can_raise: bool = True) -> None:
        """Checks the step and responds to a failure. If `updater` is None, the step is not over."""
        tally, was_touched, health = self.session.tally, self.step.untouched is not None, None
        tally.unfinished_checks += 1
        with self.recorder.suspended(), self.guard("check a step"):
            self.step.group.add(self.groups.of(self.outline.trained.values()))
            health, meeting = (self._check_segment(), Meeting()) if updater is None else self._check_step(updater, mode)
            if updater is not None and not health.flags:
                self._let_the_update_run(updater, health, Response())
        if health is None or not health.flags:
            tally.unfinished_checks -= 1
            return
        with signals.held_back():
            tally.unfinished_checks -= 1
            self._respond_by(self._respond, updater, health, meeting, mode, was_touched, can_raise=can_raise)

    def _check_segment(self) -> Health:
        has_new_gradients = self.step.passes > self.step.passes_before
        subject = Subject([], self._weights_beside([]) if has_new_gradients else [], self.scaler, [], [])
        return self._seen(self._checker.check(self.step, self.outline, subject, FetchQueue()))

    def _check_step(self, updater: Updater, mode: Mode) -> tuple[Health, Meeting]:
        step, session, pending, queue = self.step, self.session, self._pending, FetchQueue()
        if not step.is_repeat:
            self.metrics.before_update(queue, updater, self.outline.state)
        last_update = [] if pending is None else pending.probes or []
        others = self._weights_beside(updater.weights)
        subject = Subject(updater.weights, others, self.scaler, last_update, self._optimizer_states.take_probes())
        health = self._seen(self._checker.check(step, self.outline, subject, queue))
        if step.passes or not step.is_repeat:
            self._group = step.group
        health, meeting = self.groups.meet(self._group, updater.optimizer, health)

        is_skipped = health.bad_gradients and health.scale is not None
        is_lost = is_skipped or (mode.drops and (health.bad_gradients or health.bad_state))
        session.policy.record_update(id(updater.optimizer), health, is_lost)
        if not step.is_repeat:
            session.tally.steps += 1
            self.metrics.file(
                session.tally.last_step, step.loss(health.scale), health.scale, is_skipped, self.outline.state
            )
            step.number = session.tally.last_step if session.tally.checked == 1 else step.number  # it may be resumed
        if debug.steps.is_on:
            debug.steps(f"step {step.number}: {', '.join(health.flags) or 'healthy'}; loss scale {health.scale}")
        return health, meeting

    def _seen(self, health: Health) -> Health:
        """Clears the flags that this monitor ignores: `watch` checks only training."""
        if self.session.settings.sees_everything:
            return health
        return health._replace(bad_number=False, bad_output=False)

    def _weights_beside(self, updated: list[Tensor]) -> list[Tensor]:
        """Returns the other weights whose gradients a later update may apply."""
        optimizers = self.session.optimizers
        if self.engine is not None or (updated and self.session.settings.sees_everything and len(optimizers) < 2):
            return []
        held = set(map(id, updated))
        others = [weight for weight in self.outline.weights() if id(weight) not in held]
        if not (updated and optimizers):
            return others
        optimized = {id(weight) for optimizer in optimizers.keys() for weight in weights_of(optimizer)}
        return [weight for weight in others if id(weight) in optimized]

    def _let_the_update_run(self, updater: Updater, health: Health, response: Response) -> None:
        step, session, trained, action = self.step, self.session, self._trained, response.action
        assert step.number is not None
        if step.is_repeat and trained is not None:
            if trained.was_dropped and id(updater.optimizer) not in trained.turns:
                action = Action.DROP
            trained.turns.add(id(updater.optimizer))
        else:
            models = self.outline.state.roots
            self._trained = _Trained(updater.optimizer, models, {id(updater.optimizer)}, action is Action.DROP)
        self._checker.remember_state(step)
        self._expect_update(step.number, updater, health, response._replace(action=action))
        if action is Action.DROP:
            updater.drop(self._weights_beside(updater.weights))
            self.metrics.mark_dropped()
        if response.judgement is not None or health.bad_update or step.is_repeat:
            return

        self._investigator.forget_failures()
        self._usual_passes = step.passes
        session.tally.has_applied_a_step = True
        self._investigator.report_divergence(step.number)
        if updater.optimizer is not None and updater.engine is None:
            session.warnings.look_at_the_update(self.metrics.track, updater, self.outline)
        if session.settings.sees_everything:
            session.saved_models.after_a_healthy_step(self.outline.state.roots)
        if self._on_a_healthy_step is not None:
            self._on_a_healthy_step(step, self.outline, updater, health)

    def _expect_update(self, number: int, updater: Updater, health: Health, response: Response) -> None:
        step, earlier, action = self.step, self._pending, response.action
        if earlier is not None and earlier.backup is not None and earlier.updater.optimizer is updater.optimizer:
            # Its copy is the better one: a line search may have moved the weights, or the gradients are the same.
            if step.is_repeat or (earlier.is_hand_written and health.uncleared and action is not Action.DROP):
                return
        if self.outline.has_written_an_infinity:
            self._checker.look_for_masks_again()
        weights = self._checker.finite_weights(updater)
        # No snapshot goes with a bad update: the weights that it began with are gone.
        files = batch_file_of(step.calls[-1]) if step.calls and self.session.reports.folder else Attachments()
        cause = response.judgement if health.bad_gradients or updater.optimizer is None else None
        pending = self._pending = PendingUpdate(number, updater, weights, files, cause)
        if updater.optimizer is not None and updater.engine is None and not health.flags:
            pending.written = self._checker.weights_to_check(updater, weights)
            if updater.has_its_own_step and not self._group.others:
                pending.outline = copy.copy(self.outline)
        is_in_doubt = action is Action.OBSERVE or (action is Action.DROP and not updater.can_be_bypassed)
        if is_in_doubt and updater.engine is None:
            pending.backup = Backup([weight for weight in weights if weight.requires_grad], updater.optimizer)
            pending.state, pending.is_dropped = step.saved(), action is Action.DROP

    # Failures

    def _respond_by(self, respond: Callable[..., Stop | None], *args: Any, can_raise: bool = True) -> None:
        """Calls `respond`, and stops the training if it says so.

        Signal handlers are delayed meanwhile, so that they find a consistent model and a written report.
        """
        stop = None
        with signals.held_back():
            with self.recorder.suspended(), self.guard("report a failure"), posting_a_failure():
                try:
                    stop = respond(*args)
                finally:
                    self.session.reports.flush()
            if stop is not None:
                self._end_the_training(stop._replace(can_raise=can_raise))

    def _respond(
        self, updater: Updater | None, health: Health, meeting: Meeting, mode: Mode, was_touched: bool
    ) -> Stop | None:
        try:
            return self._respond_together(updater, health, meeting, mode, was_touched)
        except BaseException:
            meeting.leave()
            raise

    def _respond_together(
        self, updater: Updater | None, health: Health, meeting: Meeting, mode: Mode, was_touched: bool
    ) -> Stop | None:
        step, responder = self.step, self._responder
        number = self.session.tally.steps if step.number is None else step.number
        request = Request(self.outline, number, meeting, self.scaler, health.scale, step_is_over=updater is not None)
        request = request._replace(group=step.group if updater is None else self._group)
        if step.is_out_of_order:
            self.outline.obstacle = "its calls came in an order that nantrace does not support"
        own_mode = _ONLY_REPORTS if request.group.ranks else mode
        stop, response = None, Response()
        if health.bad_update and self._pending is not None:
            pending, self._pending = self._pending, None
            stop = responder.to_a_bad_update(pending, mode)
        else:
            if health.bad_optimizer_state:
                stop = self._report_side_issues(list(self._optimizer_states.newly_bad(self.session.names)), own_mode)
            if health.is_bad_step:
                response = responder.to_a_bad_step(step, updater, health, request, mode, was_touched)
            elif health.bad_number or health.bad_output:
                stop = responder.stop_if_strict(self._numbers.judge(step, request, health), own_mode) or stop
        stop = response.stop or stop
        if updater is not None and stop is None:
            self._let_the_update_run(updater, health, response)
        return stop

    def _report_side_issues(self, found: list[IncidentEvidence], mode: Mode) -> Stop | None:
        stops = [self._responder.to_a_side_issue(self.session.tally.last_step, evidence, mode) for evidence in found]
        return next(filter(None, stops), None)

    def _end_the_training(self, stop: Stop) -> None:
        """Resets the monitor and calls `stop`, so that the thread's next training starts clean."""
        optimizer = self.step.optimizer
        if self.step.number is None and self._trained is not None:
            optimizer = self._trained.optimizer
        self.step.enter(Phase.STOPPED)
        self.live.finish()
        self.outline.cut(None)
        self.outline.layouts.clear()
        self.step, self._pending, self._trained = Step(), None, None
        self._investigator.forget_failures()
        self._checker.release_the_model()
        self.session.policy.begin_training()
        self._stop(stop._replace(optimizer=optimizer))

    def explain_error(self, error: Exception, restores_state: bool = False) -> Report | None:
        """Returns the report, if the exception came of an inf or NaN."""
        request = Request(
            self.outline, self.session.tally.steps, Meeting(), self.scaler, in_training=False, error=error
        )
        with signals.held_back(), self.recorder.suspended(), self.guard("explain an exception"):
            if (incident := self._investigator.judge_error(self.step, request)) is not None:
                self.session.reports.flush()
                if restores_state:
                    self._checker.restore(self.outline.state.buffers)
                return self.session.reports.report_on(incident)
        return None

    def explain_overflow_error(self) -> bool:
        """Reports a divergence after the script raised OverflowError, and returns whether the run had diverged.

        A script can raise it when it computes a perplexity, for example.
        """
        with self.recorder.suspended(), self.guard("find why the script failed"):
            self._investigator.report_divergence(self.session.tally.last_step, after_an_overflow_error=True)
        return self.metrics.track.history.episode is not None

    # Between steps, and at the end

    def before_saving(self, saved: Sequence[nn.Module | Tensor], can_raise: bool, mode: Mode | None = None) -> None:
        """Checks the models before they are saved, so that a corrupted one does not overwrite a good checkpoint."""
        self.check_last_update(can_raise, mode=mode)
        if self.step.phase not in (Phase.CHECKING, Phase.UPDATING):
            with self.recorder.suspended(), self.guard("write the history"):
                self.metrics.record_a_checkpoint()
        for model in saved:
            evidence = self._harm_to(model)
            if evidence is not None and self.outline.log and self.step.phase is not Phase.UPDATING:
                self.check_segment(mode or self.session.settings.mode, can_raise)  # which may put it back
                evidence = self._harm_to(model)
            if evidence is not None:
                respond = self._responder.to_bad_weights
                self._respond_by(respond, evidence, mode or self.session.settings.mode, can_raise=can_raise)

    def _harm_to(self, model: nn.Module | Tensor) -> IncidentEvidence | None:
        with self.recorder.suspended(), self.guard("check a model"):
            if isinstance(model, Tensor):
                return self.session.saved_models.check_tensor(model)
            return self.session.saved_models.check(model, has_trained=self.session.tally.has_run_backward)
        return None

    def release(self, of_the_model: bool) -> None:
        """Weights are about to be replaced or moved. Or memory is wanted, which a dropped model may still take up."""
        outline = self.outline
        if self.step.passes or outline.awaits_backward or self.step.phase is Phase.UPDATING:
            return
        if self.can_judge_an_update_alone:
            self.check_last_update(can_raise=False)
            self._pending = None
        if of_the_model and self._trained is not None:
            self._check_optimizer_states()
            self._trained = None
        if outline.holds_a_model:
            self._look_at_what_is_held()
            self.check_segment(can_raise=False)
            if of_the_model:
                outline.forget_earlier()
        outline.layouts.clear()
        if of_the_model:
            self.step = Step()
            self._checker.release_the_model()
            self._investigator.forget_failures()

    def _check_optimizer_states(self) -> None:
        with self.guard("check an optimizer's state"):
            if found := list(self._optimizer_states.newly_bad(self.session.names)):
                self._respond_by(self._report_side_issues, found, _ONLY_REPORTS)

    def finish(self, error: Exception | None = None) -> None:
        """Checks all that is still unchecked. It is too late to stop anything. `error` has ended the script."""
        self.after_backward()
        self.check_last_update(mode=_ONLY_REPORTS)
        self._check_optimizer_states()
        if not self.session.settings.sees_everything:
            return
        self._look_at_what_is_held()
        if error is None or self.explain_error(error) is None:
            self.check_segment(_ONLY_REPORTS)
        if self._trained is not None:
            self.before_saving(self._trained.models, can_raise=False, mode=_ONLY_REPORTS)
        if suspects := self.session.saved_models.confirmed_suspects():
            self._respond_by(self._report_side_issues, suspects, _ONLY_REPORTS)

    def close(self) -> None:
        """Removes this monitor's hooks. Must be called on its own thread."""
        self.recorder.pause()
        self.live.close()
        self.outline.cut(None)
        self.outline.layouts.clear()
        self.step, self._pending, self._trained = Step(), None, None
        self._investigator.forget_failures()
        self.undo.close()
