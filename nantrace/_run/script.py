"""Runs the script as Python would, and begins to follow it once it has imported torch."""

import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from .._data.failures import Guard
from .console import log

_OURS = str(Path(__file__).parents[1]) + os.sep


class NoScript(Exception):
    """There is nothing of that name to run."""


class _AfterImport:
    """A finder that finds nothing of its own, and calls a function when one module has been executed."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self.name, self.then = name, then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None) if name == self.name else None
        if spec is not None and (loader := spec.loader) is not None:
            execute = loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                sys.meta_path.remove(self)
                self.then()

            loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec


def run_script(target: str, is_module: bool, arguments: list[str], folder: Path, first: int, keep_going: bool) -> int:
    """The exit status, unless the script ends in an exception. Raises NoScript if there is no such script."""
    followers: list[Any] = []
    guard = Guard(lambda note: log.error("nantrace %s, so the script goes on untraced.", note))
    folder = folder.absolute()  # the script may change directory

    def follow() -> None:
        with guard("start"):
            from .steps import Follower
            from .verdicts import Judge

            followers.append(Follower(Judge(folder, keep_going), first, guard))

    if "torch" in sys.modules:
        follow()
    else:
        sys.meta_path.insert(0, _AfterImport("torch", follow))
    start = _prepare_module(target, arguments) if is_module else _prepare_file(target, arguments)
    try:
        start()
    except BaseException as error:
        conclude = followers[0].finish(error) if followers else _say_no_torch
        if isinstance(error, SystemExit):
            if conclude() and not error.code:
                return 1
        else:
            _after_the_traceback(conclude)
        raise
    return int((followers[0].finish(None) if followers else _say_no_torch)())


def _say_no_torch() -> bool:
    if "torch" not in sys.modules:
        log.warning("nantrace: The script never imported torch, so there was nothing to check.")
    return False


def _fresh_main(first_path: str, argv: list[str]) -> ModuleType:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = first_path
    sys.argv[:] = argv
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return main


def _prepare_module(name: str, arguments: list[str]) -> Callable[[], object]:
    _fresh_main(os.getcwd(), ["-m", *arguments])
    try:
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(name := f"{name}.__main__")
    except (ImportError, ValueError) as error:
        missing = getattr(error, "name", None)
        if missing is not None and not f"{name}.".startswith(f"{missing}."):
            raise  # a failure in the package's own imports
        spec = None
    if spec is None:
        raise NoScript(f"There is no module named {name!r}. Give it as `python -m` takes it, with no .py.")
    return lambda: runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def _prepare_file(given: str, arguments: list[str]) -> Callable[[], object]:
    path = os.path.abspath(given := os.path.expanduser(given))
    if pkgutil.get_importer(path) is not None:  # a folder or a zip file
        _fresh_main(path, [given, *arguments])
        if importlib.machinery.PathFinder.find_spec("__main__", [path]) is None:
            raise NoScript(f"{given!r} has no __main__.py. Give the script itself.")
        return lambda: runpy._run_module_as_main("__main__", False)  # type: ignore[attr-defined]
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise NoScript(f"Cannot open the script {given!r}: {error.strerror}. For a module, use -m.") from None
    main = _fresh_main(os.path.dirname(os.path.realpath(path)), [given, *arguments])
    vars(main).update(__file__=path, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", path))
    return lambda: exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def _after_the_traceback(conclude: Callable[[], object]) -> None:
    """Python itself prints the exception and picks the exit status, as it would have."""
    theirs = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        traceback = _without_our_frames(traceback)
        theirs(kind, error.with_traceback(traceback), traceback)
        conclude()

    sys.excepthook = hook


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if code is run_script.__code__:
            kept.clear()
        elif not code.co_filename.startswith(_OURS):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
