"""Follows a run: remembers each call of the watched function, and sees where each step ends."""

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from .._capture import is_tracing
from .._data.diagnosis import StepWarning
from .._data.failures import Attempt, Guard
from .._report import Report, add_note
from .._rerun import Archive, Memory, Refused, Remembered, in_rerun, loss_in
from .._torch import private
from .._torch.deepspeed import Engine, on_each_gradient
from .._torch.model import Model, ModelIndex, Structure, active_scaler, bad_setting
from . import hooks
from .checker import Checker, Checkup
from .outcomes import NonFiniteError, Options, Outcomes, logger
from .ranks import Ranks
from .replay import Replayer
from .sampling import Sampler
from .skipping import Skipper
from .triage import Triage, Update

MAX_CALLS = 256  # micro-batches remembered for one step


class Watcher:
    def __init__(
        self, function: Callable[..., Any], model: Model, scaler: Any, options: Options, first_step: int = 0
    ) -> None:
        self.function, self.model, self.options = function, model, options
        self.scaler = active_scaler(scaler)
        self.before_raising: Callable[[], None] = lambda: None
        self._index = index = ModelIndex(model)
        self._ranks = Ranks(index)
        self._checker = Checker(index, self._ranks, self.scaler)
        self._replayer = Replayer(function, model, index, self._ranks)
        self.archive = Archive(index, options.snapshot == "trainable")
        self.outcomes = Outcomes(options, self.archive)
        self._triage = Triage(self._checker, self._replayer, self.outcomes)
        self._skipper = Skipper(self._checker) if options.on_failure == "skip" else None
        self._structure = Structure(model, index)
        self._thread: threading.Thread | None = None  # the one that trains
        self._memory: Memory | None = None
        self._calls: deque[Remembered] = deque(maxlen=MAX_CALLS)
        self._step = self._first_step = first_step
        self._version = 0
        self._update = Update(None, None, None)  # the last
        self._closed = self._inside = False
        self._guard = Guard(lambda note: logger.warning("nantrace.watch %s", note))
        every = options.sample_every
        self._sampler = Sampler(every, first_step, model, index, self._replayer, self._guard) if every else None
        self.warnings: list[StepWarning] = self._sampler.warnings if self._sampler else []
        self._last_was_sound = self._gradients_were_bad = False
        self._by_hand = False  # the last step ended with no optimizer step to wait for
        self._undo = ExitStack()
        self._in_an_engine = index.engine is not None and self._follow_engine(index.engine)
        if not self._closed:
            hooks.listen(self, self.scaler)

    def _follow_engine(self, engine: Engine) -> bool:
        """DeepSpeed has its own gradients, scaler and steps."""
        if self._skipper or (self.options.snapshot and engine.shards_weights):
            raise ValueError(
                'Under DeepSpeed, on_failure="skip" is not possible, nor a snapshot under ZeRO 3. The engine skips '
                'bad steps itself in fp16, and in bf16 with "check_grad_overflow": true; and it saves its own weights.'
            )
        watcher = weakref.proxy(self)
        weakref.finalize(self, self._undo.close)
        with Attempt() as attempt:
            engine.around_updates(self._undo, lambda: watcher.before_update(None), lambda: watcher.after_update(None))
            self._checker.scaler, self._checker.arrived = self.scaler or engine.scaler, []
            for weight in {weight for _, _, weight in self._index.parameters() if weight.requires_grad}:
                self._undo.callback(on_each_gradient(weight, self._checker.probe_on_arrival).remove)
        if attempt.kind:
            self._closed = True
            self._guard.note(f"stands down, since this version of DeepSpeed does not fit ({attempt.reason})")
        return not attempt.kind

    @property
    def reports(self) -> list[Report]:
        if not self._ranks.many and not self._inside:
            self._check_last_update()
        return self.outcomes.reports

    def close(self, in_step: bool = False) -> None:
        """A distributed watcher starts a collective only if all ranks are known to be here: `in_step`."""
        if not self._closed:
            self._closed = True
            hooks.stop_listening(self)
            self._undo.close()
            if self._calls and not self._ranks.many and not self._by_hand:
                self._check_step()
            if in_step or not self._ranks.many:
                self._check_last_update()
            self._calls.clear()
            self._update = Update(None, None, None)
            self.outcomes.close()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._closed or self._inside or not torch.is_grad_enabled() or in_rerun() or private.is_capturing():
            return self.function(*args, **kwargs)
        if self._thread is not threading.current_thread():
            if self._thread is not None and self._thread.is_alive():
                return self.function(*args, **kwargs)
            self._thread = threading.current_thread()
        if self._calls and self._calls[-1].gradient is not None and self._step_ended_unseen():
            self._by_hand = True
            self._end_step(None)
        call = self._remember(args, kwargs)
        self._inside = True
        try:
            if self._sampler and self._sampler.is_due(self._step):
                result = self._sampler.sample(self._step, functools.partial(self.function, *args, **kwargs), call)
            else:
                result = self.function(*args, **kwargs)
        except Exception as error:
            self._explain(error, call)
            raise
        finally:
            self._inside = False
        loss = loss_in(result)
        if loss is None and result is not None:
            raise TypeError(
                f"The watched function returned a {type(result).__name__} with no loss in it. Return the loss as a "
                "tensor, alone or in a tuple or dict, and call backward outside the function."
            )
        if call is not None and loss is not None:
            self._keep(call, loss)
        return result

    def _remember(self, args: Any, kwargs: Any) -> Remembered | None:
        with self._guard("remember a call, so it is not watched"):
            self._forget_dropped()
            # Early on, the model may have moved, or built its lazy parts, since `watch` was called.
            changed = not self._calls and self._structure.has_changed()
            if changed:
                self._index.read(self.model)
                self._structure = Structure(self.model, self._index)
            if changed or self._memory is None or (self._step < self._first_step + 2 and not self._calls):
                self._memory = Memory(self._index)
                self._checker.refresh()
            return Remembered(self._memory, args, kwargs, step_begins=not self._calls)
        return None

    def _forget_dropped(self) -> None:
        """Calls that no backward pass can reach any more. One with a bad loss stays, to be reported."""
        dropped = [call for call in self._calls if call.gradient is None and call.graph() is None]
        bad = next((call for call in dropped if call.loss is not None and not call.loss.isfinite().all()), None)
        for call in dropped:
            if call is not bad:
                self._calls.remove(call)

    def _explain(self, error: Exception, call: Remembered | None) -> None:
        if (
            call is None
            or is_tracing()
            or isinstance(error, torch.OutOfMemoryError)
            or private.is_device_failure(error)
        ):
            return
        with self._guard("explain an exception"):
            if report := self._triage.raised(self._step, call):
                add_note(error, report)
                if self._skipper:
                    call.restore_buffers()

    def _keep(self, call: Remembered, loss: torch.Tensor) -> None:
        call.loss = loss.detach().clone()  # `loss /= n` would change it
        if loss.requires_grad:

            def note_gradient(gradient: torch.Tensor) -> None:
                call.gradient = gradient.detach()

            loss.register_hook(note_gradient)
            call.graph = weakref.ref(note_gradient)
            if self._gradients_were_bad and not self._calls and not self._in_an_engine:
                # A replay starts from clean gradients, so it would not see any that were never cleared.
                loss.register_hook(lambda _: call.leftovers.extend(self._checker.probe_gradients()))
        self._version = self._weights_version()
        self._calls.append(call)
        if self._by_hand and not call.loss.isfinite().all():  # the last moment at which the weights are still good
            self._end_step(None)

    def _weights_version(self) -> int:
        first = next((parameter for parameter in self._checker.parameters if parameter.requires_grad), None)
        return 0 if first is None else private.version_of(first)

    def _step_ended_unseen(self) -> bool:
        """A hand-written update, or a step that was skipped by the user or by a scaler that we were not given."""
        if self._ranks.many or self._in_an_engine:
            return False
        return self._weights_version() != self._version or all(p.grad is None for p in self._checker.parameters)

    def _owns(self, optimizer: Any) -> bool:
        groups = getattr(optimizer, "param_groups", ())
        return any(id(parameter) in self._checker.ids for group in groups for parameter in group["params"])

    def before_step(self, optimizer: Any) -> None:
        if in_rerun():
            raise Refused("the function steps an optimizer, which a rerun must not do")
        if not self._in_an_engine and self._owns(optimizer):
            self.before_update(optimizer)

    def after_step(self, optimizer: Any) -> None:
        if not self._in_an_engine and self._owns(optimizer):
            self.after_update(optimizer)

    def before_update(self, optimizer: Any) -> None:
        if not self._inside and not private.is_capturing():
            self._by_hand, self._thread = False, threading.current_thread()
            if self._calls:
                self._end_step(optimizer)

    def after_update(self, optimizer: Any) -> None:
        if self._last_was_sound and not self._inside and not private.is_capturing():
            self._checker.update = self._checker.probe_weights()
            self._update = Update(optimizer, optimizer and bad_setting(optimizer), self._update.call)

    def _check_last_update(self) -> None:
        update, self._checker.update = self._checker.update, None
        if update is not None and self._checker.is_bad(update):
            self._triage.spoilt_by(self._update, self._step - 1)

    def _end_step(self, optimizer: Any) -> None:
        """Check it, and do as `on_failure` says."""
        calls = list(self._calls)
        report, checkup = self._check_step()
        if report is None or checkup is None:
            if self._skipper:
                self._skipper.in_a_row = 0
            return
        stop = self.options.on_failure == "raise"
        if self._skipper and checkup.bad_update:
            stop = True  # no skip brings those weights back
        elif self._skipper and optimizer is not None and self._skipper.is_needed(calls, checkup):
            stop = not self._skipper.skip(calls, optimizer)
            if self.scaler:
                hooks.drop_step(self.scaler)
        if stop:
            self.before_raising()
            raise NonFiniteError(report)

    def _check_step(self) -> tuple[Report | None, Checkup | None]:
        calls, step = list(self._calls), self._step
        self._calls.clear()
        self._step += 1
        with self._guard("check a step") as attempt:
            checkup = self._checker.check(calls)
        if attempt.kind:
            return None, None
        self._gradients_were_bad = checkup.bad_gradients
        self._last_was_sound = not (checkup.bad_loss or checkup.bad_gradients)
        obstacle = "the step is inside a trace block" if is_tracing() else None
        if not self._last_was_sound and not self._ranks.many and self._updated_since_forward():
            obstacle = "the weights were updated by hand, with no optimizer step to wait for"
        spoilt = self._triage.spoilt_by(self._update, step - 1) if checkup.bad_update else None
        self._update = self._update._replace(call=calls[-1] if self.options.directory else None)
        self._inside = True
        try:
            failed = self._triage.judge(step, calls, checkup, obstacle)
        finally:
            self._inside = False
        return spoilt or failed, checkup

    def _updated_since_forward(self) -> bool:
        """A write through `.data` leaves the version alone, but shows if it made the weights non-finite."""
        if self._weights_version() != self._version:
            return True
        return self._by_hand and self._checker.is_bad(self._checker.probe_weights())
