"""Turns an incident into a report, logs it and writes it to disk. It only counts a repeat."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from .._data.diagnosis import UNDEFINED, Diagnosis
from .._data.failures import Attempt
from .._data.formats import for_the_console, is_power_of_two, printable
from .._data.history import Mark
from .._data.incident import FixApplied, Incident, RescueAction, Rescued
from .._data.verdict import Row, plain
from .._render import rows_as_text, verdict_rows, whole_text
from .._report import Report, report_of
from .._wording import describe_incident, onset, replay_line, rescue
from .folder import Folder
from .history import HistoryWriter

MAX_REPORTS = 8
_SUFFIXES = (".json", ".svg", ".html")
Writer = Callable[[Path], set[str] | None]  # it returns the classes of what it had to leave out


class Snapshot(NamedTuple):
    """The weights and the random state that a step began with."""

    write: Writer
    nbytes: int = 0
    models: tuple[str, ...] = ()  # their names, if there are several
    function: str | None = None  # what to call the function that `replay` needs, if it needs one


class Attachments(NamedTuple):
    batch: Writer | None = None
    snapshot: Snapshot | None = None  # it is written only by `add_snapshot`


@dataclass(eq=False)
class _Published:
    incident: Incident
    report: Report
    stem: Path | None  # of its files
    logged: list[Row] = field(default_factory=list)
    replay_line: str | None = None
    attached: list[str] = field(default_factory=list)  # the suffixes of files that have not been announced yet
    is_written: bool = False
    replaces: Path | None = None  # the stem of files to remove once its own are there


class Reports:
    """The reports of one run. `command` is how the script was started, under `nantrace run`."""

    def __init__(self, folder: Folder | None, log: logging.Logger, command: str | None, history: HistoryWriter) -> None:
        self.folder, self.log, self.command, self._history = folder, log, command, history
        self.latest: Incident | None = None  # of an inf or NaN: the last that was reported or repeated
        self.is_rescuing = False
        self._kept: dict[Incident, _Published] = {}
        self._first_of_kind: dict[Any, Incident] = {}
        self._news: list[Report] = []
        self._repeats: Counter[int | None] = Counter()  # by the step of the report that they repeat

    @property
    def all(self) -> list[Report]:
        return [kept.report for kept in self._kept.values()]

    @property
    def failures(self) -> list[Report]:
        """Returns the reports of an inf or NaN."""
        return [report for report in self.all if report.status == "non_finite"]

    def __len__(self) -> int:
        return len(self._kept)

    def __contains__(self, incident: Incident) -> bool:
        return incident in self._kept

    def report_on(self, incident: Incident) -> Report:
        kept = self._kept.get(incident)
        return report_of(describe_incident(incident, self.command)) if kept is None else kept.report

    def add(
        self, incident: Incident, attachments: Attachments, is_last: bool = False, awaits_a_fix: bool = False
    ) -> Incident:
        """Keeps the incident if it is news, or if the run is stopped at it: `is_last`.

        Its data is written at once, and its pictures at the next `flush`. Returns it, or its twin of the same step.
        """
        diagnosis = describe_incident(incident, self.command)
        kind = _kind_of(diagnosis)
        known = self._first_of_kind.get(kind)
        if is_last and known is not None and known.step == incident.step:
            return known
        if not is_last and not (known is None and self._has_space_for(diagnosis)):
            self.latest = known or self.latest
            self.count_repeat()
            return incident
        kept = self._kept[incident] = _Published(incident, report_of(diagnosis), self._reserve(incident))
        self._first_of_kind[kind] = incident
        self._publish(kept, attachments, awaits_a_fix)
        if diagnosis.status == "non_finite":
            self.latest = incident
            self._replace_the_warning_of(kept)
        self._news.append(kept.report)
        return incident

    def _has_space_for(self, diagnosis: Diagnosis) -> bool:
        is_consequence = diagnosis.origin is not None and diagnosis.origin.phase == "parameter" and bool(self.failures)
        return not is_consequence and sum(report.status == diagnosis.status for report in self.all) < MAX_REPORTS

    def _publish(self, kept: _Published, attachments: Attachments, awaits_a_fix: bool) -> None:
        if kept.stem is not None:
            kept.attached += self._write(kept.stem, ".batch.pt", attachments.batch)
        diagnosis = kept.report._diagnosis
        # A guess would be pasted before the proof had come.
        kept.logged = [
            row for row in verdict_rows(diagnosis) if not self._may_be_replaced(row, diagnosis, awaits_a_fix)
        ]
        opening = "" if diagnosis.call is None else "nantrace: "  # "Call 4" alone could come from any library
        self.log.error("%s%s", opening, for_the_console(whole_text(diagnosis, kept.logged)))
        if kept.stem is not None and awaits_a_fix:
            self._write(kept.stem, ".json", kept.report.save)
        page = None if kept.stem is None else f"{kept.stem.name}.html"
        self._history.add_mark(Mark(kept.incident.step, "report", diagnosis.headline, page))
        if diagnosis.origin is not None and diagnosis.call is None:
            self._history.add_peaks_of_a_failure(kept.incident.step, diagnosis.modules)

    def _may_be_replaced(self, row: Row, diagnosis: Diagnosis, awaits_a_fix: bool) -> bool:
        """Returns whether the row should wait for the search or the rescue, since a logged row cannot be taken back."""
        if row.label == "scale":
            return self.is_rescuing
        origin = diagnosis.origin
        is_in_a_derivative = origin is not None and origin.phase == "backward" and origin.cause in UNDEFINED
        return awaits_a_fix and (row.is_unproven or (row.label == "values" and is_in_a_derivative))

    def can_take_a_snapshot(self, incident: Incident) -> bool:
        kept = self._kept.get(incident)
        return bool(kept and kept.stem and not kept.replay_line and _file(kept.stem, ".batch.pt").exists())

    def add_snapshot(self, incident: Incident, snapshot: Snapshot) -> None:
        """Saves a snapshot for the incident.

        The report is written first, so that a full disk costs only the snapshot.
        """
        kept = self._kept[incident]
        assert kept.stem is not None
        for suffix in _SUFFIXES:
            self._write(kept.stem, suffix, kept.report.save)
        if written := self._write(kept.stem, ".snapshot.pt", snapshot.write):
            kept.attached += written
            kept.replay_line = replay_line(f"{kept.stem}.json", snapshot.function, snapshot.models)
            self._word(kept)
            news = [row for row in verdict_rows(kept.report._diagnosis) if row.label == "replay"]
            kept.logged += news  # only that row, since the search for a fix may be still to come
            self.log.error("%s", for_the_console(rows_as_text(news)))

    def _replace_the_warning_of(self, failure: _Published) -> None:
        """Removes the episode's "diverging" report, if the failure's report has a chart that goes back as far."""
        began, history = failure.report.onset, failure.incident.history
        if began is None or not history or history[0].step > began.step:
            return
        for earlier in list(self._kept.values()):
            if earlier.report.status == "diverging" and earlier.report.onset == began:
                del self._kept[earlier.incident]
                self.log.warning("This report replaces the report on step %s.", earlier.incident.step)
                failure.replaces = earlier.stem

    def reword(self, incident: Incident, at_step: int | None = None) -> None:
        """Takes in the facts that have been added since. Only new rows are logged, under `at_step` if that is later."""
        if (kept := self._kept.get(incident)) is None:
            return
        self._word(kept)
        news = [row for row in verdict_rows(kept.report._diagnosis) if row not in kept.logged]
        kept.logged += news
        if news:
            is_later = at_step is not None and at_step != incident.step
            opening = f"Step {at_step}, an update to the report on step {incident.step}:\n" if is_later else ""
            self.log.error("%s%s", opening, for_the_console(rows_as_text(news)))

    def _word(self, kept: _Published) -> None:
        kept.report._source = describe_incident(kept.incident, self.command, kept.replay_line)
        vars(kept.report).pop("_drawing", None)
        kept.is_written = False

    def add_rescue(self, incident: Incident, action: RescueAction, step: int) -> None:
        """Adds what a rescue did at that step to a report. With no report for it, that is logged all the same."""
        text = plain(rescue.describe_action(action).text)
        self._history.add_mark(Mark(step, "rescue", text), action.modules if isinstance(action, FixApplied) else None)
        if incident in self._kept:
            incident.rescue.append(action)
            if action in (Rescued.DROPPED, Rescued.UNDONE):
                incident.history = tuple(
                    replace(each, skipped=True) if each.step == step else each for each in incident.history
                )
            self.reword(incident, step)
        else:
            self.log.warning("Step %s: %s", step, for_the_console(printable(text)))

    def first_like(self, incident: Incident) -> Incident:
        """Returns the reported incident that this one repeats, or else this incident."""
        if incident in self._kept:
            return incident
        return self._first_of_kind.get(_kind_of(describe_incident(incident, self.command)), incident)

    def take_news(self) -> list[Report]:
        """Returns the reports since the last call."""
        news, self._news = self._news, []
        return news

    def flush(self) -> None:
        for kept in self._kept.values():
            if not kept.is_written and kept.stem is not None:
                kept.is_written = True
                self._write_all(kept, kept.stem)

    def _write_all(self, kept: _Published, stem: Path) -> None:
        written = [each for suffix in _SUFFIXES for each in self._write(stem, suffix, kept.report.save)]
        json = _file(stem, ".json")
        if ".json" not in written and json.is_file() and not json.stat().st_size:
            json.unlink()
        if written + kept.attached:
            self.log.warning("Wrote %s{%s}", stem, ",".join(written + kept.attached))
        if ".json" in written and kept.replaces is not None:
            for suffix in _SUFFIXES:
                with suppress(OSError):
                    _file(kept.replaces, suffix).unlink()
        kept.attached, kept.replaces = [], None

    def count_repeat(self) -> None:
        if self.latest is not None and self.latest.call is not None:  # the run's last line counts the failed calls
            return
        step = self.latest.step if self.latest else None
        self._repeats[step] += 1
        if is_power_of_two(self._repeats[step]):  # so that the log stays short
            self._log_repeats(step)

    def _log_repeats(self, step: int | None) -> None:
        count = self._repeats[step]
        self.log.warning(
            "Since step %s, %s failed in the same way or as a result.",
            step,
            f"{count:,} more {'step has' if count == 1 else 'steps have'}",
        )

    def close(self) -> None:
        self.flush()
        for step, count in self._repeats.items():
            if not is_power_of_two(count):
                self._log_repeats(step)

    def _reserve(self, incident: Incident) -> Path | None:
        if self.folder is None:
            return None
        try:
            return self.folder.reserve(incident.step, incident.rank)
        except (OSError, ValueError) as error:
            self.log.warning("Could not use the folder %s (%s), so the report was not saved.", self.folder.path, error)
            return None

    def _write(self, stem: Path, suffix: str, write: Writer | None) -> list[str]:
        """Returns the suffix, if the file was written. A full disk must not end the run."""
        if write is None:
            return []
        path = _file(stem, suffix)
        with Attempt() as attempt:
            if dropped := write(path):
                self.log.warning(
                    "%s omits these objects, which are not plain data: %s", path, ", ".join(sorted(dropped))
                )
            return [suffix]
        self.log.warning("Could not write %s (%s).", path, attempt.reason)
        return []


def _file(stem: Path, suffix: str) -> Path:
    return stem.with_name(stem.name + suffix)


def _kind_of(diagnosis: Diagnosis) -> Any:
    """Returns a key that is equal for two reports that say the same thing."""
    if diagnosis.status != "non_finite":
        return diagnosis.status, diagnosis.step
    origin = diagnosis.origin
    if origin is None:
        return None
    if origin.cause == "overflow" and onset.is_runaway(diagnosis.onset):
        return diagnosis.onset  # values that run away overflow in one place after another
    return (origin.phase, origin.module, origin.op, origin.cause, origin.file, origin.line)
