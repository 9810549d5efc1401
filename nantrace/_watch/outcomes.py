"""What becomes of a diagnosis: it is counted, logged, written to disk, and perhaps raised."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._capture.tensors import PLAIN, local
from .._diagnosis import Diagnosis
from .._report import Report, report_of
from .._storage import write_atomically
from .memory import Remembered
from .options import Options

logger = logging.getLogger("nantrace")
MAX_REPORTS = 8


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
        logger.warning(
            "Bad steps since the report of step %s, as repeats or consequences: %d", step, self._repeats[step]
        )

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
            try:
                write(folder / f"{stem}{suffix}")
                written.append(suffix)
            except Exception as error:  # a full disk must not end the run
                logger.warning(
                    "Could not write %s (%s). The report is still in `reports`.", folder / f"{stem}{suffix}", error
                )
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
    if depth < 12:
        if isinstance(value, Mapping):
            return {
                key if type(key) in (str, int) else repr(key): _plain(item, dropped, depth + 1)
                for key, item in value.items()
            }
        if isinstance(value, (tuple, list)):
            return (list if isinstance(value, list) else tuple)(_plain(item, dropped, depth + 1) for item in value)
        if hasattr(value, "__dataclass_fields__"):
            return _plain({name: getattr(value, name, None) for name in value.__dataclass_fields__}, dropped, depth + 1)
    if hasattr(value, "__array__"):
        try:
            return torch.tensor(value)
        except (TypeError, ValueError, RuntimeError):
            pass
    dropped.append(type(value).__name__)
    return f"<{type(value).__name__}, not saved>"


def _save(value: Any, path: Path) -> None:
    dropped: list[str] = []
    content = _plain(value, dropped)
    write_atomically(path, lambda file: torch.save(content, file))
    if dropped:
        logger.warning("%s lacks what is not plain data: %s", path, ", ".join(sorted(set(dropped))))
