"""Which code is torch's or ours. Its frames are left out of a stack, and it runs no kernel that we cannot see."""

import functools
import os
import runpy
import traceback
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

import torch

from .._data.failures import OURS
from .private import has_children, is_customised

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, OURS, "<frozen runpy>", runpy.__file__)
_DEMO = OURS + "_demo.py"  # plays the user


class _Hidden(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        hidden = self[file] = file.startswith(_LIBRARIES) and file != _DEMO
        return hidden


HIDDEN = _Hidden()  # by file; generated code is added as it is met
CallStack = tuple[CodeType, int, Any] | None  # the offset of an instruction, and the CallStack that called its function
Frames = list[tuple[int, CodeType, int]]  # each one's id, code and instruction, the innermost first
_FRAMES = 16


def user_stack(frame: FrameType | None, last: FrameType | None = None, beyond: CallStack = None) -> CallStack:
    """The frames outside torch and nantrace, as far as `last`. Those further out are known already."""
    found = []
    while frame is not last and frame is not None:
        if not HIDDEN[frame.f_code.co_filename]:
            found.append(frame)
        frame = frame.f_back
    call_stack = beyond
    while found:
        frame = found.pop()
        call_stack = (frame.f_code, frame.f_lasti, call_stack)
    return call_stack


def frames_of(frame: FrameType | None) -> Frames:
    """The innermost few, to be matched later against an exception's traceback."""
    found: Frames = []
    while frame is not None and len(found) < _FRAMES:
        if not frame.f_code.co_filename.startswith(OURS):
            found.append((id(frame), frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return found


def release_guards(error: BaseException) -> None:
    """An interrupted frame may hold a guard of torch's, which sets the thread's state whenever it is freed."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if HIDDEN[frame.f_code.co_filename]:
            with suppress(RuntimeError):  # it is still running
                frame.clear()


def runs_foreign_code(module: torch.nn.Module) -> bool:
    """Torch's own containers may be given a function, as a Transformer layer is its activation."""
    kind: Any = type(module)
    return _is_foreign(kind) or is_customised(module) or (kind is not torch.nn.Sequential and has_children(module))


@functools.lru_cache(maxsize=1024)
def _is_foreign(kind: Any) -> bool:
    return any(base.__module__.partition(".")[0] not in ("torch", "builtins") for base in kind.__mro__)
