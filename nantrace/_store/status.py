"""Defines a temporary file through which each process of a run reports its status to the first process."""

import os
import tempfile
from collections import defaultdict
from pathlib import Path

from .._data.failures import Attempt


class StatusFile:
    """The status file of a run. With no path, as when no disk is writable, only this process's events are known."""

    def __init__(self, path: str = "") -> None:
        self.path = path
        self._own: set[tuple[int, str]] = set()

    @staticmethod
    def create() -> "StatusFile":
        with Attempt():
            descriptor, path = tempfile.mkstemp(prefix="nantrace-")
            os.close(descriptor)
            return StatusFile(path)
        return StatusFile()

    def tell(self, event: str) -> None:
        """Records the event, once for each process."""
        if (os.getpid(), event) not in self._own:
            self._own.add((os.getpid(), event))
            with Attempt(), open(os.open(self.path, os.O_WRONLY | os.O_APPEND), "w", encoding="utf-8") as file:
                file.write(f"{os.getpid()} {event}\n")

    def close(self) -> dict[str, set[int]]:
        """Removes the file. Returns the ids of the processes that told of each event."""
        told = set(self._own)
        with Attempt():
            lines = Path(self.path).read_text(encoding="utf-8").splitlines()
            os.unlink(self.path)
            told.update((int(process), event) for process, _, event in (line.partition(" ") for line in lines))
        processes = defaultdict(set)
        for process, event in told:
            processes[event].add(process)
        return dict(processes)
