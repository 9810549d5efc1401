"""Where the step is right now: its phase, its module call, and the spot of the op that is running."""

import sys
import threading
from typing import Any

import torch

from ..._torch import private
from ..._torch.frames import HIDDEN, Place, user_place
from ..._torch.model import ModelIndex
from .log import BackwardPass
from .sites import Call, Marks, OnThisThread, Spot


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
        """Backward runs on a device's own thread; any other thread's work is not part of this step."""
        return threading.get_ident() == self.thread or self.in_backward_node()

    def phase(self) -> str:
        if self.current.call is not None:
            return "forward"
        if self.backward is not None:
            # A checkpoint recomputes with grad on; so does all of a backward pass that builds a graph.
            return "forward" if torch.is_grad_enabled() and not self.creates_graph else "backward"
        return "optimizer" if self.after_backward else "forward"

    def rough_spot(self, op: Any) -> Spot:
        """Stands for the ops outside any module whose own spots will not be needed."""
        if self.backward is not None and (self.creates_graph or not torch.is_grad_enabled()):
            by_hand = self.has_custom_nodes and private.function_class(private.current_node())
            return self.spot(op) if by_hand else self.backward.spot
        return Spot(self.phase(), self.order)

    def mark(self, number: int, op: Any) -> None:
        """Note the op that has just created an autograd node. Two frames of the mode lie under the op's caller."""
        call, (entry, place) = self.current.call, self.current.entry
        if call is None:
            return self._mark_outside_the_model(number, op)
        # Most ops come straight from a `forward`, with only torch's frame between that and ours, and need no walk.
        if not (torch.is_grad_enabled() and sys._getframe(5) is entry):
            place = self.maker()
        elif not HIDDEN[(frame := sys._getframe(3)).f_code.co_filename]:
            place = (frame.f_code, frame.f_lasti, place)
        return self.marks.add(number, op, call, place)

    def _mark_outside_the_model(self, number: int, op: Any) -> None:
        node = private.current_node() if self.backward else None
        mark = node and self.marks.find(node)
        if mark and self.creates_graph:
            self.marks.add_derivative(number, mark)
        else:
            self.marks.add(number, op, (mark[1] if mark else None) or self.current.outsider, self.maker())

    def maker(self) -> Place:
        """The place that makes a node. With grad off it is a custom Function's: the line that led to its `forward`."""
        frame, (entry, beyond) = sys._getframe(2), self.current.entry
        outer = None if torch.is_grad_enabled() else frame
        self.has_custom_nodes |= outer is not None
        while outer is not None and (outer.f_code.co_name != "forward" or outer.f_code.co_varnames[:1] == ("self",)):
            outer = None if outer is entry else outer.f_back
        return user_place(outer.f_back if outer else frame, entry, beyond)

    def call_behind_node(self) -> Call | None:
        """The module call that created the autograd node now running."""
        node = private.current_node()
        mark = node and self.marks.find(node)
        return mark[1] if mark else None

    def here(self) -> Place:
        return user_place(sys._getframe(1), *self.current.entry)

    def spot(self, op: Any) -> Spot:
        """For a backward kernel, the call, op and place are those of the forward op that created its node."""
        phase, order = self.phase(), self.order
        if phase != "backward":
            return Spot(
                phase,
                order,
                self.current.call or self.current.outsider or self.call_behind_node(),
                op.name,
                self.here(),
            )
        node = private.current_node()
        if node is None:
            return Spot(phase, order, None, op.name, self.here())
        if type(node) is private.AccumulateGrad:
            leaf = node.variable  # type: ignore[attr-defined]
            owner = self.index.owner_of(leaf) if isinstance(leaf, torch.nn.Parameter) else None
            return Spot(phase, order, owner and Call(owner[0]), op.name)
        mark = self.marks.find(node)
        if mark and mark[0] is not None and mark[0].view and op.base == "add":
            mark = self.marks.consumer(node) or mark  # two gradients are being joined
        forward, call, place, _ = mark or (None, None, None, 0)
        if op.opaque:
            return Spot(phase, order, call, op.name, self.here())
        if (function := private.function_class(node)) is not None:
            return Spot(phase, order, call, function.__name__, place, Spot(phase, order, call, op.name, self.here()))
        name = forward.name if forward else node.name()
        return Spot(phase, order, call, name, place, None, self.marks.is_of_a_gradient(mark))
