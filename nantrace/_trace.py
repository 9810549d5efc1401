"""Defines `trace`."""

from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any

import torch

from ._analysis import analyse
from ._capture import Capture
from ._report import Report, add_note
from ._torch.finder import Finder
from ._torch.model import Model
from ._wording import describe, runs


def trace(
    model: Model | None = None,
    *,
    scaler: Any = None,
    dtype: torch.dtype = torch.float16,
    ops: bool = True,
    compiled: bool = False,
) -> AbstractContextManager[Report]:
    """Record the training step inside a `with` block, and give a Report to read once the block has ended.

    Args:
        model: A module, or a dict of named modules. Without one, it finds the modules that the block calls, and
            any `GradScaler` in use.
        scaler: The step's `GradScaler`. Without one, a loss that is multiplied by a constant counts as scaled by it.
        dtype: The float format that risk is measured against.
        ops: False measures only at module boundaries: cheaper, but it names no op, line or cause.
        compiled: True leaves compiled code compiled, and names the fused kernel. By default it is run eagerly.

    Returns:
        A context manager, which gives the Report.

    Raises:
        TypeError: `model` is not a module or a dict of modules, or `scaler` is not a GradScaler.
        ValueError: `dtype` is not a float format.
        RuntimeError: Another block is running. They cannot nest.

    Example:
        >>> import nantrace, torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
        >>> _ = torch.nn.init.constant_(model[0].weight, 1000.0)
        >>> with nantrace.trace(model) as report:
        ...     with torch.autocast("cpu", torch.float16):
        ...         loss = model(torch.full((2, 4), 100.0)).float().mean()
        ...     loss.backward()
        >>> report.origin.module, report.origin.op, report.origin.cause
        ('0', 'addmm', 'overflow')
    """
    return _TraceBlock(Capture(Finder() if model is None else model, scaler, dtype, ops, compiled=compiled))


class _TraceBlock(AbstractContextManager[Report]):
    def __init__(self, capture: Capture) -> None:
        self._capture: Capture | None = capture
        self._report: Report | None = None

    def __enter__(self) -> Report:
        if self._capture is None or self._report is not None:
            raise RuntimeError("A trace can be entered only once. Call nantrace.trace(model) again for each block.")
        self._capture.start()
        self._report = Report()
        return self._report

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        capture, self._capture = self._capture, None
        assert capture is not None and self._report is not None
        build = capture.finish(error)
        updates = len(capture.context.log.updates)
        self._report._source = lambda: runs.with_a_hint_for_loops(describe(analyse(build())), updates)
        self._report._all_finite = capture.all_finite()
        if error is not None and not self._report._all_finite:
            with capture.context.guard("explain the exception"):
                found = analyse(build())
                self._report._source = runs.with_a_hint_for_loops(describe(found), updates)
                if found.raised_on_it:
                    add_note(error, self._report)
