"""Sets up one process of a run: attaches to its children, and sees its threads end. It does not import torch."""

import atexit
import getopt
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import takewhile
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .._data.failures import OURS, Guard
from .._hooks import table
from .._store import Folder, StatusFile
from .console import log
from .importing import after_import
from .options import RunOptions

_PYTHONS_OPTIONS = "bBc:dEhiIm:OPqRsStuvVW:xX:"
_IGNORING_PYTHONPATH = {"I", "E", "S"}
_following: list["Process"] = []


class Process:
    def __init__(self, options: RunOptions, status: StatusFile) -> None:
        self.options, self.status = options, status
        self.follower: Any = None  # a Follower, once the script has imported torch
        self._undo = ExitStack()
        self._is_over = False

    def follow(self) -> None:
        for outer in _following:  # a followed launcher has started `nantrace run` itself
            outer.disable()
        _following[:] = [self]
        os.environ.update(self.options.passed_on(os.environ))
        table.install(self._undo, "process", self)
        after_import("torch", self._follow_torch)

    def disable(self) -> None:
        self._is_over = True
        self._undo.close()
        if self.follower is not None:
            self.follower.disable()

    def _follow_torch(self) -> None:
        guard = Guard(lambda note: log.error("nantrace %s, so the script continues without checks.", note))
        with guard("start"):
            if not self._is_over:
                from .follower import Follower, Host

                self.follower = Follower(self.options, self.status, Host(Folder(self.options.folder), log))

    def end_thread(self, error: BaseException | None) -> None:
        if self.follower is not None:
            self.follower.end_thread(error)

    def end_as_a_child(self, error: BaseException | None) -> None:
        self.end_thread(error)
        if self.follower is not None and self.follower.has_something_to_say and not self._is_over:
            self.status.tell(f"steps {self.follower.session.tally.steps}")
            if self.options.compare_from is None:
                log.info("nantrace: %s", self.follower.summary(draws_the_page=False))  # the first process does
        self._is_over = True

    def start_command(self, start: Callable[..., Any], process: Any, /, args: Any, *more: Any, **options: Any) -> Any:
        """Starts a subprocess, and attaches to a Python child even if the script gave it a different environment."""
        words = [os.fsdecode(word) for word in args] if isinstance(args, (list, tuple)) else []
        is_python = bool(words) and (words[0] == sys.executable or Path(words[0]).name.startswith("python"))
        if is_python and not more and not _is_our_own_command():
            environment = os.environ if options.get("env") is None else options["env"]
            options["env"] = {**environment, **self.options.passed_on(environment)}
            if flag := _flag_that_ignores_us(words[1:]):
                self.status.tell(f"unfollowed a Python that was started with {flag}")
        return start(process, args, *more, **options)

    def run_thread(self, bootstrap: Callable[..., Any], thread: threading.Thread) -> Any:
        with ExitStack() as undo:
            _after_run(undo, thread, self.end_thread)
            return bootstrap(thread)

    def run_process(self, bootstrap: Callable[..., Any], process: BaseProcess, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a multiprocessing child and then its final checks. A forked child does not run `atexit` functions."""
        with ExitStack() as undo:
            _after_run(undo, process, self.end_as_a_child)
            return bootstrap(process, *args, **kwargs)


def _after_run(undo: ExitStack, runner: Any, end: Callable[[BaseException | None], None]) -> None:
    def run(original: Callable[[], Any]) -> Any:
        try:
            result = original()
        except BaseException as error:
            end(error)
            raise
        end(None)
        return result

    table.install(undo, "a thread or process", SimpleNamespace(run=run), runner)


def _is_our_own_command() -> bool:
    """Returns whether nantrace itself starts the subprocess, to lay out a picture."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(3)))
    return next(file for file in files if file != subprocess.__file__).startswith(OURS)


def _flag_that_ignores_us(arguments: list[str]) -> str | None:
    with suppress(getopt.GetoptError):
        for flag, _ in getopt.getopt(_before_the_program(arguments), _PYTHONS_OPTIONS, ["check-hash-based-pycs="])[0]:
            if flag[1:] in _IGNORING_PYTHONPATH:
                return flag
    return None


def _before_the_program(arguments: list[str]) -> list[str]:
    """Returns the arguments before -m or -c. The later ones belong to the program."""
    return list(takewhile(lambda word: not word.startswith(("-m", "-c")), arguments))


def follow_as_a_child() -> None:
    options = RunOptions.inherited()
    process = Process(options, StatusFile(options.status_file))
    process.follow()
    atexit.register(lambda: process.end_as_a_child(getattr(sys, "last_value", None)))
