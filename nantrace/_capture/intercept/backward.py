"""Intercepts each backward pass: its loss, its loss scale, and the gradients that it leaves."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._data.record import Label
from ..._measure import Reading
from ..._torch import private
from ..._torch.containers import tensors_in
from ..._torch.model import gradient_of
from ..._torch.tensors import autograd_nodes, local, local_float
from ..state import BackwardPass, Context, Tracker
from .dispatch import OpMode
from .sensitive_nodes import step_aside_for_sensitive_nodes
from .stored import StoredState


@dataclass
class BackwardInterceptor:
    context: Context
    tracker: Tracker
    stored: StoredState
    mode: OpMode | None
    scaler: Any
    any_leaf: bool  # no model was named, so weights outside every module count too

    def run(self, original: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        position, log, guard = self.context.position, self.context.log, self.context.guard
        if not position.on_our_thread() or private.is_being_traced():
            return original(roots, *args, **kwargs)
        given = dict(zip(("grad_tensors", "keep_graph", "create_graph", "inputs"), args), **kwargs)
        accumulates, nested = bool(given.get("accumulate_grad")), position.in_backward_node()
        saved = position.current.call, position.backward, position.creates_graph
        try:
            position.creates_graph = bool(given.get("create_graph"))
            if not nested and not self.context.stands_aside():
                autocast = accumulates and any(map(torch.is_autocast_enabled, private.AUTOCAST_DEVICES))
                position.backward = BackwardPass(position.order, autocast, position.creates_graph)
                log.passes.append(position.backward)
                with guard("read the loss"), private.Quiet():
                    self._start(log.passes[-1], tensors_in(roots), tensors_in(given.get("grad_tensors")), accumulates)
            if self.mode:
                with guard("prepare the backward pass"), private.Quiet():
                    step_aside_for_sensitive_nodes(self.mode, roots)
            position.current.call, loose = None, []
            if self.any_leaf and not nested and not log.stopped:
                with guard("find the weights"):
                    loose = self._loose_leaves(tensors_in(roots))
            result = original(roots, *args, **kwargs)
            if not nested and not log.stopped:
                with guard("read the gradients"), private.Quiet():
                    self._finish(None if accumulates else zip(given.get("inputs", ()), result), loose)
                position.after_backward = saved[0] is None and (accumulates or not position.creates_graph)
            return result
        finally:
            if not nested and position.backward is not None:
                position.backward.end = position.order
            position.current.call, position.backward, position.creates_graph = saved

    def _start(self, backward: BackwardPass, losses: list[Tensor], gradients: list[Tensor], accumulates: bool) -> None:
        for loss, seen in zip(losses, self.stored.watch([(loss, Label("loss")) for loss in losses], again=True)):
            if seen is not None and loss.numel() == 1 == len(losses):
                backward.loss = seen.reading
        if not backward.creates_graph:
            self.tracker.start_backward(gradients)
        if not backward.creates_graph or accumulates:
            self._find_scale(backward, losses, gradients)
        if accumulates:
            self.stored.record_leftover_gradients()

    def _read(self, tensor: Tensor) -> Reading | None:
        return None if (inner := local_float(tensor)) is None else self.context.meter.take(inner)

    def _find_scale(self, backward: BackwardPass, losses: list[Tensor], gradients: list[Tensor]) -> None:
        if self.scaler is not None:
            scale = private.scale_of(self.scaler)
            backward.scales.append(self._read(scale) if isinstance(scale, Tensor) else scale)
            return
        if not losses or any(loss.numel() != 1 for loss in losses):
            return
        backward.seed = self._read(gradients[0]) if gradients else None

        def passed_back(position: int, results: Any, gradients: Any) -> None:
            with self.context.guard("read the loss scale"), private.Quiet():
                if results[position] is not None and results[position].numel() == 1:
                    backward.scales.append(self._read(results[position]))

        for node, position in _scalings([loss.grad_fn for loss in losses]):
            self.context.hooks.append(node.register_hook(partial(passed_back, position)))

    def _loose_leaves(self, roots: list[Tensor]) -> list[Tensor]:
        owned = {id(parameter) for _, _, parameter in self.context.index.parameters()}
        leaves = (node.variable for node in autograd_nodes(roots) if hasattr(node, "variable"))
        return [t for t in leaves if id(t) not in owned and (not owned or isinstance(t, torch.nn.Parameter))]

    def _finish(self, returned: Any, loose: list[Tensor]) -> None:
        """Checks the parameters' gradients: in `.grad`, or among those that `autograd.grad` returns."""
        by_storage = {_storage_of(t): gradient for t, gradient in returned or () if isinstance(t, Tensor)}
        found: list[tuple[str | None, str, Tensor]] = []
        for owner, name, parameter in (*self.context.index.parameters(), *((None, "leaf", t) for t in loose)):
            gradient = gradient_of(parameter) if returned is None else by_storage.get(_storage_of(parameter))
            if gradient is not None:
                found.append((owner, name, gradient))
        self.stored.take_gradients([entry for entry in found if entry[0] is None or not self.stored.takes_on_arrival])
        self.tracker.end_backward()


def _scalings(nodes: list[Any]) -> list[tuple[Any, int]]:
    """Returns the node that multiplies each term of the loss by a constant, or none unless every term has one."""
    found = []
    while nodes:
        node = nodes.pop()
        kind = node.name().rstrip("01") if node is not None else None
        following = [(at, after) for at, (after, _) in enumerate(node.next_functions if kind else ()) if after]
        constant = {(0,): "second", (1,): "first"}.get(tuple(at for at, _ in following))  # type: ignore[arg-type]
        if kind == "MulBackward" and constant:
            found.append((node, following[0][0]))
        elif kind in ("AddBackward", "ToCopyBackward") or (kind == "DivBackward" and constant == "second"):
            nodes += [after for _, after in following]
        else:
            return []
    return found


def _storage_of(tensor: Tensor) -> Any:
    """Identifies a parameter through `detach` and functorch's wrappers."""
    inner = local(tensor)
    return id(tensor) if inner is None else (id(inner.untyped_storage()), inner.storage_offset())
