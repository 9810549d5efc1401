"""Tells the watchers when an optimizer or a scaler is about to step, and when it has."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Protocol

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


class Listener(Protocol):
    def before_step(self, optimizer: Any) -> None: ...

    def after_step(self, optimizer: Any) -> None: ...


# Weak, so that a watcher that was never closed does not keep its model alive.
_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
_handles: list[Any] = []


def listen(listener: Listener, scaler: Any) -> None:
    _listeners.add(listener)
    if not _handles:
        _handles.extend([register_optimizer_step_pre_hook(_before), register_optimizer_step_post_hook(_after)])
    if scaler is not None and not isinstance(scaler.step, _ScalerStep):
        scaler.step = _ScalerStep(scaler)


def stop_listening(listener: Listener, scaler: Any) -> None:
    _listeners.discard(listener)
    step = getattr(scaler, "step", None)
    if isinstance(step, _ScalerStep) and not any(getattr(other, "scaler", None) is scaler for other in _listeners):
        step.remove()
    while _handles and not _listeners:
        _handles.pop().remove()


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


class _ScalerStep:
    """No optimizer hook fires on a step that the scaler skips."""

    def __init__(self, scaler: Any) -> None:
        self.scaler, self.original, self.was_set = scaler, scaler.step, "step" in vars(scaler)

    def __call__(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        _announce(optimizer)
        return self.original(optimizer, *args, **kwargs)

    def remove(self) -> None:
        if self.was_set:
            self.scaler.step = self.original
        else:
            del self.scaler.step

    def __reduce__(self) -> Any:
        return functools.partial, (type(self.scaler).step, self.scaler)
