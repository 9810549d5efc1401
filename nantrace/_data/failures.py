"""The one guard: a failure of ours costs a note, never the user's step. Under NANTRACE_STRICT=1 it is raised."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

from .signals import end_interrupted_blocks, was_raised_by_a_handler

OURS = str(Path(__file__).parents[1]) + os.sep  # the start of each of our files' paths
_SLIPS = (AttributeError, NameError, KeyError, AssertionError, ZeroDivisionError)  # torch's kernels raise others
_MOST_NOTES = 20


class InternalError(RuntimeError):
    """A failure of ours, under NANTRACE_STRICT=1."""


class Refused(RuntimeError):
    """A rerun was about to do something that cannot be undone, or that other ranks would wait for."""


def is_strict() -> bool:
    return os.environ.get("NANTRACE_STRICT") == "1"


def is_out_of_memory(error: BaseException) -> bool:
    """A device raises torch's own error, and the CPU's allocator a plain RuntimeError."""
    device_error = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    return isinstance(error, (device_error, MemoryError)) or "DefaultCPUAllocator" in str(error)


class Attempt:
    """A block that may fail for reasons that are not ours, such as the user's function or a full disk.

    It keeps the error's type and first line, but not its traceback, which would keep tensors alive. A slip in our own
    code is no such failure, so under NANTRACE_STRICT=1 that is raised.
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
        if is_strict() and self.is_a_slip(error):
            raise InternalError("nantrace failed in its own code") from error
        self.lacks_memory = is_out_of_memory(error)
        self.kind, self.reason = type(error), f"{type(error).__name__}: {str(error).partition(chr(10))[0][:160]}"

    def is_a_slip(self, error: Exception) -> bool:
        *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
        return isinstance(error, _SLIPS) and innermost.f_code.co_filename.startswith(OURS)


class Fitting(Attempt):
    """Of our patches to another library, where a missing attribute only shows another version of it."""

    def is_a_slip(self, error: Exception) -> bool:
        return not isinstance(error, AttributeError) and super().is_a_slip(error)


class Guard:
    """`with guard("read a gradient"):` goes on after a failure, and notes "could not read a gradient".

    One thread at a time is inside, since autograd runs a thread for each device.
    """

    def __init__(self, tell: Callable[[str], object] = lambda note: None) -> None:
        self.notes: list[str] = []
        self.lock, self._tell = threading.RLock(), tell

    def __call__(self, what: str) -> Attempt:
        return _Guarded(self, what)

    def is_ours(self, error: Exception) -> bool:
        return True

    def reason_for(self, error: Exception) -> str | None:
        """In place of the error's own words."""
        return None

    def note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) < _MOST_NOTES:
            self.notes.append(text)
            self._tell(text)


class _Guarded(Attempt):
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
        self.guard.note(f"could not {self.what} ({self.guard.reason_for(error) or self.reason})")
