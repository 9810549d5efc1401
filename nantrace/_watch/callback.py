"""Defines the base class of the trainers' callbacks."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from .._data.diagnosis import StepWarning
from .._hooks import table
from .._report import Report
from .._torch.model import Model
from .options import OnFailure, Options
from .watcher import Watcher


class WatchCallback:
    def __init__(
        self,
        *,
        directory: str | os.PathLike[str] | None = None,
        on_failure: OnFailure = "log",
        sample_every: int | None = None,
        snapshot: bool | str = False,
    ) -> None:
        """Takes the same options as `nantrace.watch`. The model and the scaler come from the trainer."""
        self._options = Options(directory, on_failure, sample_every, snapshot)
        self._watcher: Watcher | None = None
        self._reports: list[Report] = []
        self._warnings: list[StepWarning] = []
        self._undo: ExitStack | None = None  # not there between runs, when trainers pickle their callbacks

    @property
    def reports(self) -> list[Report]:
        """Returns one report for each distinct origin so far, over all of this callback's runs."""
        return self._reports + (self._watcher.reports if self._watcher else [])

    @property
    def warnings(self) -> list[StepWarning]:
        """Layers that are climbing towards the limit, if `sample_every` was given."""
        return self._warnings + (self._watcher.warnings if self._watcher else [])

    def _watch(self, function: Callable[..., Any], model: Model, scaler: Any, first_step: int) -> Watcher:
        self._watcher = Watcher(function, model, scaler, self._options, first_step)
        self._watcher.before_raising = self._stop  # the run ends here
        return self._watcher

    def _patch(self, group: str, owner: Any, call: Callable[..., Any]) -> None:
        """Has `call` handle the trainer's function, until training ends."""
        self._undo = self._undo or ExitStack()
        table.install(self._undo, group, SimpleNamespace(call=call), owner)

    def _stop(self) -> None:
        if self._undo is not None:
            self._undo.close()
        if self._watcher is not None:
            self._watcher.close()
        self._reports, self._warnings = self.reports, self.warnings
        self._watcher = self._undo = None
