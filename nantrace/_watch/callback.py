"""What the trainers' callbacks share."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .._capture.model import Model
from .._diagnosis import StepWarning
from .._report import Report
from .options import Options
from .watcher import Watcher


class WatchCallback:
    def __init__(
        self,
        *,
        directory: str | os.PathLike[str] | None = None,
        on_failure: str = "log",
        sample_every: int | None = None,
        snapshot: bool = False,
    ) -> None:
        """The options are those of `nantrace.watch`. The model and the scaler come from the trainer."""
        self._options = Options(directory, on_failure, sample_every, snapshot)
        self._watcher: Watcher | None = None
        self._reports: list[Report] = []
        self._warnings: list[StepWarning] = []
        self._undo: ExitStack | None = None

    @property
    def reports(self) -> list[Report]:
        return self._reports + (self._watcher.reports if self._watcher else [])

    @property
    def warnings(self) -> list[StepWarning]:
        return self._warnings + (self._watcher.warnings if self._watcher else [])

    def _watch(self, function: Callable[..., Any], model: Model, scaler: Any, first_step: int) -> Watcher:
        self._watcher = Watcher(function, model, scaler, self._options, first_step)
        self._watcher.before_raising = lambda: self._stop(in_step=False)  # the run ends here
        return self._watcher

    def _override(self, owner: Any, name: str, replacement: Any) -> None:
        """Shadow a method on one object until training ends."""
        self._undo = self._undo or ExitStack()
        shadow(self._undo, owner, name, replacement)

    def _stop(self, in_step: bool = True) -> None:
        """`in_step`: every rank is stopping too, so they can still check the last update together."""
        if self._undo is not None:
            self._undo.close()
        if self._watcher is not None:
            self._watcher.close(in_step)
        self._reports, self._warnings, self._watcher, self._undo = self.reports, self.warnings, None, None


def shadow(undo: ExitStack, owner: Any, name: str, replacement: Any) -> None:
    if name in vars(owner):
        undo.callback(vars(owner).__setitem__, name, vars(owner)[name])
    else:
        undo.callback(vars(owner).pop, name, None)
    vars(owner)[name] = replacement
