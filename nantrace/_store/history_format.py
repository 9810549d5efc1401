"""Reads and writes the history file, which is append-only JSON Lines. `docs/format.md` describes it."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .._data.history import LayerHistory, LayerRow, Mark, RunHistory, StepRow
from .._data.metrics import LayerPeaks, StepMetrics
from .._data.record import Flow

FORMAT, VERSION = "nantrace-history", 1
FILE_NAME = re.compile(r"run(?:-rank(\d+))?(?:-(\d+))?\.jsonl")
MAX_BYTES = 256 << 20
_DIGITS = 8  # of a checksum
_NO_CHECKSUM = "-" * _DIGITS
_REPORT_PAGE = re.compile(r"step-[-\w]+\.html")
ModuleKey = tuple[str, str, str]  # its name, its class and the dtype of its outputs


class StoredStep(NamedTuple):
    row: StepRow
    optimizer: int  # counted in the order of their first steps
    with_state: int  # how many parameters it has state for


class ResumePoint(NamedTuple):
    """A step that began with certain weights, and the optimizer that holds them."""

    step: int
    optimizer: int


def line_of(**record: Any) -> str:
    return json.dumps(record, separators=(",", ":"), allow_nan=False) + "\n"


def header_line(rank: int | None) -> str:
    return line_of(format=FORMAT, version=VERSION, rank=rank)


def checksum_text(checksum: int | None) -> str:
    return _NO_CHECKSUM if checksum is None else f"{checksum:08x}"


def step_line(step: StepMetrics, checksums: str) -> str:
    """Returns a step's line. `checksums` covers the steps since the last line, and ends with this step's."""
    loss, rate, scale = _number(step.loss), _number(max(step.rates, default=None)), _number(step.scale, 17)
    return f'[{step.step},{loss},{rate},{scale},{int(step.skipped)},{step.optimizer},{step.with_state},"{checksums}"]\n'


def _number(value: float | None, digits: int = 6) -> str:
    return f"{value:.{digits}g}" if value is not None and math.isfinite(value) else "null"


def peaks_lines(step: int, peaks: list[LayerPeaks], known: dict[ModuleKey, int]) -> list[str]:
    """Adds the modules that are new to `known`, which gives each its place in the lists."""
    new = [key for each in peaks if (key := (each.name, each.type, each.dtype)) not in known]
    for key in new:
        known[key] = len(known)
    activations: list[float | str | None] = [None] * len(known)
    gradients = list(activations)
    for each in peaks:
        at = known[each.name, each.type, each.dtype]
        activations[at], gradients[at] = _peak(each.activation), _peak(each.gradient)
    lines = [line_of(modules=new)] if new else []
    return [*lines, line_of(peaks=step, activations=activations, gradients=gradients)]


def _peak(value: float | None) -> float | str | None:
    if value is None:
        return None
    return float(f"{value:.4g}") if math.isfinite(value) else "inf"


class HistoryReader:
    """Reads the records of one file, in order."""

    def __init__(self) -> None:
        self.rank: int | None = None
        self.steps: list[StoredStep] = []
        self.applied: list[str] = []  # the modules that a rescue has kept in fp32
        self._checksums: list[tuple[ResumePoint, str]] = []  # of the steps up to that place
        self._modules: list[ModuleKey] = []
        self._layers: dict[str, tuple[ModuleKey, list[LayerRow]]] = {}
        self._flow: Flow = ()
        self._marks: list[Mark] = []
        self._summary = ""

    def read(self, lines: Iterable[str | bytes]) -> "HistoryReader":
        """Raises ValueError, with the number of the line, if one is damaged."""
        for number, line in enumerate(lines, 1):
            try:
                self._take(json.loads(line))
            except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
                raise ValueError(f"line {number:,} cannot be read") from None
        return self

    def _take(self, record: Any) -> None:
        if isinstance(record, list):
            self._take_step(*record)
        elif "format" in record:
            self.rank = None if record["rank"] is None else int(record["rank"])
        elif "modules" in record:
            self._modules += [(str(name), str(kind), str(dtype)) for name, kind, dtype in record["modules"]]
        elif "peaks" in record:
            self._take_peaks(int(record["peaks"]), record["activations"], record["gradients"])
        elif "weights" in record:
            step = int(record["weights"])
            self._checksums += [
                (ResumePoint(step, int(optimizer)), str(text)) for optimizer, text in record["checksums"]
            ]
        elif "flow" in record:
            self._take_flow(record["flow"])
        elif "mark" in record:
            self._take_mark(record)
        elif "summary" in record:
            self._summary = str(record["summary"])

    def _take_step(self, step: int, *values: Any) -> None:
        loss, rate, scale, skipped, optimizer, with_state, checksums = values
        row = StepRow(int(step), _finite(loss), _finite(rate), _finite(scale), bool(skipped))
        self.steps.append(StoredStep(row, int(optimizer), int(with_state)))
        self._checksums.append((ResumePoint(row.step, int(optimizer)), str(checksums)))

    def _take_peaks(self, step: int, activations: list[Any], gradients: list[Any]) -> None:
        for key, activation, gradient in zip(self._modules, activations, gradients, strict=True):
            if activation is not None:
                non_finite = "activation" if activation == "inf" else "gradient" if gradient == "inf" else ""
                _, rows = self._layers.get(key[0], (key, []))
                rows.append(LayerRow(step, _finite(activation), _finite(gradient), non_finite))
                self._layers[key[0]] = key, rows

    def _take_flow(self, nodes: list[Any]) -> None:
        self._flow = tuple((None if name is None else str(name), tuple(map(int, fed))) for name, fed in nodes)
        if not all(0 <= source < at for at, (_, sources) in enumerate(self._flow) for source in sources):
            raise ValueError

    def _take_mark(self, record: dict[str, Any]) -> None:
        page = record.get("page")
        is_a_page = page is not None and _REPORT_PAGE.fullmatch(page)  # it becomes a link
        mark = Mark(int(record["step"]), str(record["mark"]), str(record["text"]), page if is_a_page else None)
        self._marks.append(mark)
        self.applied += map(str, record.get("fp32_modules", ()))
        if mark.kind == "restart":
            self.go_back_to(mark.step)

    def go_back_to(self, step: int) -> None:
        """Forgets that step and the later ones, which a resumed job runs again."""
        self.steps = [each for each in self.steps if each.row.step < step]
        for _, rows in self._layers.values():
            rows[:] = [row for row in rows if row.step < step]
        self._modules, self._summary = [], ""

    def places_of(self, checksum: int) -> list[ResumePoint]:
        """Returns the steps that began with these weights, in the order in which they were run."""
        wanted, places = checksum_text(checksum), []
        for last, text in self._checksums:
            if wanted in text:
                each = [text[at : at + _DIGITS] for at in range(0, len(text), _DIGITS)]
                first = last.step + 1 - len(each)
                places += [last._replace(step=step) for step, one in enumerate(each, first) if one == wanted]
        return places

    def history(self, folder: Path | None = None) -> RunHistory:
        """Returns the history that was read. It drops the mark of a report that was replaced and is not in `folder`."""
        layers = tuple(LayerHistory(*key, tuple(rows)) for key, rows in self._layers.values() if rows)
        marks = [mark for mark in self._marks if not (folder and mark.page and _is_gone(folder / mark.page))]
        steps = tuple(each.row for each in self.steps)
        return RunHistory(self.rank, steps, layers, self._flow, tuple(marks), self._summary)


def _is_gone(page: Path) -> bool:
    return not page.with_suffix(".json").exists()


def _finite(value: Any) -> float | None:
    return None if value is None or not math.isfinite(number := float(value)) else number


def read_history(path: Path) -> HistoryReader:
    """Raises ValueError for a file that is damaged, too large, from a later release, or no history."""
    name = repr(str(path))
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{name} is too large: the limit for a history is {MAX_BYTES >> 20} MiB.")
    *lines, last = path.read_bytes().split(b"\n")  # a last line with no end is still being written, or was cut off
    if not lines and not last:
        return HistoryReader()
    _check_header(lines[0] if lines else last, name)
    try:
        return HistoryReader().read(line for line in lines if line.strip())
    except ValueError as error:
        raise ValueError(f"{name} is damaged: {error}. Copy the file again, or delete that line.") from None


def _check_header(line: bytes, name: str) -> None:
    try:
        header = json.loads(line[:1024])
    except ValueError:
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT or type(header.get("version")) is not int:
        raise ValueError(f"{name} is not a nantrace history. Give the folder that `nantrace run` wrote to.")
    if header["version"] > VERSION:
        raise ValueError(
            f"{name} has format version {header['version']}, newer than the version {VERSION} that this nantrace "
            "reads. Upgrade nantrace."
        )


def history_files(folder: Path) -> list[Path]:
    """Returns the folder's history files, sorted by rank and then by process."""
    found = [(match, path) for path in folder.iterdir() if (match := FILE_NAME.fullmatch(path.name))]
    return [path for _, path in sorted(found, key=lambda each: (int(each[0][1] or -1), int(each[0][2] or 1)))]


def read_histories(folder: Path) -> list[RunHistory]:
    return [read_history(path).history(folder) for path in history_files(folder)]
