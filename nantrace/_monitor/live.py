"""Traces a step of the script itself, as it runs."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from .._analysis import analyse
from .._capture import Capture, Observer
from .._data import signals
from .._data.failures import Guard
from .._data.record import Record
from .._data.weak import WeakSet
from .._hooks import compiler
from .._policy import FIRST_STEPS
from .._replay import Outline
from .._torch import private
from .._torch.devices import is_capturing
from .._torch.distributed import Ranks
from .._torch.finder import Finder
from .._torch.model import weights_of
from .session import Session

_MAX_FIRST_UPDATES = 16  # a meta-learner makes an optimizer for each task


class LiveTrace:
    """Starts and ends the live traces of one monitor. It does nothing unless nantrace sees the whole script."""

    def __init__(
        self, session: Session, outline: Outline, guard: Guard, before_collective: Callable[[str, Ranks], None]
    ) -> None:
        self._before_collective = before_collective
        self._session, self._outline, self._guard = session, outline, guard
        self.is_allowed = session.settings.sees_everything
        self.is_whole = False  # the trace began with the segment
        self._capture: Capture | None = None
        self._installed: Capture | None = None  # it may outlast the trace
        self._began = 0.0
        self._too_long = -1  # a step that began with a long evaluation
        self._updated: WeakSet[Any] = WeakSet()  # optimizers whose first update has been traced
        self._first_updates = 0

    @property
    def is_running(self) -> bool:
        return self._capture is not None

    def start_if_due(self, before_a_training_pass: bool = False) -> None:
        """Starts a trace if one is due. A scheduled trace can wait for a forward pass with gradients."""
        session = self._session
        step, first = session.tally.steps, session.settings.trace_from
        is_scheduled = before_a_training_pass and session.schedule.is_due(step) and step != self._too_long
        if self.is_allowed and (is_scheduled or (first is not None and step >= first)):
            with self._guard("begin a live trace"):
                self._start(is_whole=not (self._outline.log or self._outline.gap))
        if self._installed is not None:
            with self._guard("end a live trace"):
                self._uninstall_if_finished()

    def skip_this_step(self) -> None:
        self._too_long = self._session.tally.steps

    def _start(self, is_whole: bool) -> None:
        # Inference mode also puts back whether there was a dispatch mode, so under it one can only replace another.
        would_be_undone = self._installed is None and torch.is_inference_mode_enabled()
        if self._capture is not None or not self._can_change_modes() or would_be_undone:
            return
        with signals.held_back():  # or its patches could stay for good
            self._uninstall()
            capture = Capture(self._session.names.model, hosted=True, compiled=True)
            capture.start()
            if capture.mode is not None:
                capture.mode.before_collective = self._before_collective
            self._capture, self._installed, self.is_whole = capture, capture, is_whole
        self._began = time.monotonic()
        position = capture.context.position
        self._outline.clock = lambda: position.order

    def observe_ops(self, undo: ExitStack, observer: Observer) -> None:
        """Shows it each op until `undo` closes, which has to be within the same module call."""
        if not self._can_change_modes():
            return
        if self._installed is not None and (mode := self._installed.mode) is not None:
            undo.callback(setattr, mode, "observer", None)
            mode.observer = observer
            return
        with signals.held_back():
            capture = Capture(self._session.names.model, hosted=True, observer=observer, compiled=True)
            capture.start()
            undo.callback(capture.finish)

    def before_step(self, optimizer: Any, has_finite_gradients: bool) -> None:
        """Traces the update if a trace is running or if it is the optimizer's first.

        A bad update cannot be replayed.
        """
        if self.is_allowed and has_finite_gradients and optimizer not in self._updated:
            self._updated.add(optimizer)
            self._first_updates += 1
            if self._first_updates <= _MAX_FIRST_UPDATES:
                with self._guard("trace an update"):
                    self._start(is_whole=False)
        if (capture := self._capture) is not None:
            with self._guard("trace an update"):
                finder = self._session.names.model
                if not capture.context.index.modules and isinstance(finder, Finder):
                    for root in finder.roots_of(weights_of(optimizer)):
                        capture.adopt(root, True)
                capture.stored.before_step(optimizer)

    def after_step(self, optimizer: Any) -> None:
        if self._capture is not None:
            with self._guard("trace an update"):
                self._capture.stored.after_step(optimizer)

    def finish(self, error: BaseException | None = None) -> Record | None:
        """Ends the trace, if one is running, and gives the warnings that only a trace can find."""
        capture, self._capture, self._outline.clock = self._capture, None, None
        if capture is None:
            return None
        with self._guard("end a live trace"):
            self._uninstall_if_finished()
            record = capture.conclude(error)()
            session = self._session
            session.warnings.record_the_largest(record)
            if record.passes:
                step = session.tally.last_step
                session.history.add_flow(record.flow)
                session.schedule.record_trace(step, time.monotonic() - self._began)
                session.warnings.warn_of_hazards(analyse(record), step, is_early=session.tally.checked <= FIRST_STEPS)
            return record
        return None

    def close(self) -> None:
        self.is_allowed = False
        self.finish()
        self.start_if_due()

    def forget(self) -> None:
        """Drops the trace in a forked child, where the capture has already uninstalled itself."""
        self._capture = self._installed = None

    def _can_change_modes(self) -> bool:
        """Returns whether it is safe to push or pop a mode here.

        Compiled regions, autograd nodes and other modes restore the mode stack that they began with.
        """
        if compiler.region_frame() is not None or private.current_node() or is_capturing():
            return False
        return private.is_top_mode(self._installed.mode if self._installed else None)

    def _uninstall_if_finished(self) -> None:
        if self._capture is None and self._can_change_modes() and not torch.is_inference_mode_enabled():
            self._uninstall()

    def _uninstall(self) -> None:
        if self._installed is not None:
            with signals.held_back():
                self._installed.uninstall()
                self._installed = None
