"""Manages the folder of reports, which several jobs may be given at once.

Each process that uses it holds a lock on a marker file there, so a later one can tell a running job from one that has
ended, even by `kill -9`. An ended job's files are moved to a subfolder. If another job is running, the new one uses its
own subfolder.
"""

import contextlib
import hashlib
import itertools
import logging
import multiprocessing
import os
import re
import sys
import time
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from .._data.failures import Attempt
from .history_format import FILE_NAME

PAGE, FIXES = "run.html", "run.fixes"
_REPORT_FILE = re.compile(r"step-(\d+)(?:-rank(\d+))?(?:-\d+)?\.(json|svg|html|batch\.pt|snapshot\.pt)")
_OUR_FILE = re.compile("|".join([_REPORT_FILE.pattern, FILE_NAME.pattern, re.escape(PAGE), re.escape(FIXES)]))
_PAST_THE_END = 1 << 30  # of a history. Windows lets nobody else read the byte that is locked.
_MARKER = re.compile(r"\.run-(\w+)-(\w+)-(\w+)-\w+")
_THIS_IMPORT = uuid.uuid4().hex  # with the process's id, it tells this process from one on another machine


class _Job(NamedTuple):
    """What the processes of one job have in common."""

    launch: str  # no other job has it, also at another time
    address: str  # no other running job has it. It joins the launchers on several nodes.


class _Marker(NamedTuple):
    path: Path
    job: _Job
    process: str
    is_running: bool


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._marker: Path | None = None
        self._made: list[Path] = []  # folders, the innermost first

    def begin_run(self, log: logging.Logger) -> None:
        """Claims the folder, or a subfolder if another job is running in it. `path` is then the one to write to."""
        job = _this_job()
        with Attempt() as attempt:
            own = self.path / f"job-{job.launch}"
            if own.is_dir() or not self._claim(job, log):
                self.end_run()
                log.warning("nantrace: Another job is running in %s, so this one writes to %s.", self.path, own)
                self.path = own
                self._claim(job, log)
        if attempt.kind and self._old_files():
            log.warning("nantrace: Could not move an earlier run's reports out of %s (%s).", self.path, attempt.reason)

    def _claim(self, job: _Job, log: logging.Logger) -> bool:
        """Tries to claim the folder for this job, and returns whether it did.

        It writes the marker first, so that of two jobs that start together, at least one sees the other.
        """
        self._made += [each for each in (self.path, *self.path.parents) if not each.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        self._marker = self.path / f".run-{job.launch}-{job.address}-{_process()}-{uuid.uuid4().hex[:8]}"
        file = self._marker.open("wb")
        self._unlock = weakref.finalize(self, file.close)
        _lock(file)
        others = [marker for marker in self._markers() if marker.path != self._marker]
        if any(_is_sibling(marker, job) for marker in others):
            return True
        if any(marker.is_running for marker in others):
            return False
        if files := self._old_files():
            with contextlib.suppress(FileNotFoundError):  # another rank has moved them
                log.warning("nantrace: Moved an earlier run's files to %s.", self._move(files))
        for marker in others:
            marker.path.unlink(missing_ok=True)
        return True

    def _markers(self) -> Iterator[_Marker]:
        for path in self.path.iterdir():
            if match := _MARKER.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
                    yield _Marker(path, _Job(match[1], match[2]), match[3], is_running=not _lock(file))

    def _old_files(self) -> list[Path]:
        return sorted(path for path in self.path.glob("*") if _OUR_FILE.fullmatch(path.name))

    def _move(self, files: list[Path]) -> Path:
        """Moves the files to a new subfolder, and returns that folder.

        The first file names the subfolder and is moved last, so that ranks which do this at once agree on it.
        """
        first = files[0].stat()
        name = time.strftime("earlier-%Y%m%d-%H%M%S", time.localtime(first.st_mtime))
        folder = next(self.path / each for each in _numbered(name) if not (self.path / each / files[0].name).exists())
        folder.mkdir(exist_ok=True)
        for file in reversed(files):
            with contextlib.suppress(FileNotFoundError):
                file.rename(folder / file.name)
        return folder

    def earlier_runs(self) -> list[Path]:
        """Returns the subfolders that ended jobs' files were moved to, the latest first."""
        folders = [path for path in self.path.glob("earlier-*") if path.is_dir()]
        return sorted(folders, key=lambda path: (path.name[:23], len(path.name), path.name), reverse=True)

    def bring_back(self, history: Path, rank: int | None) -> Path:
        """Moves an earlier history back here, with that rank's reports. Returns its new path."""
        earlier, wanted = history.parent, None if rank is None else str(rank)
        if earlier == self.path:
            return history
        for path in earlier.iterdir():
            match = _REPORT_FILE.fullmatch(path.name)
            if match and match[2] == wanted and not (self.path / path.name).exists():
                path.rename(self.path / path.name)
        moved = history.rename(next(path for path in self._history_paths(rank) if not path.exists()))
        if not any(FILE_NAME.fullmatch(path.name) for path in earlier.glob("*")):
            with contextlib.suppress(OSError):  # another rank has done this, or something else is in there
                (earlier / PAGE).unlink(missing_ok=True)
                earlier.rmdir()
        return moved

    def _history_paths(self, rank: int | None) -> Iterator[Path]:
        return (self.path / f"{name}.jsonl" for name in _numbered("run" if rank is None else f"run-rank{rank}"))

    def create_history(self, rank: int | None) -> IO[bytes] | None:
        """Returns a new file, open and locked."""
        self.path.mkdir(parents=True, exist_ok=True)
        return open_history(_create_first_free(self._history_paths(rank)))

    def end_run(self) -> None:
        """Gives the folder up, and removes it if this run made it and left it empty."""
        marker, self._marker = self._marker, None
        if marker is None:
            return
        with Attempt():
            self._unlock()
            # A rank that starts late has to know whose reports these are.
            if _launch() is None or not self._old_files():
                marker.unlink()
            while self._made:
                self._made.pop(0).rmdir()

    def reserve(self, step: int, rank: int | None) -> Path:
        """Returns a name that no other thread or process can take, with no suffix. Its .json is there, empty."""
        self.path.mkdir(parents=True, exist_ok=True)
        names = _numbered(f"step-{step:06d}" if rank is None else f"step-{step:06d}-rank{rank}")
        return _create_first_free(self.path / f"{name}.json" for name in names).with_suffix("")


def _create_first_free(paths: Iterator[Path]) -> Path:
    while True:
        with contextlib.suppress(FileExistsError):
            (path := next(paths)).touch(exist_ok=False)
            return path


def open_history(path: Path) -> IO[bytes] | None:
    """Opens it for appending, without a last line that was cut off. Returns None if another process writes to it."""
    file = path.open("ab", buffering=0)
    file.seek(_PAST_THE_END)
    if not _lock(file):
        file.close()
        return None
    file.truncate(path.read_bytes().rfind(b"\n") + 1)
    return file


def report_files(folder: Path) -> list[Path]:
    """Returns the non-empty .json files of a run's reports, sorted by step and then by rank."""
    found = [(match, path) for path in sorted(folder.glob("*.json")) if (match := _REPORT_FILE.fullmatch(path.name))]
    found.sort(key=lambda each: (int(each[0][1]), int(each[0][2] or 0)))
    return [path for _, path in found if path.stat().st_size]


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))


def _lock(file: IO[bytes]) -> bool:
    """Locks the file until it is closed. Returns False if someone else has. Some file systems have no locks."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, (BlockingIOError, PermissionError))
    return True


def _is_sibling(marker: _Marker, job: _Job) -> bool:
    if marker.is_running:
        return marker.job.launch == job.launch or marker.job.address == job.address
    return marker.job.launch == job.launch and marker.process != _process()


def _process() -> str:
    return _digest(f"{_THIS_IMPORT} {os.getpid()}")


def _this_job() -> _Job:
    launch = _digest(_launch() or _process())
    is_a_node = "MASTER_ADDR" in os.environ and ("WORLD_SIZE" in os.environ or "NODE_RANK" in os.environ)
    return _Job(launch, _digest(f"{os.environ['MASTER_ADDR']}:{os.getenv('MASTER_PORT')}") if is_a_node else launch)


def _launch() -> str | None:
    """Returns an id that only the processes from one launcher share."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        return f"{os.getenv('SLURM_JOB_ID')} {os.getenv('SLURM_STEP_ID')} {os.getenv('SLURM_RESTART_COUNT')}"
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun's own folder, then attempt, rank and file
        return str(Path(error_file).parent.parent.parent)
    if multiprocessing.parent_process() is not None:
        return bytes(multiprocessing.current_process().authkey).hex()
    return None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
