"""Defines the public view of a diagnosis: `Report`, `load`, and the error that carries a report."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from ._analysis import build_graph
from ._data import storage, version_1
from ._data.diagnosis import Diagnosis, Fix, Layer, Onset, Origin, StepWarning
from ._data.formats import for_the_console
from ._render import Drawing, to_html, to_mimebundle, to_svg, to_text

if TYPE_CHECKING:
    import networkx


class Report:
    """What a traced step did. Print it, show it in a notebook, or `save` it.

    `trace`, `compare`, `watch` and `load` give one. Its properties raise RuntimeError until its block has ended.
    Later releases may add values of `status`, `Origin.cause`, `Layer.risk` and `StepWarning.kind`.

    Example:
        >>> import nantrace, torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
        >>> with nantrace.trace(model) as report:
        ...     model(torch.ones(2, 4)).mean().backward()
        >>> report.status, report.origin, list(report.layers)
        ('healthy', None, ['', '0', '1'])
    """

    _all_finite = False

    def __init__(self) -> None:
        self._source: Diagnosis | Callable[[], Diagnosis] | None = None

    @property
    def _diagnosis(self) -> Diagnosis:
        if self._source is None:
            raise RuntimeError(
                "The report is not ready, because its `with nantrace.trace(...)` block has not ended. "
                "Read it after the block."
            )
        if callable(self._source):
            self._source = self._source()
        return self._source

    @property
    def status(self) -> str:
        """The verdict in a word.

        "healthy": no inf or NaN did harm.
        "non_finite": one did, and `origin` says where it was born.
        "incomplete": no harm was seen, but neither was the whole step. The printed report says why.
        "imprecise": from `compare`. The step is finite, but rounding does harm.
        "diverging": from `run` and `watch`. All is finite, but the run is going wrong, and `onset` says since when.
        """
        return self._diagnosis.status

    @property
    def origin(self) -> Origin | None:
        """Where the earliest harmful inf or NaN was born, or where precision was lost; None if there was no harm."""
        return None if self._all_finite else self._diagnosis.origin

    @property
    def warnings(self) -> list[StepWarning]:
        """Things that are wrong although the step may be finite."""
        return list(self._diagnosis.warnings)

    @property
    def max_loss_scale(self) -> float | None:
        """The largest power of two at which this step's gradients would fit; None if that is unknown."""
        return self._diagnosis.max_loss_scale

    @property
    def error(self) -> float | None:
        """From `compare`: the relative L2 error of the whole gradient, against the same step in fp32."""
        return self._diagnosis.error

    @property
    def fix(self) -> Fix | None:
        """From `run`, `watch` and `compare`: the fix that reruns of the step found, as `find_fix` returns it.

        It is None if there was nothing to fix, or the step could not be rerun, as when the optimizer made the inf.
        """
        return self._diagnosis.fix

    @property
    def onset(self) -> Onset | None:
        """From `run` and `watch`: when and why the run began to go wrong, if its history shows that."""
        return self._diagnosis.onset

    @property
    def rank(self) -> int | None:
        """The process's rank, in a distributed job."""
        return self._diagnosis.rank

    @property
    def step(self) -> int | None:
        """For a report from `run` or `watch`, how many optimizer steps were attempted before this one."""
        return self._diagnosis.step

    @property
    def layers(self) -> Mapping[str, Layer]:
        """Each module that was called, by name, in order of first call."""
        return MappingProxyType(self._layers)

    @cached_property
    def _layers(self) -> dict[str, Layer]:
        return {module.name: module.layer for module in self._diagnosis.modules}

    @cached_property
    def _drawing(self) -> Drawing:
        return Drawing(self._diagnosis)

    @cached_property
    def graph(self) -> networkx.DiGraph:
        """A node for each module that was called, and an edge wherever data flowed from one leaf module to another."""
        return build_graph(self.layers, self._diagnosis.flow)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a picture (.svg), a page to explore (.html), or data that `nantrace.load` reads back (.json).

        Args:
            path: The file, in a folder that exists. Its suffix picks the format.

        Raises:
            ValueError: The suffix is none of these.
            OSError: The file cannot be written. Any earlier one is left as it was.

        Example:
            >>> import nantrace, pathlib, tempfile, torch
            >>> model, path = torch.nn.Linear(4, 1), pathlib.Path(tempfile.mkdtemp(), "step.html")
            >>> with nantrace.trace(model) as report:
            ...     model(torch.ones(4)).backward()
            >>> report.save(path)
            >>> path.exists()
            True
        """
        from . import __version__  # which is set after this module is imported

        diagnosis = self._diagnosis
        writers = {
            ".svg": lambda: to_svg(self._drawing),
            ".html": lambda: to_html(diagnosis),
            ".json": lambda: storage.to_json(diagnosis, __version__),
        }
        save_by_suffix(path, writers)

    def __str__(self) -> str:
        return for_the_console(to_text(self._diagnosis))

    def __repr__(self) -> str:
        return "<nantrace.Report: still recording>" if self._source is None else str(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"_source": self._diagnosis}

    def __setstate__(self, state: dict[str, Any]) -> None:
        diagnosis = state["_source"]
        is_version_1 = all(isinstance(row, tuple) for row in diagnosis.verdict)
        self._source = version_1.upgrade(diagnosis, diagnosis.verdict) if is_version_1 else diagnosis

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        return to_mimebundle(self._drawing)


class NonFiniteError(RuntimeError):
    """Raised where `with nantrace.run()` stops a loop, by `watch(..., on_failure="raise")`, and when a rescue gives up.

    Attributes:
        report: The bad step's Report.

    Example:
        >>> import nantrace, torch
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), 0.1)
        >>> compute_loss = nantrace.watch(lambda x: model(x.log()).mean(), model, on_failure="raise")
        >>> try:
        ...     compute_loss(-torch.ones(2, 4)).backward()
        ...     optimizer.step()
        ... except nantrace.NonFiniteError as error:
        ...     print(error.report.origin.op, error.report.origin.cause)
        log domain
        >>> compute_loss.close()
    """

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def save_by_suffix(given: str | os.PathLike[str], writers: Mapping[str, Callable[[], str]]) -> None:
    path = Path(given).expanduser()
    if path.suffix.lower() not in writers:
        *others, last = writers
        raise ValueError(f"Cannot tell the format of {str(path)!r} from its suffix. Use {', '.join(others)} or {last}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {str(path.parent)!r} does not exist. Create it, then save again.")
    if path.is_dir():
        raise IsADirectoryError(f"{str(path)!r} is a folder. Give the name of a file.")
    content = writers[path.suffix.lower()]().encode()
    storage.write_atomically(path, lambda file: file.write(content))


def report_of(diagnosis: Diagnosis) -> Report:
    report = Report()
    report._source = diagnosis
    return report


def load(path: str | os.PathLike[str]) -> Report:
    """Read a saved report. It needs no torch.

    Args:
        path: A .json file that `Report.save`, `watch` or `nantrace run` wrote, in this release or an earlier one.

    Returns:
        The report, as it was.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: It is damaged, too large, from a later release, or not a report.

    Example:
        >>> import nantrace, tempfile, torch
        >>> model, path = torch.nn.Linear(4, 1), tempfile.mkdtemp() + "/step.json"
        >>> with nantrace.trace(model) as report:
        ...     model(torch.ones(4)).backward()
        >>> report.save(path)
        >>> nantrace.load(path).status
        'healthy'
    """
    return report_of(storage.read(Path(path).expanduser()))


def add_note(error: BaseException, report: Report) -> None:
    """Attaches the verdict to the error, so that it prints under the traceback. Before Python 3.11, it logs it."""
    if hasattr(error, "add_note"):
        error.add_note(f"nantrace: {report}")
    else:
        logging.getLogger("nantrace").error("%s", report)
