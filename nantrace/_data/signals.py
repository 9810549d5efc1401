"""Keeps the script's signal handlers working while nantrace's own code runs.

Python calls a handler between any two lines of the main thread. A rerun would undo what the handler did, and a guard
would take its exception for an internal error.
"""

import functools
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any, ClassVar

# These arrive in the normal course of a job, and nobody waits for an answer to them.
_NOT_URGENT = {getattr(signal, name, None) for name in ("SIGCHLD", "SIGWINCH", "SIGPROF", "SIGCONT", "SIGURG", "SIGIO")}

_held: dict[int, Callable[..., Any]] = {}  # the script's handlers, while ours stands in for them
_arrived: list[int] = []


class SignalArrived(Exception):
    """Ends a search, so that a handler that is being held back can run."""


def _python_handlers() -> dict[int, Callable[..., Any]]:
    handlers = {int(number): signal.getsignal(number) for number in signal.valid_signals()}
    return {number: handler for number, handler in handlers.items() if callable(handler)}


@contextmanager
def held_back() -> Iterator[None]:
    """Delays Python's signal handlers until the block has ended. Blocks may nest."""
    if _held or threading.current_thread() is not threading.main_thread():
        yield
        return
    with ExitStack() as undo:
        undo.callback(_run_handlers)
        for number, handler in _python_handlers().items():
            _held[number] = handler
            undo.callback(_give_back, number, handler)
            signal.signal(number, _record)
        yield


def _record(number: int, frame: FrameType | None) -> None:
    if number not in _arrived:
        _arrived.append(number)
    elif number == signal.SIGINT:  # a second Ctrl-C has to get through, in case a rerun hangs
        _arrived.remove(number)
        _held[number](number, frame)


def _give_back(number: int, handler: Callable[..., Any]) -> None:
    if signal.getsignal(number) is _record:
        signal.signal(number, handler)


def _run_handlers() -> None:
    """Calls each handler whose signal has arrived, in order, even if an earlier one raises."""
    with ExitStack() as calls:
        while _arrived:
            number = _arrived.pop()
            calls.callback(_held[number], number, sys._getframe())
        _held.clear()


def is_one_waiting() -> bool:
    """Returns whether a handler is being held back that should run soon."""
    return any(number not in _NOT_URGENT for number in _arrived)


def was_raised_by_a_handler(error: BaseException) -> bool:
    """Returns whether the error's traceback passes through a signal handler.

    A handler may have removed itself by now, so it is also recognised by its argument: the frame that it interrupted.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if len(frames) < 2:
        return False
    codes = set(map(_code_of, (*_python_handlers().values(), *_held.values(), _run_handlers, _record)))
    return any(frame.f_code in codes or _was_given(frame, caller) for caller, frame in zip(frames, frames[1:]))


def reraise_if_from_a_handler(error: BaseException) -> None:
    """Raises the error again if a signal handler raised it. Use it in an `except` clause that might catch one."""
    if was_raised_by_a_handler(error):
        raise error


class StateBlock:
    """A context manager that changes the thread's state, and whose `__exit__` may safely be called again."""

    __slots__ = ()
    codes: ClassVar[set[CodeType]] = set()

    def __init_subclass__(cls) -> None:
        StateBlock.codes.update(vars(cls)[name].__code__ for name in ("__enter__", "__exit__"))


def end_interrupted_blocks(error: BaseException) -> None:
    """Ends each `StateBlock` that a handler's exception struck while it was being entered or left."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code in StateBlock.codes:  # to read any other frame's variables would keep them alive for longer
            if (block := frame.f_locals.get("self")) is not None:
                block.__exit__(None, None, None)


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(handler.__call__, "__code__", None)


def _was_given(frame: FrameType, caller: FrameType) -> bool:
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value[:4]]
    return any(isinstance(number, int) and value is caller for number, value in zip(values, values[1:]))
