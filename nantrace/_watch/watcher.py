"""The wrapper that `watch` returns: remembers each call, checks each step, and decides when to replay."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _rerun
from .._capture import finite, private
from .._capture.model import Model, ModelIndex, active_scaler
from .._capture.session import Capture, is_tracing
from .._diagnosis import Diagnosis, Moment, StepWarning
from .._formats import power
from .._report import Report
from . import hooks
from .memory import Memory, Remembered
from .options import Options
from .outcomes import NonFiniteError, Outcomes, logger
from .ranks import Ranks
from .replay import Replayer, from_another_rank, unexplained, with_line
from .trend import FLOOR, Trend

MAX_CALLS = 256  # micro-batches remembered for one step
MAX_REPLAYS = 32  # of failures
MAX_BACKOFF_REPLAYS = 64  # of skipped steps that turn out to be routine
LONG_RUN = 32  # skipped steps in a row
HISTORY = 200


class Watcher:
    """Call it in place of the function that it wraps."""

    def __init__(
        self, function: Callable[..., Any], model: Model, scaler: Any, options: Options, first_step: int = 0
    ) -> None:
        if not callable(function):
            raise TypeError(
                f"compute_loss must be a function, not a {type(function).__name__}. Pass the function itself, "
                "as in watch(compute_loss, model), and call the result in its place."
            )
        functools.update_wrapper(self, function, updated=())
        self.warnings: list[StepWarning] = []
        self.scaler = active_scaler(scaler)
        self.before_raising: Callable[[], None] | None = None
        self._function, self._model, self._options = function, model, options
        self._index = index = ModelIndex(model)
        self._ranks = Ranks(index)
        self._memory: Memory | None = None
        self._replayer = Replayer(function, model, index, self._ranks)
        self._outcomes = Outcomes(options, index)
        self._trend = Trend(options.sample_every) if options.sample_every else None
        self._history: deque[Moment] = deque(maxlen=HISTORY)
        self._parameters: list[Tensor] = []
        self._trained: list[Tensor] = []
        self._ids: set[int] = set()
        self._calls: deque[Remembered] = deque(maxlen=MAX_CALLS)
        self._step = self._first_step = first_step
        self._sampled, self._version = -1, 0
        self._closed = self._inside = self._complained = False
        self._updated: tuple[list[Tensor], Any] | None = None  # a probe of the weights, and who updated them
        self._weights_are_ruined = self._step_was_sound = self._gradients_were_bad = False
        self._leftovers: list[Tensor] = []
        self._bad_in_a_row = self._skipped_in_a_row = self._replays = self._backoff_replays = 0
        self._routine_above = math.inf  # a scale above this is known to overflow for no other reason
        hooks.listen(self, self.scaler)

    @property
    def reports(self) -> list[Report]:
        """One for each distinct origin so far."""
        if not self._ranks.many and not self._inside:
            self._check_last_update(may_raise=False)
        return self._outcomes.reports

    def close(self) -> None:
        """Check what is still unchecked, and remove every hook. Later calls go straight to the function."""
        self._close(in_step=False)

    def _close(self, in_step: bool) -> None:
        """A distributed watcher starts a collective only if all ranks are known to be here."""
        if not self._closed:
            self._closed = True
            hooks.stop_listening(self, self.scaler)
            if not self._ranks.many and self._calls and not self._weights_changed():
                self._end_step(may_raise=False)
            if in_step or not self._ranks.many:
                self._check_last_update(may_raise=False)
            self._calls.clear()
            self._outcomes.close()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._closed or self._inside or not torch.is_grad_enabled() or _rerun.in_rerun():
            return self._function(*args, **kwargs)
        if self._calls and self._calls[-1].gradient is not None and self._step_ended_unseen():
            self._end_step()
        call = self._remember(args, kwargs)
        self._inside = True
        try:
            result = self._sample(call, args, kwargs) if self._sample_is_due() else self._function(*args, **kwargs)
        finally:
            self._inside = False
        loss = _rerun.loss_in(result)
        if loss is None and result is not None:
            raise TypeError(
                f"The watched function returned a {type(result).__name__} with no loss in it. Return the loss as a "
                "tensor, alone or in a tuple or dict, and call backward outside the function."
            )
        if call is not None and loss is not None:
            # A copy, because `loss /= n` would change it; the hook still sees the gradient of the value returned.
            call.loss = loss.detach().clone()
            if loss.requires_grad:
                loss.register_hook(call.note_gradient)
                if self._gradients_were_bad and not self._calls:
                    loss.register_hook(self._look_for_leftovers)
            if not self._calls:
                self._version = self._weights_version()
            self._calls.append(call)
        return result

    def _remember(self, args: Any, kwargs: Any) -> Remembered | None:
        try:
            if (
                self._memory is None or self._step < self._first_step + 2
            ):  # the model may have moved, or built lazy parts, since `watch`
                self._memory = Memory(self._index)
                self._parameters = list({id(p): p for _, _, p in self._index.parameters()}.values())
                self._ids = set(map(id, self._parameters))
                self._trained = [p for p in self._parameters if p.requires_grad][:1]
            return Remembered(self._memory, args, kwargs)
        except Exception as error:
            self._complain(f"could not remember a call, so it is not watched ({error!r})")
            return None

    def _look_for_leftovers(self, gradient: Tensor) -> None:
        """As backward begins after a bad step. A replay starts from clean gradients, so it would not see these."""
        with private.Quiet():
            self._leftovers = finite.probe([parameter.grad for parameter in self._parameters])

    def _complain(self, problem: str) -> None:
        if not self._complained:
            self._complained = True
            logger.warning("nantrace.watch %s", problem)

    def _weights_version(self) -> int:
        return sum(private.version_of(p) for p in self._trained if not torch.nn.parameter.is_lazy(p))

    def _weights_changed(self) -> bool:
        return self._weights_version() != self._version

    def _step_ended_unseen(self) -> bool:
        """A hand-written update, or a step that was skipped by the user or by a scaler that we were not given."""
        return not self._ranks.many and (self._weights_changed() or all(p.grad is None for p in self._parameters))

    # Sampling

    def _sample_is_due(self) -> bool:
        every = self._options.sample_every
        return every is not None and self._step % every == 0 and self._sampled != self._step and not is_tracing()

    def _sample(self, call: Remembered | None, args: Any, kwargs: Any) -> Any:
        """Trace the call itself, which changes nothing; unless that would take compiled code out of use."""
        self._sampled = self._step
        compiled = (
            self._index.compiled or private.is_compiled_function(self._function) or private.anything_was_compiled()
        )
        first = self._step == self._first_step
        if compiled or first:  # the first call is where compiling would begin
            result = self._function(*args, **kwargs)
            build = functools.partial(self._replayer.sample, call, FLOOR) if call and not first else None
        else:
            capture = Capture(self._model, floor=FLOOR)
            capture.start()
            try:
                result = self._function(*args, **kwargs)
            finally:
                build = capture.finish()  # type: ignore[assignment]
        try:
            warning = self._trend.add(self._step, build()) if build and self._trend else None
        except Exception as error:
            self._complain(f"could not sample the layers ({error!r})")
            return result
        if warning is not None:
            self.warnings.append(warning)
            logger.warning("%s", warning.message)
        return result

    # Steps

    def _owns(self, optimizer: Any) -> bool:
        groups = getattr(optimizer, "param_groups", ())
        return any(id(parameter) in self._ids for group in groups for parameter in group["params"])

    def before_step(self, optimizer: Any) -> None:
        if self._inside and _rerun.in_rerun():
            raise _rerun.Refused("the watched function steps an optimizer, which a replay must not do")
        if self._calls and not self._inside and self._owns(optimizer):
            self._end_step()

    def after_step(self, optimizer: Any) -> None:
        if self._step_was_sound and not self._inside and self._owns(optimizer):
            with private.Quiet():
                self._updated = finite.probe(self._parameters), optimizer

    def _check_last_update(self, may_raise: bool) -> None:
        if self._updated is not None:
            with private.Quiet():
                (ruined,), _ = self._ranks.fetch([self._updated[0]], [])
            self._settle_update(ruined, may_raise)

    def _settle_update(self, ruined: bool, may_raise: bool) -> None:
        updated, self._updated = self._updated, None
        if ruined and updated is not None and not self._weights_are_ruined:
            self._weights_are_ruined = True
            self._conclude(self._replayer.optimizer_damage(updated[1]), self._step - 1, None, may_raise)

    def _end_step(self, may_raise: bool = True) -> None:
        calls, step = list(self._calls), self._step
        replayable = not self._weights_changed() or self._ranks.many
        self._calls.clear()
        losses = [call.loss for call in calls if call.loss is not None]
        try:
            with private.Quiet():
                scale = private.scale_of(self.scaler) if self.scaler else math.nan
                figures = [loss.float().mean() for loss in losses] + [scale] * isinstance(scale, Tensor)
                probes = [figures[: len(losses)], finite.probe([p.grad for p in self._parameters])]
                flags, values = self._ranks.fetch([*probes, self._updated[0] if self._updated else []], figures)  # type: ignore[arg-type, list-item]
        except Exception as error:
            self._complain(f"could not check a step ({error!r})")
            self._step += 1
            return
        bad_loss, bad_gradients, ruined = flags
        scale = values[-1] if isinstance(scale, Tensor) else scale
        loss = sum(values[: len(losses)]) / len(losses)
        skipped = bad_gradients and self.scaler is not None
        self._gradients_were_bad = bad_gradients
        self._step_was_sound = not (bad_loss or bad_gradients)
        try:
            self._settle_update(ruined, may_raise)
        finally:
            self._step += 1
        self._history.append(
            Moment(step, loss if math.isfinite(loss) else None, scale if self.scaler else None, skipped)
        )
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped else 0
        if self._step_was_sound:
            self._bad_in_a_row, self._routine_above = 0, math.inf
            self._weights_are_ruined, self._leftovers = ruined, []
            return
        self._investigate(calls, step, scale if skipped and not bad_loss else None, replayable, may_raise)
        # Without a scaler to skip it, this step now spoils the weights, and what follows is its consequence.
        self._weights_are_ruined = self._weights_are_ruined or (bad_gradients and self.scaler is None)

    def _investigate(
        self, calls: list[Remembered], step: int, scale: float | None, replayable: bool, may_raise: bool
    ) -> None:
        """`scale` is given if the loss was finite and the scaler skips the step, so that it may be routine."""
        collapsed = scale is not None and (scale < 1 or self._skipped_in_a_row >= LONG_RUN)
        may_be_routine = scale is not None and not collapsed and not self._bad_in_a_row
        leftovers, self._leftovers = self._leftovers, []
        with private.Quiet():
            (stale,), _ = self._ranks.fetch([leftovers], [])
        may_be_routine = may_be_routine and not stale
        if may_be_routine and (scale > self._routine_above or self._backoff_replays >= MAX_BACKOFF_REPLAYS):  # type: ignore[operator]
            return
        streak = self._bad_in_a_row + 1
        is_due = streak & (streak - 1) == 0 or streak <= 4 or (may_raise and self._options.on_failure == "raise")
        if self._outcomes.reports and (self._still_ruined() or not is_due or self._replays >= MAX_REPLAYS):
            self._bad_in_a_row = streak
            self._outcomes.count_repeat()
            if may_raise and self._options.on_failure == "raise":
                self._raise(self._outcomes.latest or self._outcomes.reports[-1])
            return
        if stale:
            diagnosis, guilty = self._replayer.leftover_gradients(), 0
        elif not replayable or is_tracing():
            why = (
                "the step is inside a trace block"
                if replayable
                else "the weights changed with no optimizer step to wait for"
            )
            diagnosis, guilty = unexplained(f"it could not be replayed: {why}"), 0
        else:
            diagnosis, guilty = self._replay(calls, scale)
        origin = diagnosis.origin
        only_the_scale = origin is not None and origin.cause == "loss_scale"
        mine = origin is not None and origin.cause != "other_rank"
        fault, overflow = self._ranks.any(mine and not only_the_scale, only_the_scale)
        if may_be_routine and not fault:
            self._backoff_replays += 1
            if overflow and not self._ranks.many:
                self._routine_above = diagnosis.max_loss_scale or math.inf
            return
        if origin is None and (fault or overflow):
            diagnosis = from_another_rank("backward")
        if collapsed:
            text = (
                f"The scaler has skipped {self._skipped_in_a_row} steps in a row, and its scale is {power(scale or 0)}."
            )
            diagnosis = with_line(diagnosis, "run", text)
        self._bad_in_a_row, self._replays = streak, self._replays + 1
        self._conclude(diagnosis, step, calls[guilty], may_raise)

    def _still_ruined(self) -> bool:
        """The user may have skipped the update or loaded a checkpoint since."""
        if self._weights_are_ruined:
            with private.Quiet():
                (self._weights_are_ruined,), _ = self._ranks.fetch([finite.probe(self._parameters)], [])
        return self._weights_are_ruined

    def _replay(self, calls: list[Remembered], scale: float | None) -> tuple[Diagnosis, int]:
        self._inside = True
        try:
            diagnosis, guilty = self._replayer.replay(calls, self.scaler)
            # An overflow that the scale caused can stand in front of one that it did not.
            hidden = (
                diagnosis.origin is not None and diagnosis.origin.cause == "loss_scale" and not diagnosis.max_loss_scale
            )
            if self._ranks.any(hidden)[0] and scale:
                unscaled = self._replayer.replay(calls, self.scaler, divisor=scale)
                return unscaled if unscaled[0].origin else (diagnosis, guilty)
            return diagnosis, guilty
        finally:
            self._inside = False

    def _conclude(self, diagnosis: Diagnosis, step: int, call: Remembered | None, may_raise: bool) -> None:
        diagnosis = dataclasses.replace(diagnosis, step=step, history=tuple(self._history))
        report = self._outcomes.add(diagnosis, call, functools.partial(self._replayer.snapshot, call) if call else None)
        if may_raise and self._options.on_failure == "raise":
            self._raise(report)

    def _raise(self, report: Report) -> None:
        if self.before_raising is not None:
            self.before_raising()
        raise NonFiniteError(report)
