"""Tells the monitors when an update is about to be made, and when it has been made or skipped."""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._outline import UpdateReached
from .._rerun import in_rerun
from .._torch import private
from .._torch.compiler import patch_unseen
from .._torch.model import scaler_types
from .._torch.patching import Shared


class UpdateListener(Protocol):
    def before_closure(self, optimizer: Any) -> None:
        """The forward and backward passes are about to run inside the optimizer's step, as they do in Lightning."""

    def before_update(self, optimizer: Any, scaler: Any, again: bool) -> None:
        """The gradients are ready. `again`: the same step of the optimizer has called its closure once more."""

    def before_step(self, optimizer: Any) -> None:
        """The update is not skipped."""

    def after_step(self, optimizer: Any) -> None: ...

    def after_update(self, optimizer: Any) -> None: ...

    def after_refusal(self, optimizer: Any) -> None:
        """A scaler has raised rather than unscale its gradients."""


class _Thread(threading.local):
    is_announced = False  # a scaler or an engine is making the update, and may step an optimizer for it


_thread = _Thread()
_listeners: list[weakref.ref[UpdateListener]] = []  # weak, so that a watcher that was never closed lets go of its model
_dropped: weakref.WeakSet[Any] = weakref.WeakSet()  # scalers that have had a step taken away since their last update


def listen(undo: ExitStack, listener: UpdateListener) -> None:
    _hooks.use(undo)
    _listeners.append(reference := weakref.ref(listener))
    undo.callback(_listeners.remove, reference)


def follow_scaler(undo: ExitStack, kind: type) -> None:
    """No optimizer hook fires on a step that a scaler skips."""
    patch_unseen(undo, kind, "step", _scaler_step)
    patch_unseen(undo, kind, "update", _scaler_update)
    patch_unseen(undo, kind, "unscale_", _scaler_unscale)


def _install(undo: ExitStack) -> None:
    undo.enter_context(register_optimizer_step_pre_hook(torch.compiler.disable(_before_step)))
    undo.enter_context(register_optimizer_step_post_hook(torch.compiler.disable(_after_step)))
    for kind in dict.fromkeys(scaler_types("step") + scaler_types("update")):
        follow_scaler(undo, kind)


_hooks = Shared(_install)


def _tell(event: str, *args: Any) -> None:
    for reference in _listeners[:]:
        if (listener := reference()) is not None:
            getattr(listener, event)(*args)


def around_update(optimizer: Any, scaler: Any, update: Callable[[], Any]) -> Any:
    """`optimizer` may be a DeepSpeed engine."""
    if _thread.is_announced:
        return update()
    _refuse_in_a_rerun()
    _tell("before_update", optimizer, scaler, False)
    try:
        _thread.is_announced = True
        result = update()
    finally:
        _thread.is_announced = False
    _tell("after_update", optimizer)
    return result


def _refuse_in_a_rerun() -> None:
    if in_rerun():
        raise UpdateReached("the function steps an optimizer, which a rerun must not do")


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    _refuse_in_a_rerun()
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    calls = 0

    def announce() -> None:
        if not _thread.is_announced:
            _tell("before_update", optimizer, None, calls > 1)
        _tell("before_step", optimizer)

    def checked() -> Any:
        nonlocal calls
        calls += 1
        _tell("before_closure", optimizer)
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
    _tell("after_step", optimizer)
    if not _thread.is_announced:
        _tell("after_update", optimizer)


def _scaler_step(step: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if not scaler.is_enabled():
        return step(scaler, optimizer, *args, **kwargs)
    return around_update(optimizer, scaler, partial(_step_unless_dropped, step, scaler, optimizer, *args, **kwargs))


def _step_unless_dropped(step: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if scaler in _dropped and all(p.grad is None for group in optimizer.param_groups for p in group["params"]):
        private.optimizers_of(scaler).pop(id(optimizer), None)
        return None
    return step(scaler, optimizer, *args, **kwargs)


def _scaler_unscale(unscale: Any, scaler: Any, optimizer: Any) -> Any:
    try:
        return unscale(scaler, optimizer)
    except ValueError:
        _tell("after_refusal", optimizer)
        raise


def drop_step(scaler: Any) -> None:
    """It is not to count the step, nor lower its scale for it."""
    _dropped.add(scaler)


def _scaler_update(update: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    dropped = scaler in _dropped and not private.optimizers_of(scaler)
    _dropped.discard(scaler)
    return None if dropped else update(scaler, *args, **kwargs)
