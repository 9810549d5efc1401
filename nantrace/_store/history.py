"""Writes a run's history as it goes, and keeps its page up to date."""

import logging
import math
import os
import threading
import time
import weakref
from collections import deque
from pathlib import Path
from typing import IO, Protocol

from .._data import signals
from .._data.diagnosis import Module, Range, is_bad, peak_of
from .._data.failures import Attempt
from .._data.history import LayerHistory, Mark, RunHistory
from .._data.metrics import LayerPeaks, StepMetrics
from .._data.record import Flow
from .._data.storage import write_atomically
from .._policy import Budget
from .._render import run_to_html
from .folder import PAGE, Folder
from .history_format import (
    HistoryReader,
    ModuleKey,
    checksum_text,
    header_line,
    line_of,
    peaks_lines,
    read_histories,
    step_line,
)

_ALL_STEPS = 20_000  # up to here each step has a line; up to twice that, every second one; and so on
_SPIKE = 2  # a loss or a peak that is this many times the last one in the file is always written
_LAYER_ROWS = 40  # the gap between two rows of the layers' peaks is at least the step's number over this
_RECENT_ROWS = 32  # of those, that a report shows
_MOST_NODES = 5000  # of the dataflow
_BATCH, _WRITE_EVERY, _DRAW_EVERY = 100, 2.0, 15.0  # steps; seconds
_RANKS_THAT_DRAW = 8  # when they end. During the run, only the first does.


class Board(Protocol):
    """Another destination for the history, such as TensorBoard."""

    def add_step(self, step: StepMetrics) -> None: ...

    def add_peaks(self, step: int, peaks: list[LayerPeaks]) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class HistoryWriter:
    """Writes one process's history. With no folder, it keeps the lines in memory if `keeps_lines`, or drops them."""

    def __init__(self, folder: Folder | None, log: logging.Logger, keeps_lines: bool = False) -> None:
        self.folder, self._log = folder, log
        self.board: Board | None = None
        self.has_begun, self._process = False, os.getpid()
        self._rank: int | None = None
        self._file: IO[bytes] | None = None
        self._keeps_lines = keeps_lines
        self._lines: list[str] = []  # that are not in a file
        self._lock = threading.RLock()
        self._steps: list[StepMetrics] = []  # that have no line yet
        self._without_a_line: StepMetrics | None = None  # the last step, if it has got no line
        self._checksums: list[str] = []  # of the steps since the last line
        self._usual_loss = 0.0  # of the last step whose line was due
        self._modules: dict[ModuleKey, int] = {}
        self._recent: deque[tuple[int, list[LayerPeaks]]] = deque(maxlen=_RECENT_ROWS)
        self._last_peaks = (-math.inf, 0.0)  # the step and the highest peak of the last row that was written
        self._has_flow = False
        self._written = self._drawn = time.monotonic()
        self._drawing = Budget()

    @property
    def is_open(self) -> bool:
        """Returns whether this process began the history. A forked child must not write what its parent will."""
        return self.has_begun and self._process == os.getpid()

    def begin(self, rank: int | None, resumed: IO[bytes] | None = None) -> None:
        """Opens the history at the first step. `resumed` is the file to continue, open and locked."""
        self.has_begun, self._rank, self._file = True, rank, resumed
        if resumed is None:
            self._lines.insert(0, header_line(rank))
            with Attempt() as attempt:
                self._file = self.folder.create_history(rank) if self.folder else None
            self._warn_if_failed(attempt)
        if self._file is not None:
            weakref.finalize(self, self._file.close)
        self._written = -math.inf

    def add_step(self, step: StepMetrics) -> None:
        """Queues a step. Its line is written only after it is over, because a rescue may still drop it."""
        with self._lock:
            if len(self._steps) >= _BATCH or time.monotonic() > self._written + _WRITE_EVERY:
                self._take_steps()
                self._write()
                self._draw_if_due()
            self._steps.append(step)

    def add_peaks(self, step: int, peaks: list[LayerPeaks]) -> None:
        with self._lock, signals.held_back():  # a row cannot be read without the line that lists its modules
            self._recent.append((step, peaks))
            highest = max((each.activation for each in peaks), default=0.0)
            last_step, last_highest = self._last_peaks
            if step - last_step >= step / _LAYER_ROWS or _SPIKE * last_highest < highest < math.inf:
                self._last_peaks = step, max(highest, last_highest)
                self._lines += peaks_lines(step, peaks, self._modules)
            if self.board is not None:
                self.board.add_peaks(step, peaks)

    def add_peaks_of_a_failure(self, step: int, modules: tuple[Module, ...]) -> None:
        """Adds the layers' peaks from a report, unless that step has been sampled."""
        peaks = []
        for module in modules:
            output, gradient = module.layer.activation, module.layer.gradient
            if output is not None:
                of_gradient = None if gradient is None else _peak_in(gradient)
                peaks.append(LayerPeaks(module.name, module.type, output.dtype, _peak_in(output), of_gradient))
        if peaks and self.is_open and step > self._last_peaks[0]:
            with self._lock, signals.held_back():
                self._last_peaks = step, self._last_peaks[1]
                self._lines += peaks_lines(step, peaks, self._modules)

    def add_flow(self, flow: Flow) -> None:
        """Records the model's data flow. Only the first one is kept."""
        if flow and not self._has_flow and len(flow) <= _MOST_NODES:
            self._has_flow = True
            self._lines.append(line_of(flow=flow))

    def add_mark(self, mark: Mark, fp32_modules: list[str] | None = None) -> None:
        fixed = {"fp32_modules": fp32_modules} if fp32_modules else {}
        with self._lock:
            self._lines.append(line_of(mark=mark.kind, step=mark.step, text=mark.text, page=mark.page, **fixed))
            self._write()

    def add_checkpoint(self, next_step: int, checksums: dict[int, int]) -> None:
        """Writes all that a job needs to resume from the weights as they are now. `checksums` are by optimizer."""
        with self._lock:
            self._take_steps()
            if self._without_a_line is not None:
                self._add_line(self._without_a_line)
            if checksums:
                texts = [(optimizer, checksum_text(checksum)) for optimizer, checksum in checksums.items()]
                self._lines.append(line_of(weights=next_step, checksums=texts))
            self._write()

    def _take_steps(self) -> None:
        steps, self._steps = self._steps, []
        for step in steps:
            self._checksums.append(checksum_text(step.checksum))
            is_due = step.step % (1 + step.step // _ALL_STEPS) == 0
            is_a_spike = self._usual_loss > 0 and not abs(step.loss) <= _SPIKE * self._usual_loss
            if is_due and math.isfinite(step.loss):
                self._usual_loss = abs(step.loss)
            if is_due or is_a_spike or step.skipped:
                self._add_line(step)
            else:
                self._without_a_line = step
            if self.board is not None:
                self.board.add_step(step)

    def _add_line(self, step: StepMetrics) -> None:
        self._lines.append(step_line(step, "".join(self._checksums)))
        self._checksums, self._without_a_line = [], None

    def _write(self) -> None:
        self._written = time.monotonic()
        if self._file is not None:
            with signals.held_back(), Attempt() as attempt:  # half a batch would damage the file
                text, self._lines = "".join(self._lines).encode(), []
                if self._file.write(text) != len(text):
                    raise OSError("the disk is full")
            self._warn_if_failed(attempt)
        elif self.has_begun and not self._keeps_lines:
            self._lines = []
        if self.board is not None:
            self.board.flush()

    def _warn_if_failed(self, attempt: Attempt) -> None:
        if attempt.kind and self.folder is not None:
            self._log.warning("Could not write the run's history to %s (%s).", self.folder.path, attempt.reason)
            self._file = None

    def recent_layers(self) -> tuple[LayerHistory, ...]:
        modules: dict[ModuleKey, int] = {}
        lines = [line for step, peaks in list(self._recent) for line in peaks_lines(step, peaks, modules)]
        return HistoryReader().read(lines).history().layers

    def histories(self) -> list[RunHistory]:
        """Returns the history of each process that writes to the folder, or else of this process."""
        with self._lock:
            self._take_steps()
            self._write()
            if self._file is not None and self.folder is not None:
                return read_histories(self.folder.path)
            return [HistoryReader().read(self._lines).history()]

    def _draw_if_due(self) -> None:
        now = time.monotonic()
        if self._file is not None and not self._rank and now > self._drawn + _DRAW_EVERY and self._drawing.is_due():
            assert self.folder is not None
            draw_page(self.folder.path)
            self._drawn = time.monotonic()
            self._drawing.spend(self._drawn - now)

    def close(self, summary: str) -> None:
        """Writes the summary and closes the history. Call `add_checkpoint` first."""
        with self._lock:
            self._lines.append(line_of(summary=summary))
            self._write()
            if self.board is not None:
                self.board.close()
                self.board = None

    def draw_last_page(self) -> Path | None:
        """Returns the page, if it was written."""
        if self._file is None or self.folder is None or (self._rank or 0) >= _RANKS_THAT_DRAW:
            return None
        return draw_page(self.folder.path)

    def release(self) -> None:
        """Closes the file, so that another job can resume it."""
        file, self._file = self._file, None
        if file is not None:
            file.close()


def _peak_in(values: Range) -> float:
    return math.inf if is_bad(values) else peak_of(values) or 0.0


def draw_page(folder: Path) -> Path | None:
    """Returns the page. None if the folder has no history, or cannot be written to."""
    with Attempt():
        if histories := read_histories(folder):
            content = run_to_html(histories).encode()
            write_atomically(folder / PAGE, lambda file: file.write(content))
            return folder / PAGE
    return None
