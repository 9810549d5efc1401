"""Follows the steps of one thread: has each noted, checks it before its update, and has a bad one explained."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._data.diagnosis import Diagnosis
from .._data.failures import Guard
from .._data.verdict import Row
from .._data.vitals import Vitals
from .._flight import FlightRecorder
from .._outline import Outline, Recorder, follow_units
from .._report import Report
from .._torch import private
from .._torch.deepspeed import Engine, on_each_gradient
from .._torch.model import bad_setting, world_size
from .._wording import rescue, runs
from . import hooks
from .checker import Checker, Checkup, Subject, non_finite
from .explainer import Explanation, Request
from .optimizer_state import OptimizerStates
from .outcomes import Attachments
from .ranks import Ranks
from .reporter import Reporter
from .run_log import RunLog
from .step import AppliedUpdate, StepState, Verdict, weights_of

MAX_DROPS = 16  # steps in a row


class Monitor:
    """`run` and `watch` each derive from it, to say when the recorder is on, and what is done about a verdict."""

    judges_read_numbers = False  # whether one that is read outside a training step can be harm
    stops = False  # whether harm that would last ends the run
    drops = False  # whether a bad step is first dropped

    def __init__(self, run: RunLog, guard: Guard) -> None:
        self.run, self.guard = run, guard
        self.explainer, self.triage, self.outcomes = run.explainer, run.triage, run.outcomes
        self.outline, self.checker, self.step = Outline(), Checker(), StepState()
        self.recorder = Recorder(self.outline, self, guard)
        self.flight = FlightRecorder(guard)
        self.reporter = Reporter(run, self.flight, self.outline)
        self._dropped_in_a_row = 0
        self.scaler: Any = None
        self.losses: list[Tensor] = []  # of this stretch
        self.engine: Engine | None = None
        self.update: AppliedUpdate | None = None  # the last, until its weights have been checked
        self.ranks = Ranks()
        self._sound_update: AppliedUpdate | None = None  # the one that is being made
        self.optimizer_states = OptimizerStates()
        self.last_trained: object = None  # the optimizer and the model, held for the check when the run ends
        self._updated_by: set[int] = set()  # the optimizers that have had their turn in the last step
        self._last_explanation: Explanation | None = None  # for a second optimizer on the same gradients
        self._may_be_ruined = False  # a bad step has been applied, and none since has been sound
        self._uncleared_across_steps = self.is_ending_a_step = False
        self.undo = ExitStack()
        follow_units(self.undo, self.recorder)

    # What `run` and `watch` differ in

    def act_on(self, verdict: Verdict | None, step: StepState, optimizer: Any) -> None:
        raise NotImplementedError

    def attach_to(self, explanation: Explanation) -> tuple[Diagnosis, Attachments]:
        """Add what tells the guilty batch."""
        raise NotImplementedError

    def weights_beside(self, updated: list[Tensor]) -> list[Tensor]:
        """Those whose gradients a later update may apply."""
        raise NotImplementedError

    def loss_of(self, losses: list[float], scale: float | None) -> float:
        raise NotImplementedError

    def is_to_be_dropped(self, checkup: Checkup, optimizer: Any) -> bool:
        return checkup.would_last or checkup.bad_loss

    def before_a_sound_update(self, number: int, optimizer: Any, checkup: Checkup) -> None:
        """The outline is still there."""

    def explain(self, request: Request) -> Explanation:
        return self.explainer.explain(request)

    def keep_for_the_update(self) -> Attachments:
        return Attachments()

    def cut(self, keep: Callable[[Tensor], bool] | None) -> None:
        self.outline.cut(keep)
        self.losses = []

    def spans_updates(self, tensor: Tensor) -> bool:
        """Whether a later step's backward pass may go through it, as a GAN's does."""
        return False

    # What the recorder and the hooks tell

    def before_unit(self, unit: object, args: Any, kwargs: Any) -> None:
        if id(unit) in self.outline.called and self.outline.is_full:
            self.end_stretch()

    def after_compiled_function(self) -> None:
        pass

    def when_overdue(self) -> None:
        self.end_stretch()

    def before_gradients_change(self) -> None:
        pass

    def before_backward(self) -> None:
        self.step.passes += 1
        self.outline.note_backward()
        with self.guard("look at the gradients"):
            self.checker.before_backward()
        self.flight.before_backward()

    def before_closure(self, optimizer: Any) -> None:
        pass

    def before_update(self, optimizer: Any, scaler: Any, again: bool) -> None:
        raise NotImplementedError

    def before_step(self, optimizer: Any) -> None:
        pass

    def after_step(self, optimizer: Any) -> None:
        pass

    def after_refusal(self, optimizer: Any) -> None:
        with self.judging("tell why the scaler raised"):
            self.run.remarks.note_refusal(weights_of(optimizer))

    def follow_engine(self, engine: Engine, undo: ExitStack) -> None:
        """DeepSpeed has its own gradients, scaler and steps."""
        engine.around_updates(undo, partial(hooks.around_update, engine.engine))
        self.engine, self.scaler, self.checker.has_an_engine = engine, self.scaler or engine.scaler, True
        for weight in engine.engine.parameters():
            if weight.requires_grad:
                undo.callback(on_each_gradient(weight, self.checker.probe_on_arrival).remove)

    # Ends of stretches

    @contextmanager
    def judging(self, what: str) -> Iterator[None]:
        """A replay is no part of the step, so it is not noted."""
        with self.recorder.left_out(), self.guard(what):
            try:
                yield
            finally:
                self.outcomes.flush()

    def end_step(self, optimizer: Any, weights: list[Tensor], counts: bool = True) -> None:
        """The gradients of these weights are about to be applied. With no optimizer, that is done by hand, or was."""
        step, verdict = self.step, None
        with self.judging("check a step"):
            try:
                self.is_ending_a_step = True
                verdict = self._judge_step(optimizer, weights, counts)
                verdict = self._settle(verdict, optimizer, weights)
            finally:
                self.step, self.is_ending_a_step = StepState(), False
                self._last_explanation = step.explanation
                self.cut(self.spans_updates)
        self.act_on(verdict, step, optimizer)

    def _judge_step(self, optimizer: Any, weights: list[Tensor], counts: bool) -> Verdict | None:
        triage, self._sound_update = self.triage, None
        is_new = counts and self._is_a_new_step(optimizer)
        number = triage.steps if is_new else max(triage.steps - 1, 0)
        ranks = self.find_ranks()
        owner = next(iter(self.outline.state.modules.values()), None)
        figures = self.flight.figures_before_update(optimizer, weights, owner) if is_new else []
        checkup = self._check(weights, self.weights_beside(weights), ranks, figures)
        triage.note_attempt(id(optimizer), checkup, checkup.is_skipped)
        if is_new:
            self._updated_by.clear()
            triage.steps += 1
            loss = self.loss_of(self.step.losses, checkup.scale)
            self.flight.file(Vitals(number, loss, checkup.scale, checkup.is_skipped), optimizer, checkup.figures)
            self.recorder.around_modules = self.flight.probe.call_module if self.flight.probe else None
        else:
            self.step.explanation = self.step.explanation or self._last_explanation
        if checkup.bad_state and not checkup.bad_update:
            self.check_optimizer_state()
        report = self._judge_update(checkup.bad_update)
        report = report or self._judge(checkup, number, ranks, repeats=not is_new) or self.step.report
        self._remember(checkup)
        if optimizer is not None and not (checkup.bad_gradients or checkup.bad_update):
            self._expect_a_sound_update(optimizer, weights, number)
        if is_new:
            is_cut_off = self.drops or (self._is_last(checkup) and not triage.has_stalled(checkup))
            triage.note_step(checkup, has_a_report=report is not None, is_cut_off=is_cut_off)
            self._look_at_the_run(checkup, number, optimizer, weights)
        return None if report is None else Verdict(report, checkup)

    def _look_at_the_run(self, checkup: Checkup, number: int, optimizer: Any, weights: list[Tensor]) -> None:
        """What is found here never stops a run."""
        if self.triage.has_stalled(checkup):
            self.reporter.note_stall(number)
        if checkup.bad_step or checkup.bad_update:
            return
        if (diagnosis := self.reporter.onsets.alarm()) is not None:
            self.reporter.publish(diagnosis, number, Attachments())
        if optimizer is not None and self.engine is None:
            track = self.flight.track
            self.run.remarks.look_at(track.history, optimizer, weights, track.followed, self.outline)
        self.before_a_sound_update(number, optimizer, checkup)

    def _settle(self, verdict: Verdict | None, optimizer: Any, weights: list[Tensor]) -> Verdict | None:
        """Drop the step, if that is asked for. What is returned is still to be acted on."""
        if verdict is None:
            self._dropped_in_a_row = 0
            return None
        if self._is_last(verdict.checkup) and not verdict.checkup.bad_update:
            self.reporter.note_buffers_restored(verdict.report)
        if not self.drops:
            return verdict
        if verdict.checkup.bad_update or self.engine is not None:
            self._tell_of_the_rescue(verdict, rescue.too_late() if verdict.checkup.bad_update else rescue.not_ours())
            return verdict
        if not self.is_to_be_dropped(verdict.checkup, optimizer):
            return None
        self._dropped_in_a_row += 1
        self._drop_step(optimizer, weights)
        self.reporter.note_buffers_restored(verdict.report)
        if self._dropped_in_a_row >= MAX_DROPS:
            self._tell_of_the_rescue(verdict, rescue.gave_up(self._dropped_in_a_row))
            return verdict
        if self.run.rescue is not None:
            self.run.rescue.note_dropped(self.triage.steps - 1)
            if verdict.report in self.outcomes.reports and verdict.report.step == self.triage.steps - 1:
                self._tell_of_the_rescue(verdict, rescue.dropped())
        return None

    def _tell_of_the_rescue(self, verdict: Verdict, news: Row) -> None:
        if self.run.rescue is not None:
            self.reporter.tell(verdict.report, news, None if verdict.checkup.bad_update else self.triage.steps - 1)

    def _drop_step(self, optimizer: Any, weights: list[Tensor]) -> None:
        """As if its batch had never come."""
        self.restore_buffers(self.step)
        for weight in (*weights, *self.weights_beside(weights)):
            # An optimizer does nothing to a weight with no gradient. A hand-written update expects one.
            weight.grad = None if optimizer is not None or weight.grad is None else torch.zeros_like(weight.grad)
        if self.scaler:
            hooks.drop_step(self.scaler)
        self.flight.note_dropped()

    def _is_a_new_step(self, optimizer: Any) -> bool:
        """A second optimizer on the same gradients makes no second step."""
        has_run = self.step.passes or self.outline.called
        return bool(has_run) or not self.triage.steps or id(optimizer) in self._updated_by

    def _remember(self, checkup: Checkup) -> None:
        """What later steps are judged against."""
        self._uncleared_across_steps = True
        self.checker.had_bad_buffers = checkup.bad_buffers
        if self.step.buffers and not checkup.bad_buffers:
            self.checker.sound_buffers = self.step.buffers
        is_applied = self._may_be_ruined or not checkup.is_skipped
        self._may_be_ruined = checkup.bad_update or (checkup.bad_step and is_applied)
        if checkup.bad_step or checkup.bad_update:  # it is not the next update that spoils them
            self.checker.forget_masks()

    def _expect_a_sound_update(self, optimizer: Any, weights: list[Tensor], number: int) -> None:
        self.last_trained = (optimizer, self.outline.state.modules)
        self.checker.note_masks(optimizer, weights)
        sound = self.checker.sound_before(optimizer, weights)
        self._sound_update = AppliedUpdate(number, optimizer, sound, attachments=self.keep_for_the_update())

    @property
    def is_making_a_sound_update(self) -> bool:
        return self._sound_update is not None

    def after_update(self, optimizer: Any) -> None:
        self._updated_by.add(id(optimizer))
        self.flight.after_update()
        update, self._sound_update = self._sound_update, None
        if update is not None and update.optimizer is optimizer:
            with self.guard("check an update"):
                self.checker.probe_update(update.weights)
                if self.optimizer_states.is_due(optimizer, update.step):
                    self.checker.probe_state(optimizer)
                self.update = update._replace(bad_setting=bad_setting(optimizer) if self.engine is None else None)

    def check_optimizer_state(self) -> None:
        """It does not stop a run, whose other weights go on learning."""
        with self.judging("check an optimizer's state"):
            step = max(self.triage.steps - 1, 0)
            for tensors, sound_at in self.optimizer_states.newly_spoilt():
                self.reporter.publish(self.explainer.state_damage(tensors, sound_at, step), step, Attachments())

    def end_stretch(self, error: BaseException | None = None) -> Report | None:
        """Check what has been noted, and forget it. The step goes on, unless `error` has ended it."""
        report = None
        with self.judging("check part of a step"):
            try:
                report = self._judge_stretch(error)
            finally:
                self.step.passes_before = self.step.passes
                self.cut(lambda tensor: True)
        return report

    def _judge_stretch(self, error: BaseException | None) -> Report | None:
        """The other ranks may not be here, so this one is on its own."""
        step, alone = self.step, Ranks()
        if error is not None and (report := self.judge_error(error)) is not None:
            return report
        was_touched = self.checker.untouched is not None
        has_new_gradients = step.passes > step.passes_before
        checkup = self._check([], self.weights_beside([]) if has_new_gradients else [], alone, [])
        # A script that looks at bad gradients, and then makes no update, has a scaler or a guard of its own.
        if was_touched and checkup.bad_earlier and checkup.scale is None:
            self.triage.note_attempt(None, checkup, skipped=True)
        report = self._judge(checkup, self.triage.steps, alone)
        if checkup.bad_earlier:
            self._uncleared_across_steps = was_touched and checkup.scale is None
        step.spoilt_buffers = checkup.bad_buffers
        if not step.passes and not checkup.bad_buffers:  # nothing of the step has happened yet
            step.buffers.clear()
        step.report = step.report or (report if checkup.bad_step else None)
        return report

    def check_last_update(self, ranks: Ranks) -> Report | None:
        """Without waiting for the next step's check."""
        if self.update is not None:
            with self.judging("check an update"):
                return self._judge_update(self.checker.spoilt_the_weights(ranks))
        return None

    def restore_buffers(self, step: StepState) -> None:
        with private.Quiet():
            for saved in step.buffers.values():
                self.checker.last_sound(saved).restore()

    def find_ranks(self) -> Ranks:
        if self.outline.called and world_size() > 1:
            self.ranks = Ranks(self.outline.state.modules.values(), self.guard.note)
        return self.ranks

    def _check(self, updated: list[Tensor], others: list[Tensor], ranks: Ranks, figures: list[Tensor]) -> Checkup:
        outline, step = self.outline, self.step
        for saved in outline.state.buffers:
            step.buffers.setdefault(saved.key, saved)
        peaks = outline.output_peaks if self.judges_read_numbers else []
        has_read = self.judges_read_numbers and bool(outline.bad_reads or outline.raised_at)
        subject = Subject(
            self.losses, self.scaler, updated, others, list(step.buffers.values()), peaks, has_read, figures
        )
        outline.streams.wait()
        checkup = self.checker.check(subject, ranks)
        step.losses += checkup.losses
        return checkup

    # Judging

    def _judge(self, checkup: Checkup, number: int, ranks: Ranks, repeats: bool = False) -> Report | None:
        if checkup.bad_step:
            return self._judge_training(checkup, number, ranks, repeats)
        if checkup.bad_number or checkup.bad_output:
            self.judge_numbers(Request(self.outline, number, ranks, self.scaler, in_training=False), checkup)
        return None

    def _judge_update(self, is_bad: bool) -> Report | None:
        update, self.update = self.update, None
        if update is None or not is_bad:
            return None
        self.checker.forget_masks()
        self.triage.note_failure(update.step)
        diagnosis = update.diagnosis or self.explainer.optimizer_damage(
            non_finite(update.weights), update.optimizer, update.bad_setting, update.step
        )
        diagnosis = self.reporter.onsets.add_to_failure(diagnosis, None, update.step)
        return self.reporter.publish(diagnosis, update.step, update.attachments, self.stops)

    def _judge_training(self, checkup: Checkup, number: int, ranks: Ranks, repeats: bool) -> Report | None:
        """None if a loss scaler is only doing its job."""
        triage = self.triage
        is_stale = checkup.uncleared and self._uncleared_across_steps and not repeats
        may_be_routine = triage.may_be_routine(checkup) and not is_stale
        is_worth_it, is_ruined = ranks.any(*self._weigh_a_replay(checkup, may_be_routine))
        if may_be_routine and not (is_worth_it or is_ruined):
            return None
        if is_ruined or not is_worth_it:
            triage.note_failure(number)
            return self.outcomes.count_repeat()
        is_carried = False
        if is_stale:
            explanation = self.explainer.uncleared_gradients(self.checker.uncleared)
        else:
            explanation, is_carried = self._explain_or_carry(checkup, number, ranks, repeats)
        self.step.explanation = explanation
        is_fault, is_overflow = ranks.any(explanation.blames_this_rank, explanation.blames_the_scale)
        if not is_fault and not is_stale and triage.is_routine(checkup, is_overflow):
            triage.note_back_off(explanation.diagnosis.max_loss_scale)
            return None
        triage.spend_on_a_failure()
        triage.note_failure(number)
        request = Request(self.outline, number, ranks, self.scaler, checkup.scale)
        return self._report(explanation, checkup, request, is_carried, is_explained_somewhere=is_fault or is_overflow)

    def _is_last(self, checkup: Checkup) -> bool:
        return self.stops and checkup.would_last and not self.drops

    def _weigh_a_replay(self, checkup: Checkup, may_be_routine: bool) -> tuple[bool, bool]:
        """Whether one is worth its time, and whether the weights are ruined already, so that it could tell nothing."""
        has_reported = bool(self.outcomes.failures) and not self._is_last(checkup)
        is_ruined = has_reported and self._may_be_ruined and bool(non_finite(self.outline.weights()))
        return self.triage.is_worth_explaining(checkup, may_be_routine, has_reported), is_ruined

    def _explain_or_carry(self, checkup: Checkup, number: int, ranks: Ranks, repeats: bool) -> tuple[Explanation, bool]:
        """The harm may be left from an earlier stretch of the step, which has been explained. If so, it says so."""
        earlier = self.step.explanation if repeats or checkup.uncleared or self.step.spoilt_buffers else None
        if ranks.any(earlier is None)[0] or earlier is None:
            return self.explain(Request(self.outline, number, ranks, self.scaler, checkup.scale)), False
        return earlier, True

    def _report(
        self,
        explanation: Explanation,
        checkup: Checkup,
        request: Request,
        is_carried: bool,
        is_explained_somewhere: bool,
    ) -> Report:
        diagnosis, attachments = explanation.diagnosis, Attachments()
        if explanation.origin is None and (is_explained_somewhere or self._may_have_received_it(explanation)):
            diagnosis = runs.from_another_rank("backward")
        elif not is_carried:
            diagnosis, attachments = self.attach_to(explanation)
        diagnosis = self.reporter.onsets.add_to_failure(diagnosis, explanation.found, request.step)
        if is_carried:  # the outline that explained it is gone
            explanation = explanation._replace(is_the_step=False)
        if self.triage.has_stalled(checkup):
            diagnosis = runs.with_collapse(diagnosis, checkup.scale, self.triage.skipped_in_a_row)
            diagnosis = self.reporter.onsets.add_a_stall(diagnosis, request.step)
        return self.reporter.publish_and_prove(diagnosis, attachments, explanation, request, self._is_last(checkup))

    def _may_have_received_it(self, explanation: Explanation) -> bool:
        """It does not vote, but its gradients are shared with other ranks, and its own replay was finite."""
        shares = self.ranks.distributed or self.outline.has_a_collective()
        is_finite = explanation.found is not None and not explanation.found.culprits
        return world_size() > 1 and not self.ranks.many and shares and is_finite and not explanation.differs

    def judge_numbers(self, request: Request, checkup: Checkup) -> None:
        """The step itself is sound, so this ends nothing."""

    def judge_error(self, error: BaseException) -> Report | None:
        """The report, if the exception came of an inf or NaN."""
        if not self.outline.entries or not self.triage.spend_on_an_exception():
            return None
        request = Request(self.outline, self.triage.steps, Ranks(), self.scaler, in_training=False, error=error)
        explanation = self.explain(request)
        if explanation.origin is None or explanation.found is None or not explanation.found.raised_on_it:
            return None
        self.triage.note_failure(request.step)
        diagnosis, attachments = self.attach_to(explanation)
        diagnosis = self.reporter.onsets.add_to_failure(diagnosis, explanation.found, request.step)
        return self.reporter.publish_and_prove(diagnosis, attachments, explanation, request)
