"""Defines the events that the patches send to each thread's recorder and to the process's listeners."""

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import Any, Protocol

from torch import Tensor, nn

from .._data import debug
from .._torch import private


class CallRecorder(Protocol):
    """Records one thread's calls. A unit is an outermost module call, a custom Function or a compiled function."""

    inside: bool  # a unit is running, or code that is left out

    def suspended(self) -> AbstractContextManager[Any]:
        """Suspends recording. What the block makes is data."""

    def call_module(self, run: Any, play: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Returns `run(module, *args, **kwargs)`. A replay calls `play` in its place."""

    def before_inner_call(self, module: nn.Module) -> None: ...

    def call_function(self, run: Callable[[], Any], unit: object, play: Any, args: Any, kwargs: Any) -> Any:
        """Returns `run()`. A replay calls `play(*args, **kwargs)` in its place."""

    def call_helper(self, run: Callable[[], Any], play: Callable[[], Any]) -> Any:
        """Returns `run()`, which is one of torch's functions that go over all the gradients."""

    def clear_gradients(self, run: Callable[[], Any], play: Callable[[], Any]) -> Any: ...

    def call_backward(self, loss: Tensor, run: Callable[[], Any]) -> Any:
        """Returns `run()`, which starts the loss's backward pass somewhere inside a library."""

    def enter_region(self, frame: FrameType) -> None: ...

    def leave_region(self, frame: FrameType) -> None: ...

    def before_setting(self, module: nn.Module, name: str, value: Any) -> None: ...

    def before_receiving(self, tensors: list[Tensor]) -> None:
        """Called before another rank fills the tensors."""

    def before_registering(self, module: nn.Module) -> None:
        """Called before the module is given a child, a parameter or a new buffer."""

    def on_allocation(self, tensor: Tensor) -> None:
        """Called when a tensor has been allocated but not initialized."""

    def before_swapping(self, tensor: Tensor) -> None: ...

    def before_next_batch(self) -> None: ...


class Listener:
    """Receives the events of every thread. Each method does nothing unless it is overridden."""

    def on_a_new_thread(self) -> None:
        """Called when a thread with no recorder calls a module or runs a backward pass."""

    def on_scale(self, scaler: Any) -> None:
        """Called when the scaler scales a loss."""

    def before_backward(self, roots: Any) -> None:
        """Called when a backward pass that adds to `.grad` begins."""

    def after_backward(self, has_raised: bool) -> None:
        pass

    def before_closure(self, optimizer: Any) -> None:
        """Called before the forward and backward passes run inside the optimizer's step, as they do in Lightning."""

    def before_update(self, optimizer: Any, scaler: Any, again: bool) -> None:
        """Called when the gradients are ready. `again` means that the same step has called its closure once more."""

    def before_step(self, optimizer: Any) -> None:
        """Called before an update that is not skipped, and for each inner optimizer of one that wraps others."""

    def after_step(self, optimizer: Any) -> None:
        pass

    def after_update(self, optimizer: Any) -> None:
        """Called when the update has been made or skipped."""

    def after_refusal(self, optimizer: Any) -> None:
        """Called when a scaler has raised instead of unscaling the optimizer's gradients."""

    # Only `run` has the patches behind these.

    def on_optimizer(self, optimizer: Any) -> None:
        """Called when the optimizer is being built or loaded."""

    def on_module(self, module: nn.Module) -> None:
        """Called when the module has been given a parameter, or has been copied."""

    def on_child(self, owner: nn.Module, child: nn.Module | None) -> None:
        pass

    def on_thread(self, thread: threading.Thread) -> None:
        """Called before the thread starts."""

    def before_saving(self, saved: list[nn.Module | Tensor], can_refuse: bool) -> None:
        """Called before a save. `can_refuse` means that no file seems open yet, so raising keeps the old checkpoint."""

    def before_replacing(self, module: nn.Module) -> None:
        """Called before the module's weights are loaded, moved or cast."""

    def after_cast(self, module: nn.Module, before: dict[str, Tensor]) -> None:
        """Called after a cast. `before` has the module's own buffers as they were."""

    def before_freeing(self) -> None:
        """Called before the script frees memory, perhaps because it has dropped a model."""


class _EventThread(threading.local):
    recorder: CallRecorder | None = None
    rerun: Any = None


this_thread = _EventThread()
running_reruns: list[Any] = []  # of every thread
_listeners: list[weakref.ref[Listener]] = []  # weak, so that a watcher that was never closed releases its model


def listen(undo: ExitStack, listener: Listener) -> None:
    _listeners.append(reference := weakref.ref(listener))
    undo.callback(_listeners.remove, reference)


def tell(event: str, *args: Any) -> None:
    if debug.hooks.is_on:
        debug.hooks(f"{event}({', '.join(type(arg).__name__ for arg in args)})")
    for reference in _listeners[:]:
        if (listener := reference()) is not None:
            getattr(listener, event)(*args)


def in_rerun() -> bool:
    """Returns whether this thread is in a rerun, or is a device's thread that runs the backward pass of one."""
    return this_thread.rerun is not None or (bool(running_reruns) and private.current_node() is not None)


def recorder_between_units() -> CallRecorder | None:
    recorder = this_thread.recorder
    return None if recorder is None or recorder.inside else recorder


def call_unrecorded(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls code that a replay must not run again. What it returns is data."""
    if (recorder := recorder_between_units()) is None:
        return original(*args, **kwargs)
    with recorder.suspended():
        return original(*args, **kwargs)
