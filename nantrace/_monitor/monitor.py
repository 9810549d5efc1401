"""Follows the steps of one thread: has each noted, checks it before its update, and hands a bad one to `judging`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from .._data.diagnosis import Diagnosis
from .._data.failures import Guard
from .._data.vitals import Vitals
from .._flight import FlightRecorder
from .._outline import Outline, Recorder, follow_units
from .._report import Report
from .._torch.deepspeed import Engine, on_each_gradient
from .._torch.model import bad_setting, world_size
from . import hooks
from .checker import Checker, Checkup, Subject
from .dropping import DroppedSteps, drop_gradients
from .explainer import Explanation, Request
from .judging import judge_checkup, judge_error, report_bad_update
from .optimizer_state import OptimizerStates
from .outcomes import Attachments
from .ranks import Ranks
from .reporter import Reporter
from .run_log import RunLog
from .step import AppliedUpdate, StepState, Verdict, weights_of


class Monitor:
    """`run` and `watch` each derive from it, to say when the recorder is on, and what is done about a verdict."""

    judges_read_numbers = False  # whether one that is read outside a training step can be harm
    stops = False  # whether harm that would last ends the run
    drops = False  # whether a bad step is first dropped

    def __init__(self, run: RunLog, guard: Guard) -> None:
        self.run, self.guard = run, guard
        self.explainer, self.triage, self.outcomes = run.explainer, run.triage, run.outcomes
        self.outline = Outline()
        self.recorder = Recorder(self.outline, self, guard)
        self.checker = Checker()
        self.optimizer_states = OptimizerStates()
        self.flight = FlightRecorder(guard)
        self.reporter = Reporter(run, self.flight, self.outline)
        self._dropped = DroppedSteps(run, self.reporter)

        self.scaler: Any = None
        self.engine: Engine | None = None
        self.ranks = Ranks()

        self.step = StepState()
        self.losses: list[Tensor] = []  # of this stretch
        self.is_ending_a_step = False
        self._sound_update: AppliedUpdate | None = None  # the one that is being made

        # What earlier steps have left
        self.update: AppliedUpdate | None = None  # the last, until its weights have been checked
        self.last_trained: object = None  # the optimizer and the model, held for the check when the run ends
        self.may_be_ruined = False  # a bad step has been applied, and none since has been sound
        self.uncleared_across_steps = False  # any gradients that were not cleared are an earlier step's
        self._updated_by: set[int] = set()  # the optimizers that have had their turn in the last step
        self._last_explanation: Explanation | None = None  # for a second optimizer on the same gradients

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

    def judge_numbers(self, request: Request, checkup: Checkup) -> None:
        """The step itself is sound, so this ends nothing."""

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
        self.engine = engine
        self.scaler = self.scaler or engine.scaler
        self.checker.has_an_engine = True
        for weight in engine.engine.parameters():
            if weight.requires_grad:
                undo.callback(on_each_gradient(weight, self.checker.probe_on_arrival).remove)

    # Ends of steps and stretches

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
                self.is_ending_a_step = False
                self.step = StepState()
                self._last_explanation = step.explanation
                self.cut(self.spans_updates)
        self.act_on(verdict, step, optimizer)

    def _judge_step(self, optimizer: Any, weights: list[Tensor], counts: bool) -> Verdict | None:
        triage = self.triage
        self._sound_update = None
        is_new = counts and self._is_a_new_step(optimizer)
        number = triage.steps if is_new else triage.last_step
        ranks = self.find_ranks()
        owner = next(iter(self.outline.state.modules.values()), None)
        figures = self.flight.figures_before_update(optimizer, weights, owner) if is_new else []
        checkup = self._check(weights, self.weights_beside(weights), ranks, figures)
        triage.note_attempt(id(optimizer), checkup, checkup.is_skipped)
        if is_new:
            self._count_step(checkup, number, optimizer)
        elif self.step.explanation is None:
            self.step.explanation = self._last_explanation

        if checkup.bad_state and not checkup.bad_update:
            self.check_optimizer_state()
        report = (
            self._judge_update(checkup.bad_update)
            or judge_checkup(self, checkup, number, ranks, repeats=not is_new)
            or self.step.report
        )

        self._remember(checkup)
        if optimizer is not None and not (checkup.bad_gradients or checkup.bad_update):
            self._expect_a_sound_update(optimizer, weights, number)
        if is_new:
            is_cut_off = self.drops or (self.stops_at(checkup) and not triage.has_stalled(checkup))
            triage.note_step(checkup, has_a_report=report is not None, is_cut_off=is_cut_off)
            self._look_at_the_run(checkup, number, optimizer, weights)
        return None if report is None else Verdict(report, checkup)

    def _count_step(self, checkup: Checkup, number: int, optimizer: Any) -> None:
        self._updated_by.clear()
        self.triage.steps += 1
        loss = self.loss_of(self.step.losses, checkup.scale)
        self.flight.file(Vitals(number, loss, checkup.scale, checkup.is_skipped), optimizer, checkup.figures)
        self.recorder.around_modules = self.flight.probe.call_module if self.flight.probe else None

    def stops_at(self, checkup: Checkup) -> bool:
        """Whether the run ends at this step."""
        return self.stops and checkup.would_last and not self.drops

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
            self._dropped.note_sound_step()
            return None
        checkup = verdict.checkup
        if self.stops_at(checkup) and not checkup.bad_update:
            self.reporter.note_buffers_restored(verdict.report)
        if not self.drops:
            return verdict
        if checkup.bad_update or self.engine is not None:
            self._dropped.note_impossible(verdict)
            return verdict
        if not self.is_to_be_dropped(checkup, optimizer):
            return None
        self._dropped.count()
        self.checker.restore(self.step.buffers.values())
        drop_gradients([*weights, *self.weights_beside(weights)], optimizer, self.scaler)
        self.flight.note_dropped()
        self._dropped.tell_of(verdict)
        return verdict if self._dropped.are_too_many else None

    def _is_a_new_step(self, optimizer: Any) -> bool:
        """A second optimizer on the same gradients makes no second step."""
        has_run = self.step.passes or self.outline.called
        return bool(has_run) or not self.triage.steps or id(optimizer) in self._updated_by

    def _remember(self, checkup: Checkup) -> None:
        """What later steps are judged against."""
        self.uncleared_across_steps = True
        self.checker.had_bad_buffers = checkup.bad_buffers
        if self.step.buffers and not checkup.bad_buffers:
            self.checker.sound_buffers = self.step.buffers
        is_applied = self.may_be_ruined or not checkup.is_skipped
        self.may_be_ruined = checkup.bad_update or (checkup.bad_step and is_applied)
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
            step = self.triage.last_step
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
        if error is not None and (report := judge_error(self, error)) is not None:
            return report
        was_touched = self.checker.untouched is not None
        has_new_gradients = step.passes > step.passes_before
        checkup = self._check([], self.weights_beside([]) if has_new_gradients else [], alone, [])
        # A script that looks at bad gradients, and then makes no update, has a scaler or a guard of its own.
        if was_touched and checkup.bad_earlier and checkup.scale is None:
            self.triage.note_attempt(None, checkup, skipped=True)
        report = judge_checkup(self, checkup, self.triage.steps, alone)
        if checkup.bad_earlier:
            self.uncleared_across_steps = was_touched and checkup.scale is None
        step.spoilt_buffers = checkup.bad_buffers
        if not step.passes and not checkup.bad_buffers:  # nothing of the step has happened yet
            step.buffers.clear()
        if checkup.bad_step:
            step.report = step.report or report
        return report

    def check_last_update(self, ranks: Ranks) -> Report | None:
        """Without waiting for the next step's check."""
        if self.update is not None:
            with self.judging("check an update"):
                return self._judge_update(self.checker.spoilt_the_weights(ranks))
        return None

    def _judge_update(self, is_bad: bool) -> Report | None:
        update, self.update = self.update, None
        if update is None or not is_bad:
            return None
        return report_bad_update(self, update)

    def find_ranks(self) -> Ranks:
        if self.outline.called and world_size() > 1:
            self.ranks = Ranks(self.outline.state.modules.values(), self.guard.note)
        return self.ranks

    def _check(self, updated: list[Tensor], others: list[Tensor], ranks: Ranks, figures: list[Tensor]) -> Checkup:
        outline, step = self.outline, self.step
        for saved in outline.state.buffers:
            step.buffers.setdefault(saved.key, saved)
        subject = Subject(
            losses=self.losses,
            scaler=self.scaler,
            updated=updated,
            others=others,
            buffers=list(step.buffers.values()),
            output_peaks=outline.output_peaks if self.judges_read_numbers else [],
            read_a_bad_number=self.judges_read_numbers and bool(outline.bad_reads or outline.raised_at),
            figures=figures,
        )
        outline.streams.wait()
        checkup = self.checker.check(subject, ranks)
        step.losses += checkup.losses
        return checkup
