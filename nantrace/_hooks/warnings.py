"""Gives a warning the file and line that it would have had without nantrace's frames on the stack."""

import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType

from torch.overrides import handle_torch_function

from .._data.failures import OURS
from .._torch.patching import Shared
from . import table
from .events import in_rerun

_patches = Shared(lambda undo: table.install(undo, "warnings", sys.modules[__name__]))


def hook_warnings(undo: ExitStack) -> None:
    _patches.use(undo)


def show_warning(original: Callable[..., None], warning: warnings.WarningMessage) -> None:
    if not warning.filename.startswith(OURS):
        return original(warning)
    stack = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]
    places = [(frame.f_code.co_filename, frame.f_lineno) for frame in stack]
    if (warning.filename, warning.lineno) not in places:
        return original(warning)
    level = places.index((warning.filename, warning.lineno))
    # Python shows a warning once for each line, and this line of ours stands for many of the script's.
    stack[level].f_globals.get("__warningregistry__", {}).clear()
    if in_rerun():  # the step itself has given it already
        return None
    plain = _as_without_us(stack)
    if not plain:
        return original(warning)
    frame = plain[min(level, len(plain) - 1)]
    module, registry = frame.f_globals.get("__name__"), frame.f_globals.setdefault("__warningregistry__", {})
    file, line = frame.f_code.co_filename, frame.f_lineno
    return warnings.warn_explicit(warning.message, warning.category, file, line, module, registry)


def _as_without_us(stack: list[FrameType]) -> list[FrameType]:
    """Leaves out our frames, and the two through which a function of torch's has handed its call to our mode."""
    plain = []
    frames = iter(stack)
    was_ours = False
    for frame in frames:
        is_ours = frame.f_code.co_filename.startswith(OURS)
        if was_ours and frame.f_code is handle_torch_function.__code__:
            next(frames, None)
        elif not is_ours:
            plain.append(frame)
        was_ours = is_ours
    return plain
