"""What becomes of a diagnosis: it is counted, logged, written to disk, and perhaps raised."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._data.diagnosis import Diagnosis
from .._data.failures import Attempt
from .._data.storage import write_atomically
from .._report import Report, report_of
from .._rerun import Remembered
from .._torch.containers import MAX_DEPTH, opened
from .._torch.tensors import PLAIN, local

logger = logging.getLogger("nantrace")
MAX_REPORTS = 8


@dataclass(frozen=True)
class Options:
    """Checked when they are given, rather than hours into a run."""

    directory: str | os.PathLike[str] | None
    on_failure: str
    sample_every: int | None
    snapshot: bool

    def __post_init__(self) -> None:
        if self.on_failure not in ("log", "raise"):
            raise ValueError(f"on_failure must be 'log' or 'raise', not {self.on_failure!r}.")
        if self.sample_every is not None and (type(self.sample_every) is not int or self.sample_every < 1):
            raise ValueError(f"sample_every must be a number of steps, 1 or more, or None; not {self.sample_every!r}.")
        if self.directory is not None and not isinstance(self.directory, (str, os.PathLike)):
            raise TypeError(f"directory must be a path or None, not {type(self.directory).__name__}.")
        if self.snapshot and self.directory is None:
            raise ValueError("snapshot=True needs somewhere to write. Pass directory= as well.")


class NonFiniteError(RuntimeError):
    """Raised by `watch(..., on_failure="raise")`. `report` is the bad step's Report."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


class Outcomes:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.reports: list[Report] = []
        self._known: dict[Any, Report] = {}
        self._repeats: Counter[int | None] = Counter()  # by the step of the report that they repeat
        self.latest: Report | None = None

    def add(self, diagnosis: Diagnosis, call: Remembered | None, save_state: Callable[[], Any] | None) -> Report:
        """Keep it if it is news."""
        origin, report = diagnosis.origin, report_of(diagnosis)
        key = origin and (origin.phase, origin.module, origin.op, origin.cause, origin.file, origin.line)
        consequence = origin is not None and origin.phase == "parameter" and bool(self.reports)
        if key in self._known or consequence or len(self.reports) >= MAX_REPORTS:
            self.latest = self._known.get(key, self.latest)
            self.count_repeat()
            return report
        self._known[key] = self.latest = report
        self.reports.append(report)
        logger.error("%s", report)
        if self.options.directory is not None:
            self._write(Path(self.options.directory), report, call, save_state)
        return report

    def count_repeat(self) -> Report | None:
        step = self.latest.step if self.latest else None
        self._repeats[step] += 1
        count = self._repeats[step]
        if count & (count - 1) == 0:  # at each power of two, so that the log stays short
            self._log_repeats(step)
        return self.latest

    def _log_repeats(self, step: int | None) -> None:
        logger.warning("Bad steps since step %s, as repeats or consequences: %d", step, self._repeats[step])

    def close(self) -> None:
        for step, count in self._repeats.items():
            if count & (count - 1):
                self._log_repeats(step)

    def _write(self, folder: Path, report: Report, call: Remembered | None, save_state: Any) -> None:
        stem = f"step-{report.step:06d}" + ("" if report.rank is None else f"-rank{report.rank}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # An earlier run may have failed at the same step.
            stem = next(s for n in range(1, 10**6) if not (folder / f"{(s := stem + f'-{n}' * (n > 1))}.json").exists())
        except (OSError, ValueError) as error:
            logger.warning("Could not use the folder %s (%s). The report is still in `reports`.", folder, error)
            return
        writers: dict[str, Callable[[Path], None]] = dict.fromkeys((".json", ".svg", ".html"), report.save)
        if call is not None:
            args, kwargs = call.arguments
            writers[".batch.pt"] = lambda path: _save({"args": args, "kwargs": kwargs}, path)
        if self.options.snapshot and save_state is not None:
            writers[".snapshot.pt"] = lambda path: _save(save_state(), path)
        written = []
        for suffix, write in writers.items():
            with Attempt() as attempt:  # a full disk must not end the run
                write(path := folder / f"{stem}{suffix}")
                written.append(suffix)
            if attempt.kind:
                logger.warning("Could not write %s (%s). The report is still in `reports`.", path, attempt.reason)
        if written:
            logger.warning("Wrote %s{%s}", folder / stem, ",".join(written))


def _plain(value: Any, dropped: list[str], depth: int = 0) -> Any:
    """Only what `torch.load(weights_only=True)` accepts."""
    if isinstance(value, Tensor):
        tensor = value if type(value) in PLAIN else local(value)
        if tensor is not None and type(tensor) not in PLAIN:
            tensor = tensor.as_subclass(Tensor)
        return None if tensor is None else tensor.detach().cpu()
    if type(value) in (type(None), bool, int, float, str):
        return value
    if depth < MAX_DEPTH and (container := opened(value)):
        items = [
            (getattr(key, "key", getattr(key, "name", 0)), _plain(item, dropped, depth + 1))
            for key, item in container[0]
        ]
        if isinstance(value, Sequence):
            return (tuple if isinstance(value, tuple) else list)(item for _, item in items)
        return {key if type(key) in (str, int) else repr(key): item for key, item in items}
    if hasattr(value, "__array__"):
        with suppress(TypeError, ValueError, RuntimeError):
            return torch.tensor(value)
    dropped.append(type(value).__name__)
    return f"<{type(value).__name__}, not saved>"


def _save(value: Any, path: Path) -> None:
    dropped: list[str] = []
    content = _plain(value, dropped)
    write_atomically(path, lambda file: torch.save(content, file))
    if dropped:
        logger.warning("%s lacks what is not plain data: %s", path, ", ".join(sorted(set(dropped))))
