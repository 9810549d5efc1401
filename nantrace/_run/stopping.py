"""Stops a script with an exception, so that it can clean up as usual."""

import multiprocessing.pool
import sys
import traceback
from typing import NoReturn


class Stopped(SystemExit):
    """The exception that stops a script. `except Exception` does not catch it, and Python exits with its code."""


class StoppedInAPool(RuntimeError):
    """The exception that stops a pool's worker.

    A worker passes on only an Exception. Any other kills it, and its parent then waits forever.
    """


def stop(status: int = 1) -> NoReturn:
    if _is_in_a_pool():
        raise StoppedInAPool("nantrace stopped this worker's training, before an inf or NaN could do permanent damage.")
    raise Stopped(status)


def _is_in_a_pool() -> bool:
    worker = multiprocessing.pool.worker.__code__  # type: ignore[attr-defined]
    return any(frame.f_code is worker for frame, _ in traceback.walk_stack(sys._getframe()))
