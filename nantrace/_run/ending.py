"""Ends a failed script at once, yet not before every rank has saved its report."""

import contextlib
import gc
import io
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from .._data.failures import Attempt
from .._torch import private
from .._torch.model import world_size

_FOR_THE_ORIGIN, _FOR_THE_REST = 60.0, 5.0  # seconds


def _count(key: str, more: int = 0) -> int:
    with Attempt():  # the store's host may have gone
        return int(private.default_store().add(f"nantrace/{key}", more))
    return world_size()


def _wait(done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        time.sleep(0.01)


def failed_elsewhere(step: int, failed_here: bool, ask: bool) -> bool:
    """Each rank with a non-finite step says whether it failed. One that only received the value can `ask`."""
    if world_size() == 1:
        return False
    _count(f"{step}/failed", failed_here)
    _count(f"{step}/judged", 1)
    if ask:
        _wait(lambda: _count(f"{step}/judged") >= world_size() or _count(f"{step}/failed") > 0, _FOR_THE_REST)
    return ask and _count(f"{step}/failed") > 0


def wait_for_the_other_ranks(began_here: bool) -> None:
    """The launcher kills them all as soon as one exits."""
    if world_size() > 1:
        _count("saved", 1)
        _count("origin", began_here)
        _wait(lambda: _count("origin") > 0 or _count("saved") >= world_size(), _FOR_THE_ORIGIN)
        _wait(lambda: _count("saved") >= world_size(), _FOR_THE_REST)


@contextlib.contextmanager
def not_killed() -> Iterator[None]:
    """A launcher's SIGTERM waits until the block has ended."""
    received, earlier = [], signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as undo:
        if world_size() > 1 and earlier is not None:
            with contextlib.suppress(ValueError):  # not the main thread
                signal.signal(signal.SIGTERM, lambda *_: received.append(True))
                undo.callback(signal.signal, signal.SIGTERM, earlier)
        yield
    if received:
        signal.raise_signal(signal.SIGTERM)


def exit_at_once() -> NoReturn:
    """An exception would run the script's `finally` and `atexit` code, which is where checkpoints are saved."""
    for found in gc.get_objects():
        if type(found) in (io.TextIOWrapper, io.BufferedWriter):
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                found.flush()
    if hasattr(signal, "SIGCHLD"):
        with contextlib.suppress(ValueError):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or a DataLoader raises when its workers end
    for child in multiprocessing.active_children():
        child.terminate()
    os._exit(1)
