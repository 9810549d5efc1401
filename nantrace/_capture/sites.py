"""Which module call and which line of the user's code an op, or an autograd node, belongs to."""

from __future__ import annotations

import os
import re
import sys
import threading
from types import CodeType, FrameType
from typing import Any

import torch

from .._record import Site
from . import private

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, _OURS)
_DEMO = _OURS + "_demo.py"  # plays the user
_is_library: dict[str, bool] = {}
_NUMBERS_PER_OP = 8  # an in-place op on a view creates several nodes

Place = tuple[CodeType | None, int]


class Call:
    """One call of one module. A `repeat` is a checkpoint's recomputation of an earlier call."""

    __slots__ = ("name", "index", "parent", "start", "leaf", "repeat", "scope", "inputs")

    def __init__(self, name: str, index: int, parent: Call | None, start: int, repeat: bool) -> None:
        self.name, self.index, self.parent, self.start, self.repeat = name, index, parent, start, repeat
        self.leaf = True
        self.scope: Any = None  # the tracker's own notes
        self.inputs = 0

    def site(self) -> Site:
        return Site(self.name, self.index)


def user_place(frame: FrameType | None) -> Place:
    """The innermost frame outside torch and nantrace. Its line number is worked out only if it is ever needed."""
    while frame is not None:
        code = frame.f_code
        file = code.co_filename
        library = _is_library.get(file)
        if library is None:
            library = _is_library[file] = file.startswith(_LIBRARIES) and file != _DEMO
        if not library:
            return code, frame.f_lasti
        frame = frame.f_back
    return None, 0


def site_at(call: Call | None, op: str | None, place: Place) -> Site:
    code, offset = place
    line = code and next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return Site(call and call.name, call and call.index, op, code and code.co_filename, line)  # type: ignore[arg-type]


# (op, call, place, thread). The op is None where a module call came before any op did.
Mark = tuple[Any, Call | None, Place, int]


class Marks:
    """Maps an autograd node back to the forward op that created it, by sequence number."""

    def __init__(self) -> None:
        self.latest = private.sequence_nr()
        self._marks: dict[int, Mark] = {}
        self._rivals: dict[int, list[Mark]] = {}  # numbers restart on each thread

    def add(self, number: int, op: Any, call: Call | None, frame: FrameType | None, place: Place | None = None) -> None:
        """Note who took the sequence number before `number`."""
        self.latest = number
        if place is None:
            place = user_place(frame if torch.is_grad_enabled() else _caller_of_function(frame))
        mark = (op, call, place, threading.get_ident())
        if self._marks.setdefault(number - 1, mark)[3] != mark[3]:
            self._rivals.setdefault(number - 1, []).append(mark)

    def find(self, node: Any) -> Mark | None:
        number, name = private.node_number(node), _squashed(node.name())
        if number in self._rivals:
            candidates = [self._marks[number], *self._rivals[number]]
            return max(candidates, key=lambda mark: mark[0] is not None and name.startswith(_squashed(mark[0].base)))
        earlier = (self._marks.get(number - back) for back in range(_NUMBERS_PER_OP))
        if name.endswith("copyslices"):  # created after the in-place op that it stands for
            return next((mark for mark in earlier if mark and mark[0] is not None and mark[0].writes), None)
        # An op that took several numbers was marked with its last.
        later = (self._marks.get(number + ahead) for ahead in range(_NUMBERS_PER_OP))
        return next((mark for mark in later if mark), None)

    def consumer(self, node: Any) -> Mark | None:
        """The first op after a view, which is the op that the view was made for."""
        later = (self._marks.get(private.node_number(node) + ahead) for ahead in range(_NUMBERS_PER_OP))
        return next((mark for mark in later if mark and mark[0] is not None and not mark[0].view), None)


def _squashed(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _caller_of_function(frame: FrameType | None) -> FrameType | None:
    """A node created while grad is off is a custom Function's. Its line is the one that led to its static `forward`."""
    outer = frame
    while outer is not None and (outer.f_code.co_name != "forward" or outer.f_code.co_varnames[:1] == ("self",)):
        outer = outer.f_back
    return outer.f_back if outer else frame


def here() -> Place:
    return user_place(sys._getframe(1))
