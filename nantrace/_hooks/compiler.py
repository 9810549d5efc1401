"""Hides nantrace's patches from the compiler, and reports when a compiled function is called.

A region lasts from the call of a compiled function to its return. The compiler would trace into a patch and guard on
it, so the patches are lifted meanwhile. Compiled code then stays as it is, and nothing is compiled again.
"""

import importlib
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

from .._torch import private
from .._torch.patching import PATCHED_CODES, Shared, lifting, unpatched
from . import table

MODULE = "torch._dynamo.eval_frame"


class CompiledCall(NamedTuple):
    function: Callable[..., Any]  # as the user wrote it
    compile: Callable[[Any], Any]  # gives it back compiled, with the code that it has already
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class RegionListener(Protocol):
    """Receives the start and end of each thread's outermost regions."""

    def enter_region(self, frame: FrameType) -> None: ...

    def leave_region(self, frame: FrameType) -> None: ...


class _CompilerThread(threading.local):
    def __init__(self) -> None:
        self.frames: list[FrameType] = []
        self.lifted = ExitStack()


_thread = _CompilerThread()
_listeners: list[RegionListener] = []


def listen(undo: ExitStack, listener: RegionListener) -> None:
    with unpatched():  # on its import, the compiler notes how a module is called
        importlib.import_module(MODULE)
    _hooks.use(undo)
    _listeners.append(listener)
    undo.callback(_listeners.remove, listener)


def never_compile(code: CodeType) -> None:
    """Tells the compiler to skip this code and everything that it calls."""
    frames = sys.modules[MODULE]
    frames.set_code_exec_strategy(code, frames.FrameExecStrategy(frames.FrameAction.SKIP, frames.FrameAction.SKIP))


def region_frame() -> FrameType | None:
    """Returns the frame of this thread's outermost compiled function, if one is running."""
    return _thread.frames[0] if _thread.frames else None


def call_in(frame: FrameType) -> CompiledCall:
    names = frame.f_locals
    return CompiledCall(names["fn"], names["self"], names["args"], names["kwargs"])


def result_in(frame: FrameType) -> Any:
    """Returns the compiled function's result, or None if it raised or this torch keeps it in no variable."""
    return frame.f_locals.get("result")


def _install(undo: ExitStack) -> None:
    frames = sys.modules[MODULE]
    if hasattr(frames, "FrameExecStrategy"):
        for code in PATCHED_CODES:
            never_compile(code)
    table.install(undo, "compiler", sys.modules[__name__])


_hooks = Shared(_install)


def enter(original: Callable[..., Any], callback: Any) -> Any:
    frame = sys._getframe(2)
    if callback is not None and "fn" in frame.f_code.co_freevars and not private.is_being_traced():
        _thread.frames.append(frame)  # until it restores the callback on its way out, even if we are interrupted here
        if len(_thread.frames) == 1:
            for listener in _listeners[:]:
                listener.enter_region(frame)
            _hooks.use(_thread.lifted)  # the last listener may go before the region ends
            lifting.use(_thread.lifted)
        callback = original(callback)
        _thread.frames.append(frame)  # and until it has set the callback on its way in
        return callback
    return original(callback)


def leave(original: Callable[..., Any], callback: Any) -> Any:
    frames = _thread.frames
    if frames and sys._getframe(2) is frames[-1]:
        frame = frames.pop()
        if not frames:
            _thread.lifted.close()
            for listener in _listeners[::-1]:
                listener.leave_region(frame)
    return original(callback)


def initialize(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs with the patches lifted, because `torch.compile(module)` binds the module's `__call__` permanently."""
    with unpatched():
        return original(*args, **kwargs)
