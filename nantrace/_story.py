"""Summarizes a folder of reports: what happened in order, and the report in which the problem began."""

import sys
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from ._data.formats import printable
from ._data.verdict import plain
from ._history import Run, load_run
from ._report import Report, load
from ._store import history_files

_PHASES = ("parameter", "input", "forward", "backward", "optimizer")


class Story(NamedTuple):
    lines: list[str]
    first: Report | Run  # to be printed whole, under the lines. It is the run, if that has no report.


class _When(NamedTuple):
    step: int
    is_received: bool  # from another rank
    phase: int


def story_of(folder: Path) -> Story:
    reports = _reports_in(folder)
    if not reports:
        return Story(["The run has no report."], load_run(folder))
    opening, name = _where_it_began(reports)
    if len({report.step for report in reports.values()}) < 2:
        return Story([opening], reports[name])
    return Story([f"The run's {len(reports)} reports, in order:", *_events(reports), "", opening], reports[name])


def _reports_in(folder: Path) -> dict[str, Report]:
    """Returns the folder's reports by file name, the earliest first."""
    reports = {}
    for path in sorted(path for path in folder.iterdir() if path.suffix.lower() == ".json"):
        try:
            reports[path.name] = load(path)
        except (OSError, ValueError) as error:
            print(f"nantrace: skipped a file: {error}", file=sys.stderr)
    if not reports and not history_files(folder):
        raise ValueError(f"There is no report in {str(folder)!r}. Save each rank's there, as .json.")
    return dict(sorted(reports.items(), key=lambda item: _when(item[1])))


def _when(report: Report) -> _When:
    origin = report.origin
    if origin is None or origin.phase not in _PHASES:
        return _When(report.step or 0, False, len(_PHASES))
    return _When(report.step or 0, origin.cause == "other_rank", _PHASES.index(origin.phase))


def _where_it_began(reports: dict[str, Report]) -> tuple[str, str]:
    """Returns a sentence about where the problem began, and the name of that report."""
    telling = {name: report for name, report in reports.items() if report.origin or report.onset}
    if not telling:
        name = min(reports, key=lambda name: reports[name].status == "healthy")
        return f"None of the {len(reports)} reports has an origin. This is {name}:", name
    name, first = next(iter(telling.items()))
    if _when(first).is_received:
        return (
            "All of these ranks only received the inf or NaN: the report of the rank where it began is missing.",
            name,
        )
    if ranks := _ranks([report for report in telling.values() if _when(report) == _when(first)]):
        stage = "" if first._diagnosis.stage is None else f", in stage {first._diagnosis.stage} of the pipeline"
        return f"It began on {ranks}{stage}. This is {name}:", name
    if len(reports) == 1:
        return f"This is {name}:", name
    return f"The earliest is {name}:", name


def _events(reports: dict[str, Report]) -> list[str]:
    """Ranks that tell the same share their lines."""
    lines = []
    for (step, told), group in groupby(reports.values(), key=lambda report: (report.step, _in_short(report))):
        places = [] if step is None else [f"step {step:,}"]
        if ranks := _ranks(list(group)):
            places.append(ranks)
        headline, *details = told
        lines.append(f"  {', '.join(places)}: {headline}" if places else f"  {headline}")
        lines += [f"      {line}" for line in details]
    return list(map(printable, lines))


def _in_short(report: Report) -> list[str]:
    diagnosis, fix = report._diagnosis, report.fix
    lines = [diagnosis.headline]
    lines += [f"It ended with: {plain(row.text)}" for row in diagnosis.verdict if row.label == "ended"]
    if fix is not None and fix.verified:
        lines.append("A fix was verified.")
    return lines + [plain(row.text) for row in diagnosis.verdict if row.label == "rescue"]


def _ranks(reports: list[Report]) -> str:
    ranks = sorted({report.rank for report in reports if report.rank is not None})
    if not ranks:
        return ""
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, ranks))}"
