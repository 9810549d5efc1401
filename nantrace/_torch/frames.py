"""Identifies torch's and nantrace's own code. Stacks omit its frames, and it runs no untraced kernel."""

import functools
import os
import runpy
import sys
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
RawStack = list[Any]  # each frame's code and then its instruction, the innermost first. It is quick to take.
_FRAMES = 16


def user_stack(frame: FrameType | None, last: FrameType | None = None, beyond: CallStack = None) -> CallStack:
    """Returns the frames outside torch and nantrace, up to `last`. Those further out are already known."""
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


def script_runner() -> FrameType | None:
    """Returns nantrace's frame that runs the user's script, if there is one."""
    main, found = vars(sys.modules["__main__"]), None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is main:
            found = frame.f_back
    return found if found is not None and HIDDEN[found.f_code.co_filename] else None


def raw_stack(frame: FrameType | None, last: FrameType | None = None, ids: list[int] | None = None) -> RawStack:
    """Returns the raw stack, and adds each frame's id to `ids`. Holding a frame would keep its variables alive."""
    stack: RawStack = []
    while frame is not last and frame is not None:
        stack += frame.f_code, frame.f_lasti
        if ids is not None:
            ids.append(id(frame))
        frame = frame.f_back
    return stack


def call_stack_of(stack: RawStack) -> CallStack:
    """Returns the raw stack's frames outside torch and nantrace."""
    call_stack: CallStack = None
    for code, instruction in zip(stack[-2::-2], stack[::-2]):
        if not HIDDEN[code.co_filename]:
            call_stack = (code, instruction, call_stack)
    return call_stack


def frames_in(stack: RawStack, ids: list[int]) -> Frames:
    """Returns the innermost few frames, to be matched later against an exception's traceback."""
    return [each for each in zip(ids, stack[::2], stack[1::2]) if not each[1].co_filename.startswith(OURS)][:_FRAMES]


def frames_of(frame: FrameType | None) -> Frames:
    ids: list[int] = []
    return frames_in(raw_stack(frame, None, ids), ids)


def release_guards(error: BaseException) -> None:
    """Clears interrupted frames, which may hold a torch guard that changes the thread's state when it is freed."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if HIDDEN[frame.f_code.co_filename]:
            with suppress(RuntimeError):  # it is still running
                frame.clear()


def runs_foreign_code(module: torch.nn.Module) -> bool:
    """Returns whether the module may run code from outside torch.

    Torch's own containers count, because they may be given a function, such as a Transformer layer's activation.
    """
    kind: Any = type(module)
    return _is_foreign(kind) or is_customised(module) or (kind is not torch.nn.Sequential and has_children(module))


@functools.lru_cache(maxsize=1024)
def _is_foreign(kind: Any) -> bool:
    return any(base.__module__.partition(".")[0] not in ("torch", "builtins") for base in kind.__mro__)
