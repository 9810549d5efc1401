"""Turns an internal error into a note, so that it never breaks the user's step. NANTRACE_STRICT=1 raises it."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

from .signals import end_interrupted_blocks, was_raised_by_a_handler

OURS = str(Path(__file__).parents[1]) + os.sep  # the start of each of our files' paths
_BUGS = (AttributeError, NameError, KeyError, AssertionError, ZeroDivisionError)  # torch's kernels raise others
_MOST_NOTES = 20


class InternalError(RuntimeError):
    """An error in nantrace's own code. It is raised only under NANTRACE_STRICT=1."""


class Refused(RuntimeError):
    """Raised before a rerun does something that cannot be undone, or that other ranks would wait for."""


def is_strict() -> bool:
    return os.environ.get("NANTRACE_STRICT") == "1"


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether the error means out of memory. A device raises torch's own error, and the CPU a RuntimeError."""
    device_error = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    return isinstance(error, (device_error, MemoryError)) or "DefaultCPUAllocator" in str(error)


class Attempt:
    """A block that may fail for reasons outside nantrace, such as the user's function or a full disk.

    It keeps the error's type and first line, but not its traceback, which would keep tensors alive. A bug in nantrace's
    own code is not such a failure, so under NANTRACE_STRICT=1 it is raised.
    """

    kind: type[BaseException] | None = None
    reason = ""
    lacks_memory = False

    def __enter__(self) -> Attempt:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> bool:
        if error is None:
            return False
        if not isinstance(error, Exception):
            end_interrupted_blocks(error)
            return False
        return self.caught(error)

    def caught(self, error: Exception) -> bool:
        """Records the error. One that a signal handler raised is the script's, and is raised again."""
        if isinstance(error, InternalError):
            raise error
        if was_raised_by_a_handler(error):
            end_interrupted_blocks(error)
            raise error
        self._record(error)
        return True

    def _record(self, error: Exception) -> None:
        if is_strict() and self.is_a_bug(error):
            raise InternalError("nantrace failed in its own code") from error
        self.lacks_memory = is_out_of_memory(error)
        self.kind, self.reason = type(error), f"{type(error).__name__}: {str(error).partition(chr(10))[0][:160]}"

    def is_a_bug(self, error: Exception) -> bool:
        *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
        return isinstance(error, _BUGS) and innermost.f_code.co_filename.startswith(OURS)


class Fitting(Attempt):
    """An attempt to patch another library. A missing attribute there only means a different version of it."""

    def is_a_bug(self, error: Exception) -> bool:
        return not isinstance(error, AttributeError) and super().is_a_bug(error)


class Guard:
    """Catches internal errors and records a note for each.

    `with guard("read a gradient"):` continues after a failure, and records "could not read a gradient". Only one thread
    at a time is inside, because autograd runs a thread for each device.
    """

    def __init__(self, tell: Callable[[str], object] = lambda note: None) -> None:
        self.notes: list[str] = []
        self.lock, self._tell = threading.RLock(), tell

    def __call__(self, what: str) -> Attempt:
        return _GuardedAttempt(self, what)

    def is_ours(self, error: Exception) -> bool:
        return True

    def reason_for(self, error: Exception) -> str | None:
        """Returns a reason to show in place of the error's own message, or None."""
        return None

    def add_note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) < _MOST_NOTES:
            self.notes.append(text)
            self._tell(text)


class _GuardedAttempt(Attempt):
    def __init__(self, guard: Guard, what: str) -> None:
        self.guard, self.what, self.lock = guard, what, guard.lock

    def __enter__(self) -> Attempt:
        self.lock.acquire()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> bool:
        self.lock.release()
        return kind is not None and super().__exit__(kind, error, trace)

    def _record(self, error: Exception) -> None:
        if self.guard.is_ours(error) and is_strict():
            raise InternalError(f"nantrace could not {self.what}") from error
        super()._record(error)
        self.guard.add_note(f"could not {self.what} ({self.guard.reason_for(error) or self.reason})")
