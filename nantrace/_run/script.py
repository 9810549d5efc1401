"""Runs the script as Python would, or a command as a shell would, and prints a summary at the end."""

import builtins
import dataclasses
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace, TracebackType
from typing import Any

from .._data.failures import OURS, Attempt
from .._hooks import table
from .._store import Folder, StatusFile, draw_page, write_fixes
from .._wording import runs
from .console import log
from .options import RunOptions
from .process import Process

_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")  # as a cluster's scheduler sends


class NoScript(Exception):
    """Raised when no script, module or command has the given name."""


def run_script(target: str, is_module: bool, arguments: list[str], options: RunOptions) -> int:
    """Returns the exit status, unless the script ends in an exception. Raises NoScript if there is no such script."""
    command = shlex.join(["-m", target] if is_module else [target])
    if arguments:
        command += " ..."
    start = _prepare_module(target, arguments) if is_module else _prepare_file_or_command(target, arguments)
    status, folder = StatusFile.create(), Folder(options.folder)
    folder.begin_run(log)
    if options.fixes:
        with Attempt():  # so that the same command works again, now that the reports have been moved
            write_fixes(folder.path, options.fixes)
    process = Process(
        dataclasses.replace(options, folder=str(folder.path), command=command, status_file=status.path), status
    )
    process.follow()
    conclude = partial(_conclude, process, folder, os.getpid())
    try:
        start()
    except NoScript:
        status.close()
        folder.end_run()
        raise
    except BaseException as error:
        if isinstance(error, SystemExit):
            own = conclude(error)
            keeps_its_status = bool(error.code) and options.compare_from is None
            if own is not None and not keeps_its_status:
                return own
        else:
            _after_the_traceback(partial(conclude, error))
        raise
    return conclude(None) or 0


def _conclude(process: Process, folder: Folder, first: int, error: BaseException | None) -> int | None:
    """Prints the last lines. Returns an exit status, if the script's own does not tell how the run went."""
    if os.getpid() != first:  # a child of `os.fork` has come to the script's end
        process.end_as_a_child(error)
        return None
    process.end_thread(error)
    threading._shutdown()  # type: ignore[attr-defined]  # waits for the script's threads, as Python is about to
    told = process.status.close()
    try:
        if process.options.compare_from is not None:
            return _status_of_comparison(process, set(told))
        _summarise(process.follower, {event: processes - {first} for event, processes in told.items()}, folder)
        return 1 if "stopped" in told or "corrupted" in told else None
    finally:
        folder.end_run()


def _summarise(follower: Any, elsewhere: dict[str, set[int]], folder: Folder) -> None:
    """Logs the run's last lines. `elsewhere` maps each event to the other processes that reported it."""
    trained, reported = elsewhere.get("trained", set()), elsewhere.get("reported", set())
    if follower is not None and not follower.is_disabled and (follower.has_something_to_say or not trained):
        log.info("nantrace: %s", follower.summary(failed_elsewhere=bool(reported)))
    elif follower is None and not trained and not reported:
        log.warning(
            "nantrace: No process that nantrace could attach to trained with torch, so there was nothing to check."
        )
        log.warning(
            "nantrace: A Python process is not checked if a script gives it a different PYTHONPATH, or if it runs on "
            "another host."
        )
    if trained or reported:
        summary, page = runs.summarise_children(len(trained | reported), len(reported)), draw_page(folder.path)
        log.info("nantrace: %s", summary if page is None else runs.with_its_page(summary, str(page)))
    for event in sorted(event for event in elsewhere if event.startswith("unfollowed ")):
        log.warning("nantrace could not attach to %s.", event.removeprefix("unfollowed "))


def _status_of_comparison(process: Process, events: set[str]) -> int:
    if "compared 1" in events or "stopped" in events:
        return 1
    if "compared 0" in events:
        return 0
    if "compared 2" not in events:
        steps = [int(event.split()[1]) for event in events if event.startswith("steps ")]
        steps.append(process.follower.session.tally.steps if process.follower else 0)
        log.error("nantrace: %s", runs.ended_before(max(steps), process.options.compare_from or 0))
    return 2


def _prepare_file_or_command(given: str, arguments: list[str]) -> Callable[[], object]:
    path = os.path.expanduser(given)
    is_script = os.path.isfile(path) or os.path.isfile(os.path.join(path, "__main__.py"))
    if not is_script and (command := shutil.which(path)) is not None:
        return partial(_run_command, [command, *arguments])
    if os.path.isfile(path) and os.access(path, os.X_OK) and _is_for_a_shell(path):
        return partial(_run_command, [os.path.abspath(path), *arguments])
    return _prepare_file(given, arguments)


def _is_for_a_shell(path: str) -> bool:
    with open(path, "rb") as file:
        first = file.readline(256)
    return first.startswith(b"#!") and b"python" not in first and not path.endswith(".py")


def _run_command(words: list[str]) -> None:
    """Runs a command in a child process, because it may belong to another Python. It is checked like any child."""
    child = subprocess.Popen(words)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the child too
    for name in _PASSED_ON:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, frame: child.send_signal(number))
    status = child.wait()
    sys.exit(status if status >= 0 else 128 - status)


def _fresh_main(first_path: str, argv: list[str]) -> ModuleType:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = first_path
    sys.argv[:] = argv
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    return main


def _prepare_module(name: str, arguments: list[str]) -> Callable[[], object]:
    _fresh_main(os.getcwd(), ["-m", *arguments])
    return partial(_run_module, name)


def _run_module(name: str) -> None:
    """Runs a module like `python -m`. Finding it imports its package, which is user code and may import torch."""
    try:
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            name = f"{name}.__main__"
            spec = importlib.util.find_spec(name)
    except (ImportError, ValueError) as error:
        missing = getattr(error, "name", None)
        if missing is not None and not f"{name}.".startswith(f"{missing}."):
            raise  # a failure in the package's own imports
        spec = None
    if spec is None:
        raise NoScript(f"There is no module named {name!r}. Give it as `python -m` takes it, with no .py.")
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def _prepare_file(given: str, arguments: list[str]) -> Callable[[], object]:
    given = os.path.expanduser(given)
    path = os.path.abspath(given)
    if pkgutil.get_importer(path) is not None:  # a folder or a zip file
        _fresh_main(path, [given, *arguments])
        if importlib.machinery.PathFinder.find_spec("__main__", [path]) is None:
            raise NoScript(f"{given!r} has no __main__.py. Give the script itself.")
        return lambda: runpy._run_module_as_main("__main__", False)  # type: ignore[attr-defined]
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise NoScript(
            f"Cannot open the script {given!r} ({error.strerror}), and it is not on the PATH. For a module, use -m."
        ) from None
    main = _fresh_main(os.path.dirname(os.path.realpath(path)), [given, *arguments])
    vars(main).update(__file__=path, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", path))
    return lambda: exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def _after_the_traceback(conclude: Callable[[], object]) -> None:
    """Calls `conclude` after Python has printed the traceback. Python still picks the exit status as usual."""

    def show(theirs: Any, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        traceback = _without_our_frames(traceback)
        theirs(kind, error.with_traceback(traceback), traceback)
        conclude()

    table.install(ExitStack(), "the main script", SimpleNamespace(show=show))


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if code is run_script.__code__:
            kept.clear()
        elif not code.co_filename.startswith(OURS):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
