"""Catches the gradient that comes back to a tensor at a module's boundary."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._torch import private
from ..._torch.tensors import local
from ..state import Call, Context, LayerLog, Observation, Tracker


def await_gradient(context: Context, tracker: Tracker, call: Call, output: Tensor, seen: Observation | None) -> None:
    hooks, node = context.hooks, output.grad_fn
    hook = GradientHook(context, tracker, context.log.layers[call.name], call.leaf, seen, output.output_nr)
    if node is None:
        hooks.append(output.register_hook(lambda gradient: hook((gradient,))))
        return
    base = private.base_of(output)
    made_here = base.grad_fn if base is not None else None
    if base is None or made_here is None or private.node_number(made_here) < call.start:
        hooks.append(node.register_prehook(hook))
        return
    # A view that is later changed in place loses its node, but its base's node still runs.
    if base.numel() == output.numel():
        hook.position = base.output_nr
        hooks.append(made_here.register_prehook(hook))
        return
    arrived: list[bool] = []

    def at_view(gradients: Any) -> None:
        arrived.append(True)
        hook(gradients)

    def at_base(gradients: Any, position: int = base.output_nr) -> None:
        if not (arrived and arrived.pop()):
            hook({hook.position: gradients[position]})

    hooks += [node.register_prehook(at_view), made_here.register_prehook(at_base)]


@dataclass(slots=True)
class GradientHook:
    """A node's pre-hook, which takes the gradient of one tensor; with no `layer`, of a module's input."""

    context: Context
    tracker: Tracker
    layer: LayerLog | None
    leaf: bool
    output: Observation | None
    position: int

    def __call__(self, gradients: Any) -> None:
        gradient = gradients[self.position]
        if gradient is None or self.context.log.stopped:
            return
        with self.context.guard("read a gradient"), private.quiet_for(gradient):
            seen = self.tracker.observe_gradient(gradient, self.output)
            if seen is not None and self.layer is not None:
                self.layer.gradients.append(seen.reading)
                if self.leaf and gradient.dtype is torch.float16 and (inner := local(gradient)) is not None:
                    self.context.tallier.add(inner, self.layer.tallies, False, seen)
