"""Catches the gradient that comes back to a tensor at a module's boundary."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._torch import private
from ..._torch.tensors import local
from ..state import Call, Context, LayerLog, Observation, Tracker


class GradientInterceptor:
    def __init__(self, context: Context, tracker: Tracker) -> None:
        self.context, self.tracker = context, tracker
        self._latest: tuple[int, GradientHook | None] = (-1, None)  # with the sequence number of its node

    def expect(self, call: Call, output: Tensor, seen: Observation | None) -> None:
        hooks, node, position = self.context.hooks, output.grad_fn, output.output_nr
        taker = (self.context.log.layers[call.name], call.leaf, seen)
        if node is None:
            hook = GradientHook(self.context, self.tracker, [taker], position)
            hooks.append(output.register_hook(lambda gradient: hook((gradient,))))
            return
        # A view that is later changed in place loses its node, but its base's node still runs.
        base = private.base_of(output)
        of_base = base.grad_fn if base is not None else None
        if base is not None and of_base is not None and private.node_number(of_base) >= call.start:
            if base.numel() != output.numel():
                self._expect_at_either(GradientHook(self.context, self.tracker, [taker], position), node, base)
                return
            node, position = of_base, base.output_nr
        number, (latest, shared) = private.node_number(node), self._latest
        if number == latest and shared and shared.position == position and not call.repeat and not call.leaf:
            shared.takers.append(taker)  # a parent that hands on its last child's output
            return
        self._latest = (number, hook := GradientHook(self.context, self.tracker, [taker], position))
        hooks.append(node.register_prehook(hook))

    def _expect_at_either(self, hook: "GradientHook", node: Any, base: Any) -> None:
        arrived, position = list[bool](), base.output_nr

        def at_view(gradients: Any) -> None:
            arrived.append(True)
            hook(gradients)

        def at_base(gradients: Any) -> None:
            if not (arrived and arrived.pop()):
                hook({hook.position: gradients[position]})

        self.context.hooks += [node.register_prehook(at_view), base.grad_fn.register_prehook(at_base)]


@dataclass(slots=True)
class GradientHook:
    """A node's pre-hook, which takes the gradient of one tensor."""

    context: Context
    tracker: Tracker
    takers: list[tuple[LayerLog | None, bool, Observation | None]]  # a layer, whether it is a leaf, and the tensor
    position: int

    def __call__(self, gradients: Any) -> None:
        gradient, context = gradients[self.position], self.context
        if gradient is None or context.log.stopped:
            return
        try:
            with context.guard.lock, private.quiet_for(gradient):
                for layer, leaf, output in self.takers:
                    seen = self.tracker.observe_gradient(gradient, output)
                    if seen is not None and layer is not None:
                        layer.gradients.append(seen.reading)
                        if leaf and gradient.dtype is torch.float16 and (inner := local(gradient)) is not None:
                            context.tallier.add(inner, layer.tallies, False, seen)
        except Exception as error:
            context.guard("read a gradient").caught(error)
