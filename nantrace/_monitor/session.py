"""Holds what the monitors of one run share across threads."""

import logging
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._data import debug
from .._data.diagnosis import StepWarning
from .._data.failures import Guard
from .._data.tally import Tally
from .._data.weak import WeakSet
from .._policy import Mode, Policy, TraceSchedule
from .._report import Report
from .._store import Fixes, Folder, HistoryWriter, Reports
from .._torch.distributed import rank
from .._torch.finder import Finder
from .._torch.model import Model
from .._wording import onset, runs
from .fixes import RunFixes
from .names import Names
from .rescue import Rescue
from .saved_models import SavedModels
from .warnings import RunWarnings


@dataclass(frozen=True)
class Settings:
    """The settings in which `run`, `watch` and `nantrace compare` differ, apart from how they stop."""

    mode: Mode
    # Everything that the thread does is recorded, and not only one function. So steps can be traced as they run, and
    # outputs and metrics are checked too.
    sees_everything: bool = False
    first_step: int = 0
    trace_from: int | None = None  # every step from this one on is traced as it runs
    command: str | None = None  # that started the script
    name: str = "nantrace"  # in the log
    snapshot: bool | None = (
        False  # with each report under `watch`, and else with the first. None: at a stop, if it fits.
    )
    tensorboard: str | None = None  # its folder
    fixes: Fixes = field(default_factory=dict)  # to apply
    opens_the_debugger: bool = False
    keeps_history: bool = False  # in memory, if there is no folder


class Session:
    """The state of one run in one process. It holds no tensor."""

    def __init__(self, settings: Settings, model: Model | Finder, folder: Folder | None, log: logging.Logger) -> None:
        debug.read_environment()
        self.settings, self.log = settings, log
        self.guard = Guard(lambda note: log.warning("%s %s.", settings.name, note))
        self.tally = Tally(settings.first_step, settings.first_step)
        self.policy, self.schedule = Policy(), TraceSchedule()
        self.names = Names(model)
        self.history = HistoryWriter(folder, log, settings.keeps_history)
        self.reports = Reports(folder, log, settings.command, self.history)
        self.reports.is_rescuing = settings.mode.applies_fixes
        self.warnings = RunWarnings(self.names, self.tally, log)
        self.climbing: list[StepWarning] = []  # these go into each report
        self.rescue = Rescue()
        self.fixes = RunFixes(settings.fixes, folder)
        self.called_models: WeakSet[Any] = WeakSet()
        self.has_opened_the_debugger = False
        self.saved_models = SavedModels()
        self.optimizers: WeakSet[Any] = WeakSet()  # all that the script has, if everything is seen

    def close(self, is_whole: bool = True, draws_the_page: bool = True) -> tuple[str, Path | None]:
        """Writes what is left. Returns the run's last lines, and its page if that was written.

        `is_whole`: nothing that is known elsewhere speaks against "none failed".
        """
        self.reports.close()
        summary, page = self._summary(is_whole), None
        if self.history.is_open or (self.settings.keeps_history and not self.history.has_begun):
            with self.guard("write the history"):
                self.history.close(summary)
                page = self.history.draw_last_page() if draws_the_page else None
        about_fixes = runs.about_fixes(self.fixes.applied, self.fixes.unmatched, self._command_with_the_fixes())
        return "\nnantrace: ".join([summary, *about_fixes]), page

    def _summary(self, is_whole: bool) -> str:
        ending = runs.Ending(
            reported=[report.step or 0 for report in self.reports.failures],
            onsets=[report.onset.step for report in self.reports.all if report.onset and _has_diverged(report)],
            is_whole=is_whole and not self.guard.notes,
            has_kept_tracing=self.schedule.has_kept_up(self.tally.steps) or not self.settings.sees_everything,
            last_traced=self.schedule.last,
        )
        if not self.settings.sees_everything:  # no step was traced, so "none failed" cannot be said
            ending = ending._replace(is_whole=False)
        text = runs.summarise_run(self.tally, ending)
        if rescued := self.rescue.summary(self.tally):
            text += f"\nnantrace: {rescued}"
        return text if rank() is None else f"Rank {rank()}: {text}"

    def _command_with_the_fixes(self) -> str | None:
        folder, command = self.reports.folder, self.settings.command
        if folder is None or command is None or not self.fixes.is_saved:
            return None
        return f"nantrace run --fix {shlex.quote(str(folder.path))} {command}"


def _has_diverged(report: Report) -> bool:
    return report.status == "diverging" or onset.is_runaway(report.onset)
