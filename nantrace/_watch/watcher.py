"""Implements `watch`. Its monitor records what happens inside the watched function, and nothing outside."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._capture import step_in
from .._data.failures import Attempt, Fitting
from .._hooks import calls, events, updates
from .._hooks.events import Listener, in_rerun, this_thread
from .._measure import non_finite
from .._monitor import Monitor, Phase, Session, Settings, Stop, Updater, WatchedCall, wait_before_ending
from .._policy import Mode
from .._replay import Archive, CallState, ExpectedBackward, ModuleState, Outside, Role, tensors_within
from .._report import NonFiniteError, Report, add_note
from .._rerun import current_autocast, loss_in
from .._store import Folder
from .._torch import private
from .._torch.deepspeed import Engine
from .._torch.devices import is_capturing, is_device_failure
from .._torch.distributed import Ranks
from .._torch.model import Model, ModelIndex, active_scaler, gradient_of, weights_of
from .options import Options, logger
from .sampling import Sampler

_ONLY_REPORTS = Mode(stops=False)
_MODES = {"raise": Mode(is_strict=True), "skip": Mode(drops=True), "rescue": Mode(drops=True, applies_fixes=True)}


class Watcher(Listener):
    def __init__(
        self, function: Callable[..., Any], model: Model, scaler: Any, options: Options, first_step: int = 0
    ) -> None:
        index, scaler = ModelIndex(model), active_scaler(scaler)
        if index.engine is not None:
            _refuse_under_deepspeed(index.engine, options)
        step_in()
        mode = _MODES.get(options.on_failure, _ONLY_REPORTS) if isinstance(options.on_failure, str) else _ONLY_REPORTS
        folder = None if options.directory is None else Folder(options.directory)
        settings = Settings(mode, first_step=first_step, name="nantrace.watch", snapshot=bool(options.snapshot))
        self._session = Session(settings, model, folder, logger)
        self._monitor = Monitor(self._session, self._stop)
        self._monitor.scaler = scaler
        self.function, self.model, self.options = function, model, options
        self.archive = Archive(model, options.snapshot == "trainable")
        self.warnings = self._session.climbing
        self.listeners = [options.on_failure] if callable(options.on_failure) else []
        self.before_raising: Callable[[], None] = lambda: None
        self._sampler = Sampler(options.sample_every, self._session) if options.sample_every else None
        self._thread: threading.Thread | None = None  # the one that trains
        self._weights: list[Tensor] = []  # those that the latest calls used
        self._version = 0  # of those, after the last call
        self._waiting: list[WatchedCall] = []  # never read: it keeps them alive, since their hooks hold them weakly
        self._by_hand = False  # the last step ended with no optimizer step to wait for
        self._is_closed = self._is_inside = False
        self._install(index.engine, scaler)

    def _install(self, engine: Engine | None, scaler: Any) -> None:
        undo = self._monitor.undo
        weakref.finalize(self, undo.close)
        events.listen(undo, self)
        calls.hook_compiled_functions(undo)
        updates.hook_optimizers(undo)
        updates.hook_scalers(undo, scaler if engine is None else None)
        if engine is not None:
            with Fitting() as attempt:
                self._monitor.follow_engine(engine)
            if attempt.kind:
                self._monitor.guard.add_note(
                    f"is disabled, because this version of DeepSpeed is not supported ({attempt.reason})"
                )
                self.close()

    @property
    def reports(self) -> list[Report]:
        if self._monitor.can_judge_an_update_alone and not self._is_inside:
            self._monitor.check_last_update(can_raise=False)
            self._tell_listeners()
        return self._session.reports.all

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed, monitor, session = True, self._monitor, self._session
        if self._calls and not monitor.is_among_ranks and not self._by_hand:
            self._end_step_by_hand(_ONLY_REPORTS)
        monitor.finish()
        monitor.close()
        self._weights, self._waiting = [], []
        session.close()
        session.history.release()
        if session.reports.folder is not None:
            session.reports.folder.end_run()
        if session.settings.mode.applies_fixes and (summary := session.rescue.summary(session.tally)):
            logger.warning("%s", summary)
        self._tell_listeners()

    # Calls

    @property
    def _calls(self) -> list[WatchedCall]:
        """Returns the calls that have not been checked yet."""
        step = self._monitor.step
        return [] if step.phase is Phase.UPDATING else step.calls

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_to_be_watched():
            return self.function(*args, **kwargs)
        self._before_call()
        call = self._begin_call(args, kwargs)
        self._monitor.metrics.measure_batch(tensors_within((*args, *kwargs.values())))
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
        if self._is_closed or self._is_inside or not torch.is_grad_enabled() or in_rerun() or is_capturing():
            return False
        if self._thread is None and self._session.reports.folder is not None:
            self._session.reports.folder.begin_run(logger)
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.current_thread()
        if self._thread is not threading.current_thread():
            self._monitor.guard.add_note("does not check the calls that come from a second thread")
        return self._thread is threading.current_thread()

    def _before_call(self) -> None:
        monitor = self._monitor
        if self._calls and self._calls[-1].is_trained_on and self._step_ended_unseen():
            self._by_hand = True
            self._end_step_by_hand()
        step, unchecked = monitor.step, self._calls
        has_dropped = any(call.loss is None or call.loss.is_dropped for call in unchecked)
        # So that an evaluation with no `no_grad` is not hoarded.
        is_evaluation = has_dropped and step.passes == step.passes_before and not monitor.is_among_ranks
        if is_evaluation or monitor.outline.is_full:
            # A loss that still waits for its backward pass has to hear of it.
            self._waiting = [call for call in unchecked if call.loss and call.loss.is_awaited]
            monitor.check_segment()
            if is_evaluation and not step.passes:
                step.call_count = 0
        monitor.begin_forward()
        self._tell_listeners()

    def _begin_call(self, args: Any, kwargs: Any) -> WatchedCall | None:
        outline, step = self._monitor.outline, self._monitor.step
        with self._monitor.guard("record a call, so it is not watched"):
            outline.start_afresh()
            for root in self._roots():  # the function may use the model's state without calling it
                outline.state.save(root)
            arguments = outline.add(Role.ARGUMENTS, self.function, args, kwargs)
            for slot in arguments.slots():
                if isinstance(slot, Outside):  # the batch is data, whatever made it
                    slot.is_computed = slot.from_numpy = False
            call = WatchedCall(step.call_count, arguments, self._state() if self.options.snapshot else None)
            step.calls.append(call)
            step.call_count += 1
            return call
        return None

    def _roots(self) -> list[torch.nn.Module]:
        return [self.model] if isinstance(self.model, torch.nn.Module) else list(self.model.values())

    def _state(self) -> CallState:
        outline = self._monitor.outline
        models = ModuleState(outline.layouts)
        for root in self._roots():
            models.save(root)
        training = {key: module.training for key, module in models.modules.items()}
        return CallState(outline.random.save(of_python=True), models, training, current_autocast(), self.archive)

    def _run(self, function: Callable[[], Any]) -> Any:
        def recorded() -> Any:
            with self._recording():
                return function()

        if self._sampler is None or not self._sampler.is_due():
            return recorded()
        return self._sampler.sample(recorded, self._monitor.outline, self._ranks)

    def _ranks(self) -> Ranks:
        """Returns the ranks that make the same call at the same time."""
        return self._monitor.groups.of(self._monitor.outline.trained.values()).ranks

    @contextmanager
    def _recording(self) -> Iterator[None]:
        outer, recorder = this_thread.recorder, self._monitor.recorder
        try:
            this_thread.recorder, self._is_inside = recorder, True
            recorder.resume()
            yield
        finally:
            recorder.pause()
            this_thread.recorder, self._is_inside = outer, False

    def _end_call(self, call: WatchedCall, loss: Tensor) -> None:
        monitor = self._monitor
        with monitor.guard("record a loss"):
            call.loss = ExpectedBackward(monitor.outline, loss, self._on_backward)
            monitor.step.new_losses.append(call.loss.value)
            if call not in self._calls:  # the segment was cut while it ran
                self._calls.append(call)
            if call is self._calls[0]:
                self._weights = monitor.outline.weights()
            self._version = self._weights_version()
        if self._by_hand and not loss.isfinite().all():  # the last moment at which the weights are still good
            self._end_step_by_hand()

    def _on_backward(self) -> None:
        """Records a backward pass when the gradient reaches a loss. The end of the pass cannot be seen."""
        self._monitor.before_backward([])
        self._monitor.after_backward()

    def _explain_exception(self, error: Exception) -> None:
        if isinstance(error, (torch.OutOfMemoryError, NonFiniteError)) or is_device_failure(error):
            return
        if (report := self._monitor.explain_error(error, self._session.settings.mode.drops)) is not None:
            add_note(error, report)
        self._tell_listeners()

    # Steps

    def _weights_version(self) -> int:
        first = next((weight for weight in self._weights if weight.requires_grad), None)
        return 0 if first is None else private.version_of(first)

    def _step_ended_unseen(self) -> bool:
        """Returns whether there has been a hand-written update, or a step that the user skipped."""
        if self._monitor.is_among_ranks or self._monitor.engine is not None:
            return False
        return self._weights_version() != self._version or all(gradient_of(weight) is None for weight in self._weights)

    def _end_step_by_hand(self, mode: Mode | None = None) -> None:
        monitor = self._monitor
        # A write through `.data` leaves the version alone, but shows if it made the weights non-finite.
        if self._weights_version() != self._version or (self._by_hand and non_finite(self._weights)):
            monitor.outline.obstacle = "the weights were updated by hand, with no optimizer step to wait for"
        self._waiting = [call for call in self._calls if call.loss and call.loss.is_awaited]
        monitor.before_update(Updater(self._weights, scaler=monitor.scaler, has_run=True), mode=mode)
        monitor.after_update()
        self._tell_listeners()

    def _owns(self, optimizer: Any) -> bool:
        if self._is_inside or self._is_closed or is_capturing():
            return False
        if self._monitor.engine is not None:
            return optimizer is self._monitor.engine.engine
        if self._calls:
            self._weights = self._monitor.outline.weights() or self._weights
        return not set(map(id, self._weights)).isdisjoint(map(id, weights_of(optimizer)))

    def before_update(self, optimizer: Any, scaler: Any, again: bool) -> None:
        if self._owns(optimizer):
            monitor, self._by_hand, self._thread = self._monitor, False, threading.current_thread()
            monitor.scaler = scaler or monitor.scaler
            self._waiting = [call for call in self._calls if call.loss and call.loss.is_awaited]
            monitor.before_update(Updater(weights_of(optimizer), optimizer, scaler, monitor.engine), again)
            self._tell_listeners()

    def after_update(self, optimizer: Any) -> None:
        if self._monitor.is_updating_with(optimizer):
            self._monitor.after_update()
            self._tell_listeners()

    def after_refusal(self, optimizer: Any) -> None:
        with self._monitor.guard("find why the scaler raised"):
            self._session.warnings.explain_a_refusal(weights_of(optimizer))

    def _stop(self, ending: Stop) -> None:
        self._tell_listeners()
        if ending.can_raise and not self._is_closed:
            wait_before_ending(for_all=ending.is_shared)
            self.before_raising()
            raise NonFiniteError(ending.report)

    def _tell_listeners(self) -> None:
        for report in self._session.reports.take_news():
            for listener in self.listeners:
                with Attempt() as attempt:  # an alert that cannot be sent must not end the run
                    listener(report)
                if attempt.kind and issubclass(attempt.kind, NonFiniteError):
                    raise NonFiniteError(report)
                if attempt.kind:
                    logger.warning("Could not pass the report to the callback (%s).", attempt.reason)


def _refuse_under_deepspeed(engine: Engine, options: Options) -> None:
    if options.on_failure in ("skip", "rescue") or (options.snapshot and engine.shards_weights):
        raise ValueError(
            'Under DeepSpeed, on_failure="skip" and "rescue" are not supported, and ZeRO 3 does not support '
            'snapshots. The engine skips bad steps itself in fp16, and in bf16 with "check_grad_overflow": true. '
            "It saves its own weights."
        )
