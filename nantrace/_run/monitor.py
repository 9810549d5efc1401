"""The monitor behind `run`: one for each thread that trains. It notes all that the thread does."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._data.diagnosis import Diagnosis
from .._data.failures import Guard
from .._data.record import Record
from .._monitor import Attachments, Checkup, Explanation, Monitor, Ranks, Request, StepState, Verdict, hooks, weights_of
from .._outline import ExpectedBackward, Role, batch_of, leave_out, micro_batch_at, tensors_within, this_thread
from .._report import Report
from .._rerun import save_batch
from .._torch import compiler, private
from .._torch.deepspeed import Engine
from .._torch.devices import is_capturing
from .._torch.model import gradient_of
from .._torch.patching import patch
from .._wording import runs
from .comparing import compare_this_step
from .console import log
from .live import LiveTrace
from .numbers import Numbers
from .stopping import stop

if TYPE_CHECKING:
    from .training import Training

LIVE_STEPS = 3


class ScriptMonitor(Monitor):
    """A step ends where an optimizer is stepped or a scaler skips it; with no optimizer, at each backward pass."""

    judges_read_numbers = True

    def __init__(self, training: Training) -> None:
        super().__init__(training.run, Guard(training.notes.note))
        self.outline.model_around = training.finder.model_around
        self.training = training
        self.stops = not training.settings.keep_going
        self.drops = training.settings.rescue
        self._first_unit: int | None = None  # of this step, which is given the batch
        self._exit_status: int | None = None  # once the step that was asked for has been compared
        self.live = LiveTrace(training.finder, training.stay_on_top)
        self.numbers = Numbers(self)
        self.in_backward = self._updated_in_backward = False
        self.has_stopped = self.spoilt_the_weights = self._is_closed = False
        self._thread = threading.get_ident()
        self._too_long_to_trace = -1  # a step that began with a long evaluation
        self._for_the_engine = self.undo.enter_context(ExitStack())

    def start(self, is_late: bool) -> None:
        """`is_late`: the thread has done things already that we have not seen."""
        this_thread.recorder = self.recorder
        if is_late:
            self.outline.gap = "nantrace began to follow this thread in the middle of the step"
        else:
            self._trace_if_due()
        self.recorder.resume()

    def listen(self) -> None:
        hooks.listen(self.undo, self)

    def finish(self, error: BaseException | None) -> None:
        """The thread has ended, perhaps of an exception."""
        if not self._is_closed and not self.has_stopped:
            self.recorder.step_in()
            self.stops = self.drops = False
            self.check_last_update(Ranks())
            self.check_optimizer_state()
            self.numbers.conclude(error)
        self.close()

    def close(self) -> None:
        """On its own thread."""
        self._is_closed = True
        self._stop_noting()
        self.undo.close()

    def _stop_noting(self) -> None:
        this_thread.recorder = None
        self.recorder.pause()
        with self.guard("end a live trace"):
            self.live.finish()
            self.live.tidy()
        self.outline.cut(None)

    # Live traces

    def _is_traced_by_request(self) -> bool:
        first = self.training.settings.from_step
        return first is not None and self.triage.steps >= first

    def _trace_if_due(self, at_a_forward_pass: bool = False) -> None:
        """The first steps are traced for their warnings, so they can wait for a forward pass with gradients."""
        is_early = self.triage.steps < LIVE_STEPS and self._too_long_to_trace != self.triage.steps
        is_due = self._is_traced_by_request() or (is_early and at_a_forward_pass)
        with self.guard("begin a live trace"):
            if is_due and not (self._is_closed or self.has_stopped):
                self._start_live(is_whole=not (self.outline.entries or self.outline.gap))
            self.live.tidy()

    def _start_live(self, is_whole: bool) -> None:
        self.live.start(is_whole)
        if self.live.capture is not None:
            position = self.live.capture.context.position
            self.outline.clock = lambda: position.order

    def _end_live(self, error: BaseException | None = None) -> Record | None:
        self.outline.clock = None
        record = self.live.finish(error)
        if record is not None:
            self.training.learn_from(record, is_early=self.triage.steps <= LIVE_STEPS)
        return record

    def explain(self, request: Request) -> Explanation:
        """By the live trace, if there was one and it leaves no doubt."""
        record = self._end_live(request.error)
        live = None if record is None else self.explainer.from_record(record, request)
        needs_a_replay = request.ranks.any(live is None or not live.is_conclusive)
        if live is not None and not needs_a_replay:
            return live
        orders = [entry.order for entry in self.outline.entries]  # a replay puts its own in their place
        replayed = super().explain(request)
        if live is None or not self._tells_more(live, replayed):
            return replayed
        for entry, order in zip(self.outline.entries, orders):
            entry.order = order
        return live._replace(is_the_scale=replayed.is_the_scale)

    def _tells_more(self, live: Explanation, replayed: Explanation) -> bool:
        """An op tells more than an origin alone, which counts only if the live trace saw the whole stretch."""
        if live.origin is None:
            return False
        if live.origin.op:
            return replayed.origin is None or not replayed.origin.op
        return self.live.is_whole and replayed.origin is None

    # Stretches

    def before_unit(self, unit: object, args: Any, kwargs: Any) -> None:
        if self.training.has_stood_down:
            self.close()
            return
        self.training.has_called_a_model = True
        if isinstance(unit, private.engine_types()) and (self.engine is None or self.engine.engine is not unit):
            with self.guard("follow DeepSpeed"):
                self._follow_deepspeed(unit)
        if id(unit) in self.outline.called:  # a loop has come round
            has_doubts = bool(self.outline.bad_reads or self.outline.raised_at) or self.checker.untouched is not None
            if self.outline.is_full:
                self.when_overdue()
            elif has_doubts and not self.find_ranks().are_voting:
                self.end_stretch()
        if torch.is_grad_enabled() and self._first_unit in (None, id(unit)):
            self._first_unit = id(unit)
            self.flight.note_batch(tensors_within((args, kwargs)))
        self._trace_if_due(at_a_forward_pass=torch.is_grad_enabled())

    def after_compiled_function(self) -> None:
        """A live trace can neither begin nor end inside one."""
        self._trace_if_due(at_a_forward_pass=torch.is_grad_enabled())

    def when_overdue(self) -> None:
        if not self.step.passes:
            self._too_long_to_trace = self.triage.steps
        self.numbers.look_at_what_is_held()
        self.end_stretch()

    def end_stretch(self, error: BaseException | None = None) -> Report | None:
        report = super().end_stretch(error)
        with self.guard("end a live trace"):
            self._end_live()
        self._trace_if_due()
        return report

    def let_go(self, of_the_model: bool) -> None:
        """Weights are about to be replaced or moved. Or new ones are being made, in room that the old may have left."""
        outline = self.outline
        if self.step.passes or outline.awaits_backward:
            return
        if of_the_model and self.last_trained is not None:
            self.check_optimizer_state()
            self.last_trained = None
        if not (outline.called or outline.earlier or self.update):
            return
        if not self.ranks.are_voting:
            self.before_saving()
        self.numbers.look_at_what_is_held()
        self.end_stretch()
        if of_the_model:
            outline.forget_earlier()
            self.step = StepState()
            self.checker.sound_buffers = {}

    def before_saving(self) -> None:
        """Spoilt weights must not be written over a good checkpoint."""
        if not self.ranks.are_voting and self.check_last_update(self.ranks) is not None and self.stops:
            self.spoilt_the_weights = True
            self._stop(StepState())

    def before_gradients_change(self) -> None:
        """The script may repair them, or clear them and skip the step."""
        if self.step.passes > self.step.passes_looked_at and self.engine is None:
            self.step.passes_looked_at = self.step.passes
            with self.guard("look at the gradients"):
                self.checker.probe_gradients(self.outline.weights())

    def spans_updates(self, tensor: Tensor) -> bool:
        return len(self.training.optimizers) != 1 and tensor.grad_fn is not None

    def weights_beside(self, updated: list[Tensor]) -> list[Tensor]:
        if self.engine is not None or (updated and len(self.training.optimizers) < 2):
            return []
        if not updated:
            return self.outline.weights()
        held = {id(weight) for optimizer in list(self.training.optimizers) for weight in weights_of(optimizer)}
        held.difference_update(map(id, updated))
        return [weight for weight in self.outline.weights() if id(weight) in held]

    def loss_of(self, losses: list[float], scale: float | None) -> float:
        """They are what backward was called on, so scaled, and already divided among the micro-batches."""
        return sum(losses) / (scale or 1.0) if losses else math.nan

    def judge_numbers(self, request: Request, checkup: Checkup) -> None:
        self.numbers.judge(request, checkup)

    # Backward passes and updates

    def around_backward(self, losses: list[Tensor], run: Callable[[], Any]) -> Any:
        """Of a pass that adds to `.grad`."""
        with self.recorder.left_out():
            self.before_backward()
            with private.unobserved():
                self.losses += [loss.detach() for loss in losses if loss.numel() == 1]
            try:
                self.in_backward = True
                result = run()
            finally:
                self.in_backward = False
            if self._updated_in_backward or not (self.training.optimizers or self.engine):
                self._updated_in_backward = False
                self.end_step(None, self.outline.weights())
                self._begin_next_step()
            return result

    def _follow_deepspeed(self, engine: Any) -> None:
        """Its own bookkeeping is left out, and its backward pass is known by the gradient that reaches the loss."""

        def backward(original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
            with self.recorder.left_out():
                _expected = ExpectedBackward(self.outline, loss, lambda: None)  # for as long as the pass lasts
                return original(loss, *args, **kwargs)

        self._for_the_engine.close()
        self.scaler = None
        self.follow_engine(Engine(engine), self._for_the_engine)
        patch(self._for_the_engine, engine, "backward", backward)
        patch(self._for_the_engine, engine, "step", leave_out)

    def _is_here(self) -> bool:
        """An optimizer may be stepped inside a backward pass, on a device's own thread."""
        is_ours = threading.get_ident() == self._thread or (self.in_backward and private.current_node() is not None)
        return is_ours and not self._is_closed and not self.training.has_stood_down

    def before_closure(self, optimizer: Any) -> None:
        if self._is_here() and not self.has_stopped:
            self.recorder.resume()

    def before_update(self, optimizer: Any, scaler: Any, again: bool) -> None:
        if not self._is_here():
            return
        if self.has_stopped:  # the script has caught the stop, and gone on
            stop(1 if self._exit_status is None else self._exit_status)
        if is_capturing():
            self.guard.note("cannot check the steps that a CUDA graph replays")
        elif self.in_backward:
            self._note_update_in_backward(optimizer)
        else:
            self.recorder.pause()
            self.scaler = scaler
            unit = self.recorder.unit
            if unit is not None and unit.role is Role.MODULE:
                self.outline.obstacle = "the update is made inside a module's call"
            self.end_step(optimizer, weights_of(optimizer), counts=not again)

    def _note_update_in_backward(self, optimizer: Any) -> None:
        self._updated_in_backward = True
        self.outline.obstacle = "the weights were updated inside the backward pass"
        for weight in weights_of(optimizer):
            if (gradient := gradient_of(weight)) is not None:
                self.checker.probe_on_arrival(gradient)

    def before_step(self, optimizer: Any) -> None:
        if not self._is_here() or is_capturing():
            return
        with self.guard("trace an update"):
            if self.is_making_a_sound_update and self.training.is_first_update(optimizer):
                self._start_live(is_whole=False)
            if (capture := self.live.capture) is not None:
                if not capture.context.index.modules:
                    for root in self.training.finder.roots_of(weights_of(optimizer)):
                        capture.adopt(root, True)
                capture.stored.before_step(optimizer)

    def after_step(self, optimizer: Any) -> None:
        if self._is_here() and self.live.capture is not None:
            with self.guard("trace an update"):
                self.live.capture.stored.after_step(optimizer)

    def after_update(self, optimizer: Any) -> None:
        if not self._is_here() or self.in_backward or is_capturing():
            return
        super().after_update(optimizer)
        self._begin_next_step()
        unit = self.recorder.unit
        if unit is not None and unit.role is Role.MODULE and compiler.region_frame() is None:
            self.recorder.step_out()  # the module holds the whole training loop
        self.recorder.resume()

    def _begin_next_step(self) -> None:
        with self.guard("trace an update"):
            if (record := self._end_live()) is not None and self.update is not None:
                self._judge_traced_update(record)
        if self.update is not None and self.update.diagnosis is not None:
            self.before_saving()
        self.outcomes.flush()
        self._trace_if_due()

    def _judge_traced_update(self, record: Record) -> None:
        update = self.update
        diagnosis, spoilt_weights = self.explainer.from_update(record)
        if update is not None and diagnosis is not None:
            if spoilt_weights:  # the ranks act on that together
                self.update = update._replace(diagnosis=diagnosis)
            else:
                self.optimizer_states.note_reported(update.optimizer)
                self.reporter.publish(diagnosis, update.step, Attachments())

    def before_a_sound_update(self, number: int, optimizer: Any, checkup: Checkup) -> None:
        first = self.training.settings.compare_from
        if first is not None and number >= first:
            self._end_live()
            self._exit_status = compare_this_step(self, number, optimizer, checkup.scale)

    # What is done about a bad step

    def attach_to(self, explanation: Explanation) -> tuple[Diagnosis, Attachments]:
        diagnosis, origin, order = explanation.diagnosis, explanation.origin, explanation.order
        if order is not None and self.step.passes > 1:
            guilty = self.step.passes_before + micro_batch_at(self.outline, order)
            count = self.step.passes if self.is_ending_a_step else None
            if count is not None:
                guilty = min(guilty, count - 1)
            diagnosis = runs.with_micro_batch(diagnosis, guilty, count)
        with self.guard("keep the batch"), torch.inference_mode(False):
            batch = batch_of(self.outline, order)
            more: dict[str, Any] = {"others": batch.others}
            if batch.items is not None:
                more["indices"] = list(batch.items.indices)
                if origin is not None and (rows := batch.rows_of(origin)):
                    diagnosis = runs.with_items(diagnosis, rows, batch.items)
            if batch.args or batch.kwargs or batch.others:
                return diagnosis, Attachments(partial(save_batch, (batch.args, batch.kwargs), more))
        return diagnosis, Attachments()

    def act_on(self, verdict: Verdict | None, step: StepState, optimizer: Any) -> None:
        self._first_unit = None
        self.training.keep_the_ledger()
        if self._exit_status is not None:
            self.has_stopped = True
            self._stop_noting()
            self.ranks.wait_before_ending()
            stop(self._exit_status)
        if verdict is not None and (verdict.checkup.would_last or self.drops) and self.stops:
            self.spoilt_the_weights = verdict.checkup.bad_update
            self._stop(step)

    def _stop(self, step: StepState) -> None:
        self.has_stopped = True
        with self.guard("put the buffers back"):
            self.checker.restore(step.buffers.values())
        self._stop_noting()
        self.training.settings.tell("stopped")
        when = "" if self.spoilt_the_weights else " before the update, and put the buffers back"
        hint = " With --keep-going it would have gone on." if self.training.settings.compare_from is None else ""
        log.error("nantrace stopped the script%s.%s", when, hint)
        self.ranks.wait_before_ending()
        stop()
