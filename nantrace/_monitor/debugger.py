"""Opens Python's debugger at the line where an inf or NaN was born."""

import logging
import os
import pdb
import select
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from .._capture import Capture, Location
from .._data.diagnosis import Origin
from .._data.failures import OURS, Attempt
from .._data.formats import is_library, printable
from .._measure import is_finite
from .._replay import Outline, Player, objects_in
from .._rerun import Rerun
from .._torch import private
from .._torch.containers import tensors_in
from .._torch.distributed import world_size
from .._torch.model import Model
from .._torch.opinfo import OpInfo, written_by
from .diagnosis import replay_lock

_PATIENCE = 1.0  # seconds, for commands that come through a pipe


def open_debugger(origin: Origin | None, model: Model, outline: Outline | None, log: logging.Logger) -> None:
    """Opens the debugger. If `outline` is given, it first replays the step up to the origin's line."""
    if (obstacle := _obstacle()) is not None:
        log.warning("nantrace: The debugger was not opened, because %s.", obstacle)
        return
    if origin is not None and origin.line and outline is not None:
        stop = _Breakpoint(origin, log)
        with Attempt(), replay_lock, torch.inference_mode(False):
            _replay(outline, model, stop)
        if stop.was_reached:
            return
    frame, is_the_origins = _running_frame(origin)
    if frame is not None:
        has_the_line = "This is the frame of the origin's line, as it is at the end of the step."
        no_frame = "The origin's frame is no longer available, so this is the script's frame at the end of the step."
        _interact(frame, has_the_line if is_the_origins else no_frame, log)


def _obstacle() -> str | None:
    if world_size() > 1:
        return "the other ranks would wait for it. Run the script in one process, or replay the saved step"
    with Attempt():
        if sys.stdin.isatty():
            if sys.platform == "win32" or os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp():
                return None
        elif select.select([sys.stdin], [], [], _PATIENCE)[0] and sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            return None
    return "there is no terminal, and no input"


def _replay(outline: Outline, model: Model, stop: "_Breakpoint") -> None:
    entries = outline.to_play()
    with Rerun(model, objects_in(entries)) as rerun:
        player = Player(entries, rerun)
        player.prepare(outline.state)
        capture = Capture(model, supervisor=rerun, hosted=True, observer=stop)
        capture.start()
        try:
            player.play(capture)
        finally:
            capture.finish()


class _Breakpoint:
    """Stops a replay at the origin's line.

    A line may run many times. In a forward pass, it stops the first time that the result is not finite.
    """

    def __init__(self, origin: Origin, log: logging.Logger) -> None:
        self._origin, self._log = origin, log
        self.was_reached = False

    def observe(
        self, op: OpInfo, args: Any, kwargs: Any, run: Callable[..., Any], location: Callable[[OpInfo], Location]
    ) -> Any:
        result, origin = run(args, kwargs), self._origin
        if self.was_reached or (here := location(op)).phase != "forward" or here.module != origin.module:
            return result
        site = here.site()
        if (site.file, site.line, site.call) == (origin.file, origin.line, origin.call):
            with private.Quiet():
                made = [*tensors_in(result), *written_by(op, args, kwargs)]
                if (origin.phase == "backward" or not is_finite(made)) and (frame := self._frame()) is not None:
                    self.was_reached = True
                    _interact(frame, "This is a replay of the step, stopped at the origin's line.", self._log)
        return result

    def _frame(self) -> FrameType | None:
        """Calls outside any module are replayed without the script's code, so they have none."""
        frame, line = next((each for each in _frames() if each[0].f_code.co_filename == self._origin.file), (None, 0))
        return frame if line == self._origin.line else None


def _frames() -> list[tuple[FrameType, int]]:
    return list(traceback.walk_stack(sys._getframe()))


def _running_frame(origin: Origin | None) -> tuple[FrameType | None, bool]:
    """Returns the script's innermost running frame that led to the origin, and whether it has the origin's line."""
    frames = [frame for frame, _ in _frames() if not frame.f_code.co_filename.startswith(OURS)]
    for depth, (file, _, function) in enumerate(reversed(origin.stack if origin else ())):
        for frame in frames:
            if (frame.f_code.co_filename, frame.f_code.co_name) == (file, function):
                return frame, depth == 0
    return next((frame for frame in frames if not is_library(frame.f_code.co_filename)), None), False


def _interact(frame: FrameType, where: str, log: logging.Logger) -> None:
    log.warning("nantrace: %s Type `continue` to resume.", printable(where))
    debugger, tracer = pdb.Pdb(nosigint=True), sys.gettrace()
    debugger.reset()
    try:
        debugger.interaction(frame, None)
    finally:
        sys.settrace(tracer)
