"""What becomes of a diagnosis: it is counted, logged and written to disk."""

import logging
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .._data.diagnosis import Diagnosis
from .._data.failures import Attempt
from .._data.folder import Folder
from .._report import Report, report_of
from .._wording import runs

MAX_REPORTS = 8
Writer = Callable[[Path], set[str] | None]  # it returns the classes of what it had to leave out


class Attachments(NamedTuple):
    batch: Writer | None = None
    snapshot: Writer | None = None
    by_a_trainer: bool = False


class Outcomes:
    def __init__(self, folder: Folder | None, log: logging.Logger) -> None:
        self.folder, self.log = folder, log
        self.reports: list[Report] = []
        self.latest: Report | None = None
        self._known: dict[Any, Report] = {}
        self._repeats: Counter[int | None] = Counter()  # by the step of the report that they repeat

    def add(self, diagnosis: Diagnosis, attachments: Attachments, is_last: bool = False) -> Report:
        """Keep it if it is news. The step at which a run is stopped `is_last`, and always gets a report."""
        origin = diagnosis.origin
        key = origin and (origin.phase, origin.module, origin.op, origin.cause, origin.file, origin.line)
        known = self._known.get(key)
        if known is not None and known.step == diagnosis.step and is_last:
            return known
        is_consequence = origin is not None and origin.phase == "parameter" and bool(self.reports)
        if not is_last and (known or is_consequence or len(self.reports) >= MAX_REPORTS):
            self.latest = known or self.latest
            self.count_repeat()
            return report_of(diagnosis)
        self._known[key] = self.latest = report = self._publish(diagnosis, attachments)
        self.reports.append(report)
        return report

    def _publish(self, diagnosis: Diagnosis, attachments: Attachments) -> Report:
        stem, written = self._reserve(diagnosis), []
        if stem is not None:
            written += self._write(stem, ".batch.pt", attachments.batch)
            written += self._write(stem, ".snapshot.pt", attachments.snapshot)
        if len(written) == 2:
            diagnosis = runs.with_replay_line(diagnosis, f"{stem}.json", attachments.by_a_trainer)
        report = report_of(diagnosis)
        self.log.error("%s", report)
        if stem is not None:
            written[:0] = [each for kind in (".json", ".svg", ".html") for each in self._write(stem, kind, report.save)]
            if ".json" not in written:
                stem.with_name(f"{stem.name}.json").unlink(missing_ok=True)
        if written:
            self.log.warning("Wrote %s{%s}", stem, ",".join(written))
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
        if self.folder is not None:
            self.folder.end_run()

    def _reserve(self, diagnosis: Diagnosis) -> Path | None:
        if self.folder is None:
            return None
        try:
            return self.folder.reserve(diagnosis.step or 0, diagnosis.rank)
        except (OSError, ValueError) as error:
            self.log.warning("Could not use the folder %s (%s), so the report was not saved.", self.folder.path, error)
            return None

    def _write(self, stem: Path, suffix: str, write: Writer | None) -> list[str]:
        """The suffix, if the file was written. A full disk must not end the run."""
        if write is None:
            return []
        path = stem.with_name(stem.name + suffix)
        with Attempt() as attempt:
            if dropped := write(path):
                self.log.warning("%s lacks what is not plain data: %s", path, ", ".join(sorted(dropped)))
            return [suffix]
        self.log.warning("Could not write %s (%s).", path, attempt.reason)
        return []
