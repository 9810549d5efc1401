"""The folder of reports. What an earlier run left there is moved to a subfolder."""

import contextlib
import hashlib
import itertools
import logging
import multiprocessing
import os
import re
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

_OUR_FILE = re.compile(r"step-\d+(-rank\d+)?(-\d+)?\.(json|svg|html|batch\.pt|snapshot\.pt)")
_MARK = ".run"
_in_use: weakref.WeakSet["Folder"] = weakref.WeakSet()


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def begin_run(self, log: logging.Logger) -> None:
        is_shared = (
            any(other.path.absolute() == self.path.absolute() for other in list(_in_use))
            or self._holds_a_siblings_reports()
        )
        _in_use.add(self)
        try:
            files = [] if is_shared else sorted(path for path in self.path.iterdir() if _OUR_FILE.fullmatch(path.name))
            if files:
                log.warning("nantrace: Moved an earlier run's reports to %s.", self._move(files))
        except (FileNotFoundError, NotADirectoryError):  # there is no folder yet, or another rank has moved them
            pass
        except (OSError, ValueError) as error:
            log.warning("nantrace: Could not move an earlier run's reports out of %s (%s).", self.path, error)

    def end_run(self) -> None:
        _in_use.discard(self)

    def _move(self, files: list[Path]) -> Path:
        """The first file names the subfolder and goes last, so that ranks which do this at once agree on it."""
        first = files[0].stat()
        name = time.strftime("earlier-%Y%m%d-%H%M%S", time.localtime(first.st_mtime))
        folder = next(self.path / each for each in _numbered(name) if not (self.path / each / files[0].name).exists())
        folder.mkdir(exist_ok=True)
        for file in reversed(files):
            with contextlib.suppress(FileNotFoundError):
                file.rename(folder / file.name)
        return folder

    def _holds_a_siblings_reports(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            launch, process = (self.path / _MARK).read_text().split()
            return launch == _launch() and process != str(os.getpid())
        return False

    def reserve(self, step: int, rank: int | None) -> Path:
        """A name that no other thread or process can take, as a path with no suffix. Its .json is there, empty."""
        self.path.mkdir(parents=True, exist_ok=True)
        if launch := _launch():
            (self.path / _MARK).write_text(f"{launch} {os.getpid()}")
        for name in _numbered(f"step-{step:06d}" if rank is None else f"step-{step:06d}-rank{rank}"):
            with contextlib.suppress(FileExistsError):
                (self.path / f"{name}.json").touch(exist_ok=False)
                break
        return self.path / name


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))


def _launch() -> str | None:
    """What the processes that one launcher has started have in common, and no others have."""
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun's own folder, then attempt, rank and file
        shared = str(Path(error_file).parent.parent.parent).encode()
    elif multiprocessing.parent_process() is not None:
        shared = bytes(multiprocessing.current_process().authkey)
    else:
        return None
    return hashlib.sha256(shared).hexdigest()[:16]
