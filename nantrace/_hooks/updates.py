"""Tells the listeners when an update is about to be made, and when it has been made or skipped."""

import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._data.failures import Refused
from .._data.weak import WeakSet
from .._torch import private
from .._torch.deepspeed import Engine
from .._torch.model import gradients_of, scaler_types
from .._torch.patching import Shared
from . import compiler, table
from .events import call_unrecorded, in_rerun, recorder_between_units, tell


class UpdateReached(Refused):
    """Raised to end a rerun when it reaches an optimizer's step."""


class _UpdateThread(threading.local):
    is_announced = False  # a scaler or an engine is making the update, and may step an optimizer for it
    depth = 0  # of the optimizers' steps that are running, one inside another


_thread = _UpdateThread()
_dropped: WeakSet[Any] = WeakSet()  # scalers that have had a step taken away since their last update


def hook_optimizers(undo: ExitStack) -> None:
    """Imports the compiler, as every optimizer does."""
    _optimizers.use(undo)


def _register_hooks(undo: ExitStack) -> None:
    undo.enter_context(register_optimizer_step_pre_hook(_never_compiled(_before_step)))
    undo.enter_context(register_optimizer_step_post_hook(_never_compiled(_after_step)))


def _never_compiled(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a hook so that it is never compiled. The compiler's own wrapper is slow, so only compiled code uses it."""
    disabled = torch.compiler.disable(hook)

    def call(optimizer: Any, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or compiler.region_frame() is not None:
            return disabled(optimizer, args, kwargs)
        return hook(optimizer, args, kwargs)

    return call


_optimizers = Shared(_register_hooks)


def _refuse_in_a_rerun() -> None:
    if in_rerun():
        raise UpdateReached("the function steps an optimizer, which a rerun must not do")


def _running_steps() -> int:
    """Counts them on the stack. `depth` alone is too high after a step has raised, since no hook tells of that."""
    return sum(frame.f_code is private.HOOKED_STEP for frame, _ in traceback.walk_stack(sys._getframe()))


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    _refuse_in_a_rerun()
    _thread.depth = max(_running_steps(), 1) if _thread.depth else 1
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    is_outermost, calls = _thread.depth == 1 and not _thread.is_announced, 0

    def announce() -> None:
        if is_outermost:
            tell("before_update", optimizer, None, calls > 1)
        tell("before_step", optimizer)

    def checked() -> Any:
        nonlocal calls
        calls += 1
        tell("before_closure", optimizer)
        loss = closure()
        announce()
        return loss

    if not callable(closure):
        announce()
        return None
    if "closure" in kwargs:
        return args, {**kwargs, "closure": checked}
    return (args[0], checked, *args[2:]), kwargs


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    _thread.depth = max(_running_steps() - 1, 0) if _thread.depth > 1 else 0
    tell("after_step", optimizer)
    if not _thread.depth and not _thread.is_announced:
        tell("after_update", optimizer)


def _around_update(optimizer: Any, scaler: Any, update: Callable[[], Any]) -> Any:
    """Runs an update between its two events. `optimizer` may be a DeepSpeed engine."""
    if _thread.is_announced:
        return update()
    _refuse_in_a_rerun()
    tell("before_update", optimizer, scaler, False)
    try:
        _thread.is_announced = True
        result = update()
    finally:
        _thread.is_announced = False
    tell("after_update", optimizer)
    return result


class _Scalers:
    """Patches each class of scaler once. A subclass may have methods of its own, which do not call its base's."""

    def __init__(self) -> None:
        self._undo, self._kinds = ExitStack(), set[type]()

    def install(self, undo: ExitStack) -> None:
        self._undo = undo.enter_context(ExitStack())
        undo.callback(self._kinds.clear)
        table.install(self._undo, "scalers", self)
        for kind in scaler_types("step") + scaler_types("update"):
            self.hook(kind)

    def hook(self, kind: type) -> None:
        for each in kind.__mro__[:-1]:
            if each not in self._kinds:
                self._kinds.add(each)
                table.install(self._undo, "a scaler's class", self, each)

    def make_scaler(self, original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.hook(type(scaler))
        return original(scaler, *args, **kwargs)

    def scale(self, original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if recorder_between_units() is not None and scaler.is_enabled():
            tell("on_scale", scaler)
        return original(scaler, *args, **kwargs)

    def unscale(self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        run, recorder = partial(original, scaler, optimizer, *args, **kwargs), recorder_between_units()
        try:
            if recorder is None or _thread.is_announced or not scaler.is_enabled():
                return run()
            return recorder.call_helper(run, partial(_unscale, scaler, optimizer))
        except ValueError:
            tell("after_refusal", optimizer)
            raise

    def step_scaler(self, original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = partial(original, scaler, *args, **kwargs)
        if not scaler.is_enabled():
            return run()
        optimizer = args[0] if args else kwargs["optimizer"]

        def step_unless_dropped() -> Any:
            if scaler in _dropped and not gradients_of(optimizer):
                private.optimizers_of(scaler).pop(id(optimizer), None)
                return None
            return run()

        return _around_update(optimizer, scaler, step_unless_dropped)

    def update_scaler(self, original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        was_dropped = scaler in _dropped and not private.optimizers_of(scaler)
        _dropped.discard(scaler)
        return None if was_dropped else call_unrecorded(original, scaler, *args, **kwargs)


_scalers = _Scalers()
_scaler_patches = Shared(_scalers.install)


def hook_scalers(undo: ExitStack, scaler: Any = None) -> None:
    """Covers GradScaler and its subclasses, and the class of `scaler`, which need not be one."""
    _scaler_patches.use(undo)
    if scaler is not None:
        _scalers.hook(type(scaler))


def hide_step_from(scaler: Any) -> None:
    """Keeps the scaler from counting this step, and from lowering its scale for it."""
    _dropped.add(scaler)


def _unscale(scaler: Any, optimizer: Any) -> None:
    """Stands in for `unscale_` in a replay, since the scaler would count a second call."""
    scale = scaler.get_scale()
    for gradient in gradients_of(optimizer):
        gradient.detach().div_(scale)


def hook_engine(undo: ExitStack, engine: Engine) -> None:
    """Hooks a DeepSpeed engine, which has its own gradients, scaler and steps."""

    def step_engine(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return _around_update(engine.engine, engine.scaler, partial(original, *args, **kwargs))

    def engine_backward(original: Callable[..., Any], /, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        run, recorder = partial(original, loss, *args, **kwargs), recorder_between_units()
        return run() if recorder is None else recorder.call_backward(loss, run)

    handlers = SimpleNamespace(
        step_engine=step_engine, engine_backward=engine_backward, call_unrecorded=call_unrecorded
    )
    table.install(undo, "a DeepSpeed engine", handlers, engine.engine)
