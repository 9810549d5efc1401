"""The phase and the site of the op that is running now."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch

from .._record import Site
from . import private
from .sites import Call, Marks, here, site_at
from .state import State

LazySite = Callable[[], Site]


class Locator:
    def __init__(self, state: State) -> None:
        self.state = state
        self.marks = Marks()

    def phase(self) -> str:
        state = self.state
        if state.call is not None:
            return "forward"
        if state.backward is not None:
            # A checkpoint recomputes with grad on; so does all of a backward pass that builds a graph.
            return "forward" if torch.is_grad_enabled() and not state.creates_graph else "backward"
        return "optimizer" if state.after_backward else "forward"

    def mark(self, number: int, op: Any, frame: FrameType | None) -> None:
        state = self.state
        if state.backward is None or state.call is not None:
            self.marks.add(number, op, state.call, frame)
            return
        node = private.current_node()
        mark = node and self.marks.find(node)
        if mark and state.creates_graph:  # a second derivative belongs to the same forward op as the first
            self.marks.add(number, mark[0], mark[1], frame, mark[2])
        else:
            self.marks.add(number, op, mark[1] if mark else None, frame)

    def call_behind_node(self) -> Call | None:
        """The module call that created the autograd node now running."""
        node = private.current_node()
        mark = node and self.marks.find(node)
        return mark[1] if mark else None

    def site(self, op: Any, phase: str) -> tuple[LazySite, LazySite | None]:
        """The op's site, and the line inside a hand-written backward if it ran in one."""
        state = self.state
        if phase != "backward":
            call = state.call or (self.call_behind_node() if state.backward else None)
            return partial(site_at, call, op.name, here()), None
        node = private.current_node()
        if node is None:
            return partial(site_at, None, op.name, here()), None
        if hasattr(node, "variable"):  # AccumulateGrad
            owner = state.index.owner_of(node.variable) if isinstance(node.variable, torch.nn.Parameter) else None
            return partial(Site, owner and owner[0], None, op.name), None
        mark = self.marks.find(node)
        if mark and mark[0] is not None and mark[0].view and op.base == "add":
            mark = self.marks.consumer(node) or mark  # two gradients are being joined
        forward, call, place, _ = mark or (None, None, (None, 0), 0)
        function = private.function_class(node)
        if function is not None:
            return partial(site_at, call, function.__name__, place), partial(site_at, call, op.name, here())
        return partial(site_at, call, forward.name if forward else node.name(), place), None
