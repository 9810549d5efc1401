"""Tells the watchers when an optimizer or a scaler is about to step, and when it has."""

import weakref
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._torch import private
from .._torch.patching import patch


class Listener(Protocol):
    def before_step(self, optimizer: Any) -> None: ...

    def after_step(self, optimizer: Any) -> None: ...


# Weak, so that a watcher that was never closed does not keep its model alive.
_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
_scalers: set[type] = set()  # the classes whose `step` is patched
_undo = ExitStack()
_dropped: weakref.WeakSet[Any] = weakref.WeakSet()  # scalers that have had a step taken away since their last update


def listen(listener: Listener, scaler: Any) -> None:
    if not _scalers and not _listeners:
        _undo.close()
        _undo.enter_context(register_optimizer_step_pre_hook(torch.compiler.disable(_before)))
        _undo.enter_context(register_optimizer_step_post_hook(torch.compiler.disable(_after)))
    _listeners.add(listener)
    if scaler is not None and type(scaler) not in _scalers:
        _scalers.add(type(scaler))
        patch(_undo, type(scaler), "step", _scaler_step)
        patch(_undo, type(scaler), "update", _scaler_update)


def stop_listening(listener: Listener) -> None:
    _listeners.discard(listener)
    if not _listeners:
        _undo.close()
        _scalers.clear()


def _announce(optimizer: Any) -> None:
    for listener in list(_listeners):
        listener.before_step(optimizer)


def _before(optimizer: Any, args: Any, kwargs: Any) -> Any:
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        _announce(optimizer)
        return None

    def checked() -> Any:  # the forward and backward passes run inside the step, as they do in Lightning
        loss = closure()
        _announce(optimizer)
        return loss

    return (args, {**kwargs, "closure": checked}) if "closure" in kwargs else ((args[0], checked, *args[2:]), kwargs)


def _after(optimizer: Any, args: Any, kwargs: Any) -> None:
    for listener in list(_listeners):
        listener.after_step(optimizer)


def _scaler_step(step: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """No optimizer hook fires on a step that the scaler skips."""
    if scaler.is_enabled():
        _announce(optimizer)
    if scaler in _dropped and all(p.grad is None for group in optimizer.param_groups for p in group["params"]):
        private.optimizers_of(scaler).pop(id(optimizer), None)
        return None
    return step(scaler, optimizer, *args, **kwargs)


def drop_step(scaler: Any) -> None:
    """It is not to count the step, nor lower its scale for it."""
    _dropped.add(scaler)


def _scaler_update(update: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    dropped = scaler in _dropped and not private.optimizers_of(scaler)
    _dropped.discard(scaler)
    return None if dropped else update(scaler, *args, **kwargs)
