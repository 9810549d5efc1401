"""Defines the public view of a run's history: `Run` and `load_run`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from ._data.formats import for_the_console, printable
from ._data.history import LayerRow, RunHistory, StepRow
from ._render import run_to_html, run_to_mimebundle, run_to_svg
from ._report import Report, load, save_by_suffix
from ._store import read_histories, report_files


class RunContents(NamedTuple):
    histories: list[RunHistory]  # one for each rank
    reports: list[Report]


class Run:
    """The history of a run. Print it, show it in a notebook, or `save` it.

    `load_run` and `with nantrace.run()` give one. With several ranks, `steps` and `layers` are the first rank's, and
    the pictures show them all.

    Example:
        >>> import nantrace, torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 1))
        >>> optimizer = torch.optim.SGD(model.parameters(), 0.1)
        >>> with nantrace.run() as run:
        ...     for _ in range(3):
        ...         model(torch.ones(2, 4)).mean().backward()
        ...         optimizer.step()
        >>> [row.rate for row in run.steps], list(run.layers), run.reports
        ([0.1, 0.1, 0.1], ['', '0'], [])
    """

    def __init__(self) -> None:
        self._contents: Callable[[], RunContents] = lambda: RunContents([], [])

    @property
    def _first(self) -> RunHistory:
        return next(iter(self._contents().histories), RunHistory())

    @property
    def steps(self) -> tuple[StepRow, ...]:
        """Rows with `step`, `loss`, `rate`, `scale` and `skipped`. After 20,000 steps, only some steps have one."""
        return self._first.steps

    @property
    def layers(self) -> Mapping[str, tuple[LayerRow, ...]]:
        """The peaks of each module's outputs, by name, as rows with `step`, `activation` and `gradient`."""
        return MappingProxyType({layer.name: layer.rows for layer in self._first.layers})

    @property
    def reports(self) -> list[Report]:
        """The run's reports, in the order of their steps."""
        return list(self._contents().reports)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page to explore (.html), or a picture (.svg).

        Args:
            path: The file, in a folder that exists. Its suffix picks the format.

        Raises:
            ValueError: The suffix is neither of these.
            OSError: The file cannot be written. Any earlier one is left as it was.

        Example:
            >>> import nantrace, pathlib, tempfile, torch
            >>> with nantrace.run() as run:
            ...     torch.nn.Linear(4, 1)(torch.ones(4)).backward()
            >>> run.save(path := pathlib.Path(tempfile.mkdtemp(), "run.svg"))
            >>> path.exists()
            True
        """
        histories = self._contents().histories
        save_by_suffix(path, {".svg": lambda: run_to_svg(histories), ".html": lambda: run_to_html(histories)})

    def __repr__(self) -> str:
        history = self._first
        if history.summary:
            return for_the_console("\n".join(map(printable, history.summary.splitlines())))
        if not history.steps:
            return "The run has not completed a step."
        return f"The run has reached step {history.steps[-1].step:,}. It is still running, or it was killed."

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        return {"text/plain": repr(self), **run_to_mimebundle(self._contents().histories)}


def run_of(contents: Callable[[], RunContents]) -> Run:
    run = Run()
    run._contents = contents
    return run


def load_run(folder: str | os.PathLike[str]) -> Run:
    """Read the run in a folder as it is now, even while it is still running. It needs no torch.

    Args:
        folder: The folder that `nantrace run`, `nantrace.run` or `watch` wrote to.

    Returns:
        The run, with its reports.

    Raises:
        FileNotFoundError: There is no such folder, or it has no history.
        ValueError: A file is damaged, too large, from a later release, or not nantrace's.

    Example:
        >>> import nantrace, tempfile, torch
        >>> folder = tempfile.mkdtemp()
        >>> with nantrace.run(folder):
        ...     torch.nn.Linear(4, 1)(torch.ones(4)).backward()
        >>> [row.step for row in nantrace.load_run(folder).steps]
        [0]
    """
    path = Path(folder).expanduser()
    if not path.is_dir():
        what = "is a file" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{str(path)!r} {what}. Give the folder that `nantrace run` wrote to.")
    if not (histories := read_histories(path)):
        raise FileNotFoundError(
            f"There is no run.jsonl in {str(path)!r}. Give the folder of a run that has made at least one step."
        )
    contents = RunContents(histories, [load(file) for file in report_files(path)])
    return run_of(lambda: contents)
