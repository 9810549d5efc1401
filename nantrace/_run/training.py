"""The training in one process: the patches through which it is seen, a monitor for each thread, and the summary."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .._analysis import analyse
from .._capture import when_the_user_steps_in
from .._data.failures import Guard
from .._data.folder import Folder
from .._data.formats import FP16, printable
from .._data.record import Record
from .._monitor import Explainer, RunLog
from .._outline import Recorder, follow_compiled_functions, follow_module_calls, follow_new_threads, leave_out
from .._report import Report
from .._rerun import in_rerun, is_any_rerun_running
from .._torch import compiler, private
from .._torch.containers import tensors_in
from .._torch.finder import Finder
from .._torch.model import rank
from .._torch.patching import patch
from .._wording import onset, remarks, runs, warning_for
from .console import log
from .helpers import follow_helpers
from .importing import after_import
from .monitor import ScriptMonitor
from .settings import Settings
from .stopping import stop

_MAX_FIRST_UPDATES = 16  # a meta-learner makes an optimizer for each task


class _Thread(threading.local):
    monitor: ScriptMonitor | None = None


class Training:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.finder = Finder(is_told_of_all=True)
        self.explainer = Explainer(self.finder, settings.command)
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.has_stood_down = self._has_compiler = False
        self._undo = ExitStack()
        self._begin()
        when_the_user_steps_in(self._undo, self._give_way)
        follow_new_threads(self._undo, self._follow_thread)
        follow_helpers(self._undo, self)
        patch(self._undo, *private.ENGINE, self._backward)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)
        self._start_monitor(is_late=False)
        after_import("torch._dynamo", self._follow_compiler, self._importing_the_compiler)

    def _begin(self) -> None:
        """All that a forked child does not inherit."""
        self.notes = Guard(lambda note: log.error("nantrace %s.", note))
        self._within_units: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.run = RunLog(self.explainer, Folder(self.settings.folder), log, self.settings.rescue)
        self.triage, self.outcomes = self.run.triage, self.run.outcomes
        self._thread = _Thread()
        self._monitors: list[ScriptMonitor] = []
        self._updated: weakref.WeakSet[Any] = weakref.WeakSet()
        self._first_updates = 0
        self.has_called_a_model = self._has_run_backward = False
        self._warned: set[str] = set()
        self._told: set[str] = set()
        self._nearest: tuple[float, str] | None = None

    # Threads and processes

    def between_units(self) -> ScriptMonitor | None:
        """This thread's monitor, unless a unit or a replay is running."""
        monitor = self._thread.monitor
        if monitor is not None and monitor.recorder.on and not monitor.recorder.inside:
            return monitor
        return None

    def _start_monitor(self, is_late: bool) -> ScriptMonitor:
        monitor = self._thread.monitor = ScriptMonitor(self)
        self._monitors.append(monitor)
        if self._has_compiler:
            monitor.listen()
        monitor.start(is_late)
        return monitor

    def _follow_thread(self) -> Recorder | None:
        if self._thread.monitor is not None or self.has_stood_down or private.current_node() or is_any_rerun_running():
            return None
        if torch.utils.data.get_worker_info() or threading.current_thread() in self._within_units:
            return None
        return self._start_monitor(is_late=True).recorder

    def note_thread(self, thread: threading.Thread) -> None:
        """One that a unit starts does that unit's work."""
        monitor = self._thread.monitor
        if monitor is not None and monitor.recorder.unit is not None:
            self._within_units.add(thread)

    def refuse_spoilt_weights(self) -> None:
        """A checkpoint written on the way out would replace a sound one."""
        monitor = self._thread.monitor
        if monitor is not None and monitor.has_stopped and monitor.spoilt_the_weights:
            log.error("nantrace: The update has spoilt the weights, so the script was kept from saving them.")
            stop()

    def end_thread(self, error: BaseException | None) -> None:
        if (monitor := self._thread.monitor) is not None and monitor in self._monitors:
            self._monitors.remove(monitor)
            with monitor.guard("check the last step"):
                if self.has_stood_down:
                    monitor.close()
                else:
                    monitor.finish(error)
            monitor.recorder.step_out()

    def _after_fork(self) -> None:
        if self.has_stood_down:
            return
        inherited = self._thread.monitor
        for monitor in self._monitors:
            monitor.live.forget()
            monitor.undo.close()
        if inherited is not None:
            inherited.close()
        self._begin()
        if inherited is None or not inherited.recorder.inside:  # as it is in a loader's worker
            self._start_monitor(is_late=False)

    @contextmanager
    def _importing_the_compiler(self) -> Iterator[None]:
        with compiler.unpatched(), ExitStack() as stack:
            if (monitor := self._thread.monitor) is not None:
                stack.enter_context(monitor.recorder.left_out())
            yield

    def _follow_compiler(self) -> None:
        """Every optimizer imports it, and our hooks on those need it."""
        if not self.has_stood_down:
            with self.notes("follow the optimizers"):
                self._has_compiler = True
                follow_compiled_functions(self._undo)
                for monitor in self._monitors:
                    monitor.listen()

    def _give_way(self) -> None:
        log.error(
            "nantrace was started by the script itself, so `nantrace run` leaves the rest of the checking to that."
        )
        self.stand_down()

    def stand_down(self) -> None:
        self.has_stood_down = True
        if (monitor := self._thread.monitor) is not None:
            monitor.close()
        self._undo.close()

    # Steps

    def stay_on_top(self, undo: ExitStack) -> None:
        follow_module_calls(undo)
        patch(undo, *private.ENGINE, self._backward)

    def _backward(self, original: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        self._follow_thread()
        monitor = self._thread.monitor
        is_training = kwargs.get("accumulate_grad") and not in_rerun() and not private.is_recording_a_graph()
        if not is_training or monitor is None or monitor.in_backward or monitor.has_stopped:
            return leave_out(original, roots, *args, **kwargs)
        self._has_run_backward = True
        return monitor.around_backward(tensors_in(roots), lambda: original(roots, *args, **kwargs))

    def is_first_update(self, optimizer: Any) -> bool:
        if optimizer in self._updated or self._first_updates >= _MAX_FIRST_UPDATES:
            return False
        self._updated.add(optimizer)
        self._first_updates += 1
        return True

    def learn_from(self, record: Record, is_early: bool) -> None:
        """What only a live trace can tell."""
        self._note_the_nearest(record)
        if is_early and record.passes:
            self._warn_of_hazards(record)

    def _note_the_nearest(self, record: Record) -> None:
        parents = {layer.parent for layer in record.layers}
        layers = list(record.layers)
        if "float16" in record.formats:  # a larger value was then held in fp32, where it is safe
            layers = [layer for layer in layers if (layer.peak or 0.0) <= FP16.largest]
        top = max(layers, key=lambda layer: (layer.peak or 0.0, layer.name not in parents), default=None)
        if top and top.peak and (self._nearest is None or top.peak > self._nearest[0]):
            self._nearest = (top.peak, top.name)

    def _warn_of_hazards(self, record: Record) -> None:
        for warning in map(warning_for, analyse(record).hazards):
            # Several mistakes in a loop share that kind, and are told apart by their first words.
            about = warning.message[:40] if warning.kind == "loop" else warning.kind
            if about not in self._warned:
                self._warned.add(about)
                log.warning("nantrace: Warning: %s", printable(warning.message))
            if warning.kind == "absorbed_overflow":
                self.run.remarks.made[warning.kind] = remarks.HIDDEN_OVERFLOW

    def keep_the_ledger(self) -> None:
        if self.triage.steps:
            self._tell_once("trained")
        if self.outcomes.reports:
            self._tell_once("reported")

    def _tell_once(self, event: str) -> None:
        if event not in self._told:
            self._told.add(event)
            self.settings.tell(event)

    @property
    def has_something_to_say(self) -> bool:
        return bool(self.triage.steps or self.outcomes.reports) and not self.has_stood_down

    def summary(self, failed_elsewhere: bool = False) -> str:
        self.outcomes.close()
        triage, reports = self.triage, self.outcomes.reports
        tally = runs.Tally(
            checked=triage.steps,
            failed=triage.failed,
            skipped=triage.skipped,
            back_offs=triage.back_offs,
            late_back_offs=triage.late_back_offs,
            has_stalled=triage.has_ever_stalled,
            reported=[report.step or 0 for report in self.outcomes.failures],
            onsets=[report.onset.step for report in reports if report.onset and _has_diverged(report)],
            remarks=list(self.run.remarks.made.values()),
            nearest=self._nearest,
            is_whole=not self.notes.notes and not failed_elsewhere,
            only_predicted=self.has_called_a_model and not (triage.steps or self._has_run_backward),
        )
        text = runs.summarise_run(tally)
        if self.run.rescue is not None and (rescued := self.run.rescue.summary()):
            text += f"\nnantrace: {rescued}"
        return text if rank() is None else f"Rank {rank()}: {text}"


def _has_diverged(report: Report) -> bool:
    return report.status == "diverging" or onset.is_runaway(report.onset)
