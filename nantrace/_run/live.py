"""A trace of the script itself, as it runs."""

from collections.abc import Callable
from contextlib import ExitStack

import torch

from .._capture import Capture
from .._data.record import Record
from .._torch import compiler, private
from .._torch.devices import is_capturing
from .._torch.finder import Finder


class LiveTrace:
    """`stay_on_top` repeats those of our patches inside which a trace may begin or end."""

    def __init__(self, finder: Finder, stay_on_top: Callable[[ExitStack], None]) -> None:
        self.finder, self._stay_on_top = finder, stay_on_top
        self.capture: Capture | None = None
        self.is_whole = False  # it began with the stretch
        self._installed: Capture | None = None  # it may outlast the trace
        self._undo = ExitStack()

    def _can_change_modes(self) -> bool:
        """Whatever these were entered with, they put back when they end."""
        if compiler.region_frame() is not None or private.current_node() or is_capturing():
            return False
        return private.is_top_mode(self._installed.mode if self._installed else None)

    def start(self, is_whole: bool) -> None:
        # Inference mode also puts back whether there was a dispatch mode, so under it one can only replace another.
        would_be_undone = self._installed is None and torch.is_inference_mode_enabled()
        if self.capture is not None or not self._can_change_modes() or would_be_undone:
            return
        self._uninstall()
        capture = Capture(self.finder, hosted=True, compiled=True)
        capture.start()
        self.capture, self._installed, self.is_whole = capture, capture, is_whole
        self._stay_on_top(self._undo)

    def finish(self, error: BaseException | None = None) -> Record | None:
        capture, self.capture = self.capture, None
        if capture is None:
            return None
        self.tidy()
        return capture.conclude(error)()

    def tidy(self) -> None:
        """Take a finished trace out, if that can be done here."""
        is_finished = self._installed is not None and self.capture is None
        if is_finished and self._can_change_modes() and not torch.is_inference_mode_enabled():
            self._uninstall()

    def _uninstall(self) -> None:
        self._undo.close()
        if self._installed is not None:
            self._installed.uninstall()
            self._installed = None

    def forget(self) -> None:
        """In a forked child, where the capture has taken itself out."""
        self._undo.close()
        self.capture = self._installed = None
