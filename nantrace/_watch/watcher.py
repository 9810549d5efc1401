"""The monitor behind `watch`. It notes what happens inside the watched function, and nothing outside it."""

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._capture import step_in
from .._data.diagnosis import Diagnosis, StepWarning
from .._data.failures import Attempt, Fitting, Guard
from .._data.folder import Folder
from .._monitor import (
    Attachments,
    Checkup,
    Explainer,
    Explanation,
    Monitor,
    Ranks,
    RunLog,
    StepState,
    Verdict,
    hooks,
    judge_error,
    non_finite,
    weights_of,
)
from .._outline import (
    Entry,
    ExpectedBackward,
    Outside,
    Role,
    Tensors,
    follow_compiled_functions,
    tensors_within,
    this_thread,
)
from .._report import Report, add_note
from .._rerun import Archive, CallState, copies_of, current_autocast, in_rerun, loss_in, save_batch
from .._torch import private
from .._torch.deepspeed import Engine
from .._torch.devices import is_capturing, is_device_failure
from .._torch.model import Model, ModelIndex, active_scaler, gradient_of
from .._wording import runs
from .options import NonFiniteError, Options, logger
from .sampling import Sampler


@dataclass
class _Call:
    """Of the watched function."""

    number: int  # within its step
    arguments: Entry
    state: CallState | None  # if there is to be a snapshot
    loss: ExpectedBackward | None = None

    @property
    def is_trained_on(self) -> bool:
        return self.loss is not None and self.loss.has_arrived


class Watcher(Monitor):
    def __init__(
        self, function: Callable[..., Any], model: Model, scaler: Any, options: Options, first_step: int = 0
    ) -> None:
        index, scaler = ModelIndex(model), active_scaler(scaler)
        if index.engine is not None:
            _refuse_under_deepspeed(index.engine, options)
        step_in()
        folder = None if options.directory is None else Folder(options.directory)
        guard = Guard(lambda note: logger.warning("nantrace.watch %s", note))
        run = RunLog(Explainer(model), folder, logger, rescues=options.on_failure == "rescue", first_step=first_step)
        super().__init__(run, guard)
        self.drops = options.on_failure in ("skip", "rescue")
        self.function, self.model, self.options, self.scaler = function, model, options, scaler
        self.archive = Archive(model, options.snapshot == "trainable")
        self.listeners = [options.on_failure] if callable(options.on_failure) else []
        self.before_raising: Callable[[], None] = lambda: None
        self._sampler: Sampler | None = None
        self.warnings: list[StepWarning] = []
        if options.sample_every:
            self._sampler = Sampler(options.sample_every, first_step, model, self.explainer, guard)
            self.warnings = self._sampler.warnings
        self.reporter.warnings = self.warnings
        self._thread: threading.Thread | None = None  # the one that trains
        self._calls: list[_Call] = []  # of this stretch
        self._calls_in_step = 0
        self._weights: list[Tensor] = []  # those that the latest calls used
        self._version = 0  # of those, after the last call
        self._trained_on: list[Tensor] = []  # the losses of the last step that backward reached
        self._waiting: list[_Call] = []  # never read: it keeps them alive, since their hooks hold them weakly
        self._by_hand = False  # the last step ended with no optimizer step to wait for
        self._closed = self._inside = False
        self._install(index.engine)

    def _install(self, engine: Engine | None) -> None:
        weakref.finalize(self, self.undo.close)
        hooks.listen(self.undo, self)
        follow_compiled_functions(self.undo)
        if self.scaler is not None and type(self.scaler) is not torch.amp.GradScaler and engine is None:
            hooks.follow_scaler(self.undo, type(self.scaler))
        if engine is not None:
            with Fitting() as attempt:
                self.follow_engine(engine, self.undo)
            if attempt.kind:
                self.guard.note(f"stands down, since this version of DeepSpeed does not fit ({attempt.reason})")
                self.close()

    @property
    def reports(self) -> list[Report]:
        if not self.ranks.are_voting and not self._inside:
            self.check_last_update(self.ranks)
            self._tell_listeners()
        return self.outcomes.reports

    def close(self, in_step: bool = False) -> None:
        """A distributed watcher waits for the other ranks only if all are known to be here: `in_step`."""
        if self._closed:
            return
        self._closed, self.drops = True, False
        alone = not self.find_ranks().are_voting
        if self._calls and alone and not self._by_hand:
            self._end_step(None)
        self.check_last_update(self.ranks if in_step else Ranks())
        self.check_optimizer_state()
        self.undo.close()
        self.cut(None)
        self.step = StepState()
        self.update = self.last_trained = None
        self._weights = []
        self.outcomes.close()
        if self.run.rescue is not None and (summary := self.run.rescue.summary()):
            logger.warning("%s", summary)
        self._tell_listeners()

    # Calls

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_to_be_watched():
            return self.function(*args, **kwargs)
        self._before_call()
        call = self._begin_call(args, kwargs)
        self.flight.note_batch(tensors_within((args, kwargs)))
        try:
            result = self._run(partial(self.function, *args, **kwargs))
        except Exception as error:
            self._explain_exception(error)
            raise
        loss = loss_in(result)
        if loss is None and result is not None:
            raise TypeError(
                f"The watched function returned a {type(result).__name__} with no loss in it. Return the loss as a "
                "tensor, alone or in a tuple or dict, and call backward outside the function."
            )
        if call is not None and loss is not None:
            self._end_call(call, loss)
        return result

    def _is_to_be_watched(self) -> bool:
        if self._closed or self._inside or not torch.is_grad_enabled() or in_rerun() or is_capturing():
            return False
        if self._thread is None and self.outcomes.folder is not None:
            self.outcomes.folder.begin_run(logger)
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.current_thread()
        if self._thread is not threading.current_thread():
            self.guard.note("does not check the calls that come from a second thread")
        return self._thread is threading.current_thread()

    def _before_call(self) -> None:
        if self._calls and self._calls[-1].is_trained_on and self._step_ended_unseen():
            self._by_hand = True
            self._end_step(None)
        has_dropped = any(call.loss is None or call.loss.is_dropped for call in self._calls)
        if has_dropped and self.step.passes == self.step.passes_before and not self.find_ranks().are_voting:
            self.end_stretch()  # so that an evaluation with no `no_grad` is not hoarded
            if not self.step.passes:
                self._calls_in_step = 0
        elif self.outline.is_full:
            self.end_stretch()
        self._tell_listeners()

    def _begin_call(self, args: Any, kwargs: Any) -> _Call | None:
        with self.guard("remember a call, so it is not watched"):
            self.outline.start_afresh()
            with private.unobserved():  # the function may use the model's state without calling it
                for root in self._roots():
                    self.outline.state.save(root)
            arguments = self.outline.add(Role.ARGUMENTS, self.function, args, kwargs)
            for slot in arguments.slots():
                if isinstance(slot, Outside):  # the batch is data, whatever made it
                    slot.is_computed = slot.from_numpy = False
            call = _Call(self._calls_in_step, arguments, self._state() if self.options.snapshot else None)
            self._calls.append(call)
            self._calls_in_step += 1
            return call
        return None

    def _roots(self) -> list[torch.nn.Module]:
        return [self.model] if isinstance(self.model, torch.nn.Module) else list(self.model.values())

    def _state(self) -> CallState:
        modules = [module for root in self._roots() for module in root.modules()]
        with private.unobserved():
            buffers = copies_of(modules)
        training = {id(module): module.training for module in modules}
        return CallState(self.outline.random.save(of_python=True), list(buffers), training, current_autocast())

    def _run(self, function: Callable[[], Any]) -> Any:
        def noted() -> Any:
            with self._noting():
                return function()

        if self._sampler is None or not self._sampler.is_due(self.triage.steps):
            return noted()
        return self._sampler.sample(self.triage.steps, noted, self.outline, self.find_ranks)

    @contextmanager
    def _noting(self) -> Iterator[None]:
        outer, self._inside = this_thread.recorder, True
        try:
            this_thread.recorder = self.recorder
            self.recorder.resume()
            yield
        finally:
            self.recorder.pause()
            this_thread.recorder, self._inside = outer, False

    def _end_call(self, call: _Call, loss: Tensor) -> None:
        with self.guard("remember a loss"):
            call.loss = ExpectedBackward(self.outline, loss, self.before_backward)
            self.losses.append(call.loss.value)
            if call not in self._calls:  # the stretch was cut while it ran
                self._calls.append(call)
            if call is self._calls[0]:
                self._weights = self.outline.weights()
            self._version = self._weights_version()
        if self._by_hand and not loss.isfinite().all():  # the last moment at which the weights are still good
            self._end_step(None)

    def _explain_exception(self, error: Exception) -> None:
        if isinstance(error, torch.OutOfMemoryError) or is_device_failure(error):
            return
        with self.judging("explain an exception"):
            if (report := judge_error(self, error)) is not None:
                add_note(error, report)
                if self.drops:
                    with private.Quiet():
                        for saved in self.outline.state.buffers:
                            saved.restore()
        self._tell_listeners()

    # Steps

    def _weights_version(self) -> int:
        first = next((weight for weight in self._weights if weight.requires_grad), None)
        return 0 if first is None else private.version_of(first)

    def _step_ended_unseen(self) -> bool:
        """A hand-written update, or a step that the user skipped."""
        if self.find_ranks().are_voting or self.engine is not None:
            return False
        return self._weights_version() != self._version or all(gradient_of(weight) is None for weight in self._weights)

    def _owns(self, optimizer: Any) -> bool:
        if self._inside or self._closed or is_capturing():
            return False
        if self.engine is not None:
            return optimizer is self.engine.engine
        if self._calls:
            self._weights = self.outline.weights() or self._weights
        return not set(map(id, self._weights)).isdisjoint(map(id, weights_of(optimizer)))

    def before_update(self, optimizer: Any, scaler: Any, again: bool) -> None:
        if self._owns(optimizer):
            self._by_hand = False
            self._thread = threading.current_thread()
            self.scaler = scaler or self.scaler
            self._end_step(optimizer, counts=not again)

    def _end_step(self, optimizer: Any, counts: bool = True) -> None:
        if optimizer is None and self._was_updated_since_forward():
            self.outline.obstacle = "the weights were updated by hand, with no optimizer step to wait for"
        self._trained_on = [call.loss.value for call in self._calls if call.loss and call.is_trained_on]
        self.end_step(optimizer, self._weights if optimizer is None else weights_of(optimizer), counts)

    def _was_updated_since_forward(self) -> bool:
        """A write through `.data` leaves the version alone, but shows if it made the weights non-finite."""
        return self._weights_version() != self._version or (self._by_hand and bool(non_finite(self._weights)))

    def weights_beside(self, updated: list[Tensor]) -> list[Tensor]:
        held = set(map(id, updated))
        return [] if self.engine else [weight for weight in self._weights if id(weight) not in held]

    def loss_of(self, losses: list[float], scale: float | None) -> float:
        return sum(losses) / len(losses) if losses else math.nan

    def cut(self, keep: Callable[[Tensor], bool] | None) -> None:
        # A loss that still waits for its backward pass has to hear of it.
        waiting = [call for call in self._calls if keep and call.loss and call.loss.is_awaited]
        super().cut(keep)
        self._waiting, self._calls = waiting, []

    def attach_to(self, explanation: Explanation) -> tuple[Diagnosis, Attachments]:
        diagnosis, order = explanation.diagnosis, explanation.order
        if not self._calls:
            return diagnosis, Attachments()
        guilty = self._guilty_call(order)
        if order is not None and self._calls_in_step > 1:
            count = self._calls_in_step if self.is_ending_a_step else None
            diagnosis = runs.with_micro_batch(diagnosis, guilty.number, count)
        return diagnosis, self._files_of(guilty)

    def _guilty_call(self, order: int | None) -> _Call:
        if order is None:
            return self._calls[0]
        starts = [(call.arguments, call) for call in self._calls]
        starts += [(call.loss.backward, call) for call in self._calls if call.loss and call.loss.backward]
        begun = [(entry.order, call) for entry, call in starts if entry.order < order]
        if not begun:
            return self._calls[0]
        _, latest = max(begun, key=lambda each: each[0])
        return latest

    def _files_of(self, call: _Call) -> Attachments:
        def write_batch(path: Any) -> set[str]:
            arguments = Tensors([]).operands_of(call.arguments)
            if arguments is None:
                raise ValueError("the batch was too large to keep, or was made by an earlier call")
            return save_batch(arguments, {}, path)

        snapshot = None if call.state is None else partial(self.archive.save_snapshot, call.state)
        return Attachments(write_batch, snapshot, bool(self.archive.trainer))

    def keep_for_the_update(self) -> Attachments:
        """No snapshot: the weights that a bad update began with are gone."""
        if self.options.directory is None or not self._calls:
            return Attachments()
        return Attachments(self._files_of(self._calls[-1]).batch)

    # What is done about a bad step

    def act_on(self, verdict: Verdict | None, step: StepState, optimizer: Any) -> None:
        self._calls_in_step = 0
        self._tell_listeners()
        is_to_raise = self.drops or self.options.on_failure == "raise"  # a step that was dropped has no verdict
        if verdict is not None and is_to_raise and not self._closed:
            self.before_raising()
            raise NonFiniteError(verdict.report)

    def is_to_be_dropped(self, checkup: Checkup, optimizer: Any) -> bool:
        is_harmful = checkup.would_last or checkup.bad_elsewhere
        return optimizer is not None and (is_harmful or self._trained_on_a_bad_loss(checkup))

    def _trained_on_a_bad_loss(self, checkup: Checkup) -> bool:
        """And not only on others, after the user had dropped the bad one."""
        return checkup.bad_loss and self.ranks.any(bool(non_finite(self._trained_on)))

    def _tell_listeners(self) -> None:
        for report in self.outcomes.take_news():
            for listener in self.listeners:
                with Attempt() as attempt:  # an alert that cannot be sent must not end the run
                    listener(report)
                if attempt.kind and issubclass(attempt.kind, NonFiniteError):
                    raise NonFiniteError(report)
                if attempt.kind:
                    logger.warning("Could not pass the report on (%s).", attempt.reason)


def _refuse_under_deepspeed(engine: Engine, options: Options) -> None:
    if options.on_failure in ("skip", "rescue") or (options.snapshot and engine.shards_weights):
        raise ValueError(
            'Under DeepSpeed, on_failure="skip" is not possible, nor "rescue", nor a snapshot under ZeRO 3. The engine '
            'skips bad steps itself in fp16, and in bf16 with "check_grad_overflow": true; it saves its own weights.'
        )
