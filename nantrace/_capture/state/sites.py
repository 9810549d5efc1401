"""Finds which module call and which line of the user's code an op, or an autograd node, belongs to."""

from __future__ import annotations

import functools
import re
import threading
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ..._data.record import Site
from ..._torch import private
from ..._torch.frames import CallStack

_NUMBERS_PER_OP = 8  # an in-place op on a view creates several nodes


@dataclass(slots=True, eq=False)
class Call:
    """One call of one module."""

    name: Any  # None for a module that is no part of the model
    index: int | None = None
    parent: Call | None = None
    start: int = 0  # autograd's sequence number
    repeat: bool = False  # a checkpoint's recomputation of an earlier call
    leaf: bool = True
    scope: Any = None  # the tracker's own notes
    inputs: int = 0
    outsider: str | None = None
    location: Location | None = None  # stands for those of its ops whose own locations will not be needed
    foreign: bool = False  # its code is not torch's, so it may call a kernel that we cannot see
    arguments: Any = ()  # while it runs

    def callers(self) -> list[Call]:
        """Returns the chain of calls from the outermost to this one."""
        calls = [self]
        while (parent := calls[-1].parent) is not None:
            calls.append(parent)
        return calls[::-1]

    @staticmethod
    def around(calls: list[Call | None]) -> Call | None:
        """Returns the innermost call that contains all of these. That is less precise than a guess, but never wrong."""
        levels = zip(*(call.callers() if call else () for call in calls))
        shared = [level[0] for level in levels if all(call is level[0] for call in level)]
        return shared[-1] if shared else None


class Location(NamedTuple):
    """When and where an op ran. It is cheap to record, and becomes a Site only if it is needed."""

    phase: str
    order: int
    call: Call | None = None
    op: str | None = None
    call_stack: CallStack = None
    inner: Location | None = None  # the line inside a hand-written backward
    is_second_derivative: bool = False

    @property
    def module(self) -> str | None:
        return self.call.name if self.call else None

    def site(self) -> Site:
        stack, call_stack = [], self.call_stack
        while call_stack is not None:
            code, offset, call_stack = call_stack
            stack.append((code.co_filename, _line_of(code, offset), code.co_name))
        file, line, _ = stack[0] if stack else (None, None, None)
        index, outsider = (self.call.index, self.call.outsider) if self.call else (None, None)
        return Site(
            self.module, index, self.op, file, line, tuple(reversed(stack)), outsider, self.is_second_derivative
        )


@functools.lru_cache(maxsize=1024)
def _line_of(code: CodeType, offset: int) -> int:
    return next((line for start, end, line in code.co_lines() if start <= offset < end), None) or code.co_firstlineno


class OnThisThread(threading.local):
    """The position of one thread. Two devices' threads may each be recomputing a module."""

    call: Call | None = None  # the innermost of the model's
    outsider: Call | None = None
    # Our own frame around the innermost call of any module, and the call stack of that call.
    entry: tuple[FrameType | None, CallStack] = (None, None)


# (op, call, call_stack, thread). The op is None where a module call came before any op did.
NodeMark = tuple[Any, Call | None, CallStack, int]


class Marks:
    """Maps an autograd node back to the forward op that created it, by sequence number."""

    def __init__(self) -> None:
        self.latest = private.sequence_nr()
        self._marks: dict[int, NodeMark] = {}
        self._of_gradients: set[int] = set()  # the ids of marks that were made in a backward pass with a graph
        self._rivals: dict[int, list[NodeMark]] = {}  # numbers restart on each thread

    def add(self, number: int, op: Any, call: Call | None, call_stack: CallStack) -> None:
        """Records the op that took the sequence number before `number`."""
        self.latest, mark = number, (op, call, call_stack, threading.get_ident())
        if (first := self._marks.setdefault(number - 1, mark)) is not mark and first[3] != mark[3]:
            self._rivals.setdefault(number - 1, []).append(mark)

    def add_derivative(self, number: int, of: NodeMark) -> None:
        """Records a second derivative's node, which belongs to the same forward op as the first derivative."""
        self.add(number, *of[:3])
        self._of_gradients.add(id(self._rivals.get(number - 1, [self._marks[number - 1]])[-1]))

    def is_of_a_gradient(self, mark: NodeMark | None) -> bool:
        return id(mark) in self._of_gradients

    def find(self, node: Any) -> NodeMark | None:
        number, name = private.node_number(node), node.name()
        if number in self._rivals:
            candidates, name = [self._marks[number], *self._rivals[number]], _squashed(name)
            return max(candidates, key=lambda mark: mark[0] is not None and name.startswith(_squashed(mark[0].base)))
        if name == private.COPY_SLICES:  # created after the in-place op that it stands for
            earlier = (self._marks.get(number - back) for back in range(_NUMBERS_PER_OP))
            return next((mark for mark in earlier if mark and mark[0] is not None and mark[0].writes), None)
        # An op that took several numbers was marked with its last.
        return self._marks.get(number) or next(iter(self._from(number)), None)

    def consumer(self, node: Any) -> NodeMark | None:
        """Returns the first op after a view, which is the op that the view was made for."""
        return next((m for m in self._from(private.node_number(node)) if m[0] is not None and not m[0].view), None)

    def _from(self, number: int) -> list[NodeMark]:
        return [mark for ahead in range(_NUMBERS_PER_OP) if (mark := self._marks.get(number + ahead))]


def _squashed(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
