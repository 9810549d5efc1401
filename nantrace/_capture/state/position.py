"""Tracks where the step is now: its phase, its module call, and the location of the running op."""

import sys
import threading
from typing import Any

import torch

from ..._torch import private
from ..._torch.frames import HIDDEN, CallStack, user_stack
from ..._torch.model import ModelIndex
from .log import BackwardPass
from .sites import Call, Location, Marks, OnThisThread


class Position:
    def __init__(self, index: ModelIndex) -> None:
        self.index, self.current, self.thread = index, OnThisThread(), threading.get_ident()
        self.marks = Marks()
        self.order = 0  # counts ops and module calls
        self.backward: BackwardPass | None = None
        self.creates_graph = self.after_backward = False
        self.optimizers: list[int] = []  # the ids of those that are stepping
        self.bad_setting: str | None = None  # of the one that is stepping
        self.has_custom_nodes = False  # some backward is written by hand
        self.other_threads = False  # part of the model ran on a thread that is not traced

    def in_backward_node(self) -> bool:
        return self.backward is not None and private.current_node() is not None

    def on_our_thread(self) -> bool:
        """Returns whether this thread belongs to the step. Besides the tracing thread, only a backward thread does."""
        return threading.get_ident() == self.thread or self.in_backward_node()

    def phase(self) -> str:
        if self.current.call is not None:
            return "forward"
        if self.backward is not None:
            # A checkpoint recomputes with grad on; so does all of a backward pass that builds a graph.
            return "forward" if torch.is_grad_enabled() and not self.creates_graph else "backward"
        return "optimizer" if self.after_backward else "forward"

    def rough_location(self, op: Any) -> Location:
        """Stands for the ops outside any module whose own locations will not be needed."""
        if self.backward is not None and (self.creates_graph or not torch.is_grad_enabled()):
            by_hand = self.has_custom_nodes and private.function_class(private.current_node())
            return self.location(op) if by_hand else self.backward.location
        return Location(self.phase(), self.order)

    def mark(self, number: int, op: Any) -> None:
        """Records the op that has just created an autograd node. Two frames of the mode are below its caller."""
        call, (entry, call_stack) = self.current.call, self.current.entry
        if call is None:
            return self._mark_outside_the_model(number, op)
        # Most ops come straight from a `forward`, with only torch's frame between that and ours, and need no walk.
        if not (torch.is_grad_enabled() and sys._getframe(5) is entry):
            call_stack = self.maker()
        elif not HIDDEN[(frame := sys._getframe(3)).f_code.co_filename]:
            call_stack = (frame.f_code, frame.f_lasti, call_stack)
        return self.marks.add(number, op, call, call_stack)

    def _mark_outside_the_model(self, number: int, op: Any) -> None:
        node = private.current_node() if self.backward else None
        mark = node and self.marks.find(node)
        if mark and self.creates_graph:
            self.marks.add_derivative(number, mark)
        else:
            self.marks.add(number, op, (mark[1] if mark else None) or self.current.outsider, self.maker())

    def maker(self) -> CallStack:
        """Returns the call stack that makes a node.

        With grad off it is a custom Function's, up to the call of `forward`.
        """
        frame, (entry, beyond) = sys._getframe(2), self.current.entry
        outer = None if torch.is_grad_enabled() else frame
        self.has_custom_nodes |= outer is not None
        while outer is not None and (outer.f_code.co_name != "forward" or outer.f_code.co_varnames[:1] == ("self",)):
            outer = None if outer is entry else outer.f_back
        return user_stack(outer.f_back if outer else frame, entry, beyond)

    def call_behind_node(self) -> Call | None:
        """Returns the module call that created the running autograd node."""
        node = private.current_node()
        mark = node and self.marks.find(node)
        return mark[1] if mark else None

    def here(self) -> CallStack:
        return user_stack(sys._getframe(1), *self.current.entry)

    def location(self, op: Any) -> Location:
        """Returns the op's location.

        A backward kernel gets the call, op and stack of the forward op that made its node.
        """
        phase, order = self.phase(), self.order
        if phase != "backward":
            return Location(
                phase,
                order,
                self.current.call or self.current.outsider or self.call_behind_node(),
                op.name,
                self.here(),
            )
        node = private.current_node()
        if node is None:
            return Location(phase, order, None, op.name, self.here())
        if type(node) is private.AccumulateGrad:
            leaf = node.variable  # type: ignore[attr-defined]
            owner = self.index.owner_of(leaf) if isinstance(leaf, torch.nn.Parameter) else None
            return Location(phase, order, owner and Call(owner[0]), op.name)
        mark = self.marks.find(node)
        if mark and mark[0] is not None and mark[0].view and op.base == "add":
            mark = self.marks.consumer(node) or mark  # two gradients are being joined
        forward, call, call_stack, _ = mark or (None, None, None, 0)
        if op.opaque:
            return Location(phase, order, call, op.name, self.here())
        if (function := private.function_class(node)) is not None:
            return Location(
                phase, order, call, function.__name__, call_stack, Location(phase, order, call, op.name, self.here())
            )
        name = forward.name if forward else node.name()
        return Location(phase, order, call, name, call_stack, None, self.marks.is_of_a_gradient(mark))
