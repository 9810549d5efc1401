"""What becomes of a diagnosis: it is counted, logged and written to disk."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from .._data.diagnosis import Diagnosis
from .._data.failures import Attempt
from .._data.folder import Folder
from .._data.formats import for_the_console, is_power_of_two, printable
from .._data.verdict import Row, plain
from .._render import rows_as_text, verdict_rows, whole_text
from .._report import Report, report_of
from .._wording import onset, runs

MAX_REPORTS = 8
_SUFFIXES = (".json", ".svg", ".html")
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
        self._shown: dict[Report, list[Row]] = {}  # in the log
        self._stems: dict[Report, Path] = {}
        self._unwritten: dict[Report, list[str]] = {}  # each with the suffixes of its attachments
        self._remove_once_written: dict[Report, Path] = {}  # the stem of the report that each has replaced
        self._news: list[Report] = []
        self._repeats: Counter[int | None] = Counter()  # by the step of the report that they repeat

    def add(self, diagnosis: Diagnosis, attachments: Attachments, is_last: bool, awaits_a_fix: bool) -> Report:
        """Keep it if it is news. The step at which a run is stopped `is_last`, and always gets a report.

        Its data is written at once, and its pictures at the next `flush`.
        """
        key = _kind_of(diagnosis)
        known = self._known.get(key)
        if known is not None and known.step == diagnosis.step and is_last:
            return known
        if not is_last and not self._is_news(diagnosis, known):
            self.latest = known or self.latest
            self.count_repeat()
            return report_of(diagnosis)
        report = self._known[key] = self._publish(diagnosis, attachments, awaits_a_fix)
        if report.status == "non_finite":
            self.latest = report
            self._replace_the_warning_of(report)
        self.reports.append(report)
        self._news.append(report)
        return report

    def take_news(self) -> list[Report]:
        """The reports since the last call."""
        news, self._news = self._news, []
        return news

    def _replace_the_warning_of(self, failure: Report) -> None:
        """An episode has one report. A failure's says all that "diverging" did, if its chart goes back so far."""
        began, history = failure.onset, failure._diagnosis.history
        if began is None or not history or history[0].step > began.step:
            return
        for earlier in [each for each in self.reports if each.status == "diverging" and each.onset == began]:
            self.reports.remove(earlier)
            self.log.warning("This report takes the place of the one on step %s.", earlier.step)
            self._unwritten.pop(earlier, None)
            if (stem := self._stems.pop(earlier, None)) is not None and failure in self._stems:
                self._remove_once_written[failure] = stem

    def _is_news(self, diagnosis: Diagnosis, known: Report | None) -> bool:
        is_consequence = diagnosis.origin is not None and diagnosis.origin.phase == "parameter" and bool(self.failures)
        alike = sum(report.status == diagnosis.status for report in self.reports)
        return known is None and not is_consequence and alike < MAX_REPORTS

    @property
    def failures(self) -> list[Report]:
        """The reports of an inf or NaN."""
        return [report for report in self.reports if report.status == "non_finite"]

    def _publish(self, diagnosis: Diagnosis, attachments: Attachments, awaits_a_fix: bool) -> Report:
        stem, written = self._reserve(diagnosis), []
        if stem is not None:
            written += self._write(stem, ".batch.pt", attachments.batch)
            written += self._write(stem, ".snapshot.pt", attachments.snapshot)
        if ".batch.pt" in written and ".snapshot.pt" in written:
            diagnosis = runs.with_replay_line(diagnosis, f"{stem}.json", attachments.by_a_trainer)
        report = report_of(diagnosis)
        # A guess would be pasted before the proof had come.
        shown = [row for row in verdict_rows(diagnosis) if not (awaits_a_fix and row.is_unproven)]
        self._shown[report] = shown
        self.log.error("%s", for_the_console(whole_text(diagnosis, shown)))
        if stem is not None:
            self._stems[report], self._unwritten[report] = stem, written
            if awaits_a_fix:
                self._write(stem, ".json", report.save)
        return report

    def amend(self, report: Report, diagnosis: Diagnosis, since: int | None = None) -> None:
        """With what has been found since. Only the new rows are logged, under the step `since` if that has passed."""
        report._source = diagnosis
        vars(report).pop("_drawing", None)
        if report in self._stems:
            self._unwritten.setdefault(report, [])
        if report in self._shown:
            news = [row for row in verdict_rows(diagnosis) if row not in self._shown[report]]
            self._shown[report] += news
            if news:
                opening = "" if since is None else f"Step {since}, of the report on step {report.step}:\n"
                self.log.error("%s%s", opening, for_the_console(rows_as_text(news)))

    def log_row(self, step: int | None, news: Row) -> None:
        self.log.warning("Step %s: %s", step, for_the_console(printable(plain(news.text))))

    def flush(self) -> None:
        while self._unwritten:
            report, attached = self._unwritten.popitem()
            stem = self._stems[report]
            written = [each for suffix in _SUFFIXES for each in self._write(stem, suffix, report.save)]
            json = _file(stem, ".json")
            if ".json" not in written and json.is_file() and not json.stat().st_size:
                json.unlink()
            if written + attached:
                self.log.warning("Wrote %s{%s}", stem, ",".join(written + attached))
            if ".json" in written and (replaced := self._remove_once_written.pop(report, None)):
                for suffix in _SUFFIXES:
                    with suppress(OSError):
                        _file(replaced, suffix).unlink()

    def count_repeat(self) -> Report | None:
        step = self.latest.step if self.latest else None
        self._repeats[step] += 1
        count = self._repeats[step]
        if is_power_of_two(count):  # so that the log stays short
            self._log_repeats(step)
        return self.latest

    def _log_repeats(self, step: int | None) -> None:
        self.log.warning("Bad steps since step %s, as repeats or consequences: %d", step, self._repeats[step])

    def close(self) -> None:
        self.flush()
        for step, count in self._repeats.items():
            if not is_power_of_two(count):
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
        path = _file(stem, suffix)
        with Attempt() as attempt:
            if dropped := write(path):
                self.log.warning("%s lacks what is not plain data: %s", path, ", ".join(sorted(dropped)))
            return [suffix]
        self.log.warning("Could not write %s (%s).", path, attempt.reason)
        return []


def _file(stem: Path, suffix: str) -> Path:
    return stem.with_name(stem.name + suffix)


def _kind_of(diagnosis: Diagnosis) -> Any:
    """Two reports of one kind tell the same."""
    if diagnosis.status != "non_finite":
        return diagnosis.status, diagnosis.step
    origin = diagnosis.origin
    if origin is None:
        return None
    if origin.cause == "overflow" and onset.is_runaway(diagnosis.onset):
        return diagnosis.onset  # values that run away overflow in one place after another
    return (origin.phase, origin.module, origin.op, origin.cause, origin.file, origin.line)
