"""Catches the gradient that comes back to a tensor at a module's boundary."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import private
from .sites import Call
from .state import LayerLog, Look, State, Tracker
from .tensors import local


def await_gradient(state: State, tracker: Tracker, call: Call, output: Tensor, look: Look | None) -> None:
    handles, node = state.handles, output.grad_fn
    receiver = Receiver(state, tracker, state.layers[call.name], call.leaf, look, output.output_nr)
    if node is None:
        handles.append(output.register_hook(lambda gradient: receiver((gradient,))))
        return
    base = private.base_of(output)
    made_here = base.grad_fn if base is not None else None
    if base is None or made_here is None or private.node_number(made_here) < call.start:
        handles.append(node.register_prehook(receiver))
        return
    # A view that is later changed in place loses its node, but its base's node still runs.
    if base.numel() == output.numel():
        receiver.position = base.output_nr
        handles.append(made_here.register_prehook(receiver))
        return
    arrived: list[bool] = []

    def at_view(gradients: Any) -> None:
        arrived.append(True)
        receiver(gradients)

    def at_base(gradients: Any, position: int = base.output_nr) -> None:
        if not (arrived and arrived.pop()):
            receiver({receiver.position: gradients[position]})

    handles += [node.register_prehook(at_view), made_here.register_prehook(at_base)]


class Receiver:
    """A node's pre-hook, which takes the gradient of one tensor; with no `log`, of a module's input."""

    __slots__ = ("state", "tracker", "log", "leaf", "output", "position")

    def __init__(
        self, state: State, tracker: Tracker, log: LayerLog | None, leaf: bool, output: Any, position: int
    ) -> None:
        self.state, self.tracker, self.log = state, tracker, log
        self.leaf, self.output, self.position = leaf, output, position

    def __call__(self, gradients: Any) -> None:
        gradient = gradients[self.position]
        if gradient is None or self.state.stopped:
            return
        try:
            with private.quiet_for(gradient):
                look = self.tracker.look_at_gradient(gradient, self.output)
                if look is not None and self.log is not None:
                    self.log.gradients.append(look.reading)
                    if self.leaf and gradient.dtype is torch.float16 and (inner := local(gradient)) is not None:
                        self.state.meter.tally(inner, self.log.tallies, False, look)
        except Exception as error:
            self.state.could_not("read a gradient", error)
