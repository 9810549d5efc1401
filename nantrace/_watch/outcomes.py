"""What becomes of a diagnosis: it is counted, logged, written to disk, and perhaps raised."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from .._data.diagnosis import Diagnosis
from .._data.failures import Attempt
from .._report import Report, report_of
from .._rerun import Archive, Remembered
from .._wording import runs

logger = logging.getLogger("nantrace")
MAX_REPORTS = 8
OnFailure = str | Callable[[Report], object]


@dataclass(frozen=True)
class Options:
    """Checked when they are given, rather than hours into a run."""

    directory: str | os.PathLike[str] | None
    on_failure: OnFailure
    sample_every: int | None
    snapshot: bool | str

    def __post_init__(self) -> None:
        if self.on_failure not in ("log", "raise", "skip") and not callable(self.on_failure):
            raise ValueError(f"on_failure must be 'log', 'raise', 'skip' or a function, not {self.on_failure!r}.")
        if isinstance(self.snapshot, str) and self.snapshot != "trainable":
            raise ValueError(f"snapshot must be True, False or 'trainable', not {self.snapshot!r}.")
        if self.sample_every is not None and (type(self.sample_every) is not int or self.sample_every < 1):
            raise ValueError(f"sample_every must be a number of steps, 1 or more, or None; not {self.sample_every!r}.")
        if self.directory is not None and not isinstance(self.directory, (str, os.PathLike)):
            raise TypeError(f"directory must be a path or None, not {type(self.directory).__name__}.")
        if self.snapshot and self.directory is None:
            raise ValueError("A snapshot needs somewhere to write. Pass directory= as well.")


class NonFiniteError(RuntimeError):
    """Raised by `watch(..., on_failure="raise")`, and when "skip" gives up. `report` is the bad step's Report."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


class Outcomes:
    def __init__(self, options: Options, archive: Archive | None = None, log: logging.Logger = logger) -> None:
        self.options, self.archive, self.log = options, archive, log
        self.listeners = [options.on_failure] if callable(options.on_failure) else []
        self.reports: list[Report] = []
        self._known: dict[Any, Report] = {}
        self._repeats: Counter[int | None] = Counter()  # by the step of the report that they repeat
        self.latest: Report | None = None

    def add(self, diagnosis: Diagnosis, call: Remembered | None = None) -> Report:
        """Keep it if it is news."""
        origin, report = diagnosis.origin, report_of(diagnosis)
        key = origin and (origin.phase, origin.module, origin.op, origin.cause, origin.file, origin.line)
        consequence = origin is not None and origin.phase == "parameter" and bool(self.reports)
        if key in self._known or consequence or len(self.reports) >= MAX_REPORTS:
            self.latest = self._known.get(key, self.latest)
            self.count_repeat()
            return report
        stem, written = self._free_stem(report), []
        if stem and call and self.archive:
            written += self._write(stem, ".batch.pt", partial(self.archive.save_batch, call))
            # The weights that a bad update began with are gone.
            if self.options.snapshot and not (origin and origin.phase == "optimizer"):
                written += self._write(stem, ".snapshot.pt", partial(self.archive.save_snapshot, call))
            if len(written) == 2:
                report = report_of(runs.with_replay_line(diagnosis, f"{stem}.json", bool(self.archive.trainer)))
        self._known[key] = self.latest = report
        self.reports.append(report)
        self.log.error("%s", report)
        written[:0] = [
            each for kind in (".json", ".svg", ".html") if stem for each in self._write(stem, kind, report.save)
        ]
        if written:
            self.log.warning("Wrote %s{%s}", stem, ",".join(written))
        for listener in self.listeners:
            with Attempt() as attempt:  # an alert that cannot be sent must not end the run
                listener(report)
            if attempt.kind and issubclass(attempt.kind, NonFiniteError):
                raise NonFiniteError(report)
            if attempt.kind:
                self.log.warning("Could not pass the report on (%s).", attempt.reason)
        return report

    def count_repeat(self) -> Report | None:
        step = self.latest.step if self.latest else None
        self._repeats[step] += 1
        count = self._repeats[step]
        if count & (count - 1) == 0:  # at each power of two, so that the log stays short
            self._log_repeats(step)
        return self.latest

    def _log_repeats(self, step: int | None) -> None:
        self.log.warning("Bad steps since step %s, as repeats or consequences: %d", step, self._repeats[step])

    def close(self) -> None:
        for step, count in self._repeats.items():
            if count & (count - 1):
                self._log_repeats(step)

    def _free_stem(self, report: Report) -> Path | None:
        """An earlier run may have failed at the same step."""
        if self.options.directory is None:
            return None
        folder = Path(self.options.directory).expanduser()
        name = f"step-{report.step:06d}" + ("" if report.rank is None else f"-rank{report.rank}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            names = (name + f"-{n}" * (n > 1) for n in itertools.count(1))
            return folder / next(each for each in names if not (folder / f"{each}.json").exists())
        except (OSError, ValueError) as error:
            self.log.warning("Could not use the folder %s (%s), so the report was not saved.", folder, error)
            return None

    def _write(self, stem: Path, suffix: str, write: Callable[[Path], set[str] | None]) -> list[str]:
        """The suffix, if the file was written. A full disk must not end the run."""
        path = stem.with_name(stem.name + suffix)
        with Attempt() as attempt:
            if dropped := write(path):
                self.log.warning("%s lacks what is not plain data: %s", path, ", ".join(sorted(dropped)))
            return [suffix]
        self.log.warning("Could not write %s (%s).", path, attempt.reason)
        return []
