"""Sees the rest of the training loop: backward passes, optimizer steps, and the state that they leave."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._record import Label
from . import private
from .meter import Reading
from .model import gradient_of
from .state import Backward, State, Tracker
from .tensors import is_float, local, tensors_in

_LEFTOVER_SAMPLE = 4  # gradients checked for each optimizer


class LoopWatcher:
    def __init__(self, state: State, tracker: Tracker, scaler: Any, before_backward: Callable[[Any], None]) -> None:
        self.state, self.tracker, self.scaler, self.before_backward = state, tracker, scaler, before_backward
        self.thread = threading.get_ident()
        self._stepping: list[int] = []
        self._stepped_at = -1  # the order at the last optimizer step
        self._just_seen: set[int] = set()
        self._old_gradients: dict[int, weakref.ref[Tensor]] = {}
        self._tallied: set[int] = set()
        # For each optimizer, gradients that it has applied, and how each looked when a later backward pass began.
        self._applied: dict[int, list[tuple[Label, Tensor, weakref.ref[Tensor], list[Reading]]]] = {}
        self.reused: list[tuple[Label, list[Reading]]] = []

    @contextmanager
    def _safely(self, what: str) -> Iterator[None]:
        try:
            with private.Quiet():
                yield
        except Exception as error:
            self.state.could_not(what, error)

    def _watch(self, tensor: Tensor, label: Label, final: bool = False) -> Any:
        look = self.tracker.look(tensor, label)
        if look is not None and (look.reading.counts or look.reading.low > look.reading.high):  # bad, or not yet known
            self.state.watched.append((label, look, final))
        return look

    def _watch_all(self, named: list[tuple[Tensor, Label]], final: bool = False) -> None:
        for tensor, label in self.tracker.doubtful(named):
            self._watch(tensor, label, final)

    def _model_state(self) -> list[tuple[Tensor, Label]]:
        named = []
        for owner, name, parameter in self.state.index.parameters():
            named.append((parameter, Label("parameter", owner, name)))
            if (gradient := gradient_of(parameter)) is not None:
                named.append((gradient, Label("gradient", owner, f"{name}.grad")))
        return named + [(buffer, label) for label, buffer in self.state.index.buffers()]

    def open(self) -> None:
        with self._safely("read the model's state on entry"):
            named = self._model_state()
            self.tracker.introduce(named)
            self._old_gradients = {
                id(tensor): weakref.ref(tensor) for tensor, label in named if label.role == "gradient"
            }

    def close(self) -> None:
        self._applied.clear()
        if not self.state.stopped:
            with self._safely("read the model's state on exit"):
                state = self.state
                named = self._model_state()
                if not state.passes:  # with no backward pass, only a gradient made out of our sight is this step's
                    old = {key for key, gradient in self._old_gradients.items() if gradient() is not None}
                    named = [entry for entry in named if id(entry[0]) not in old]
                if state.after_backward and self._stepped_at == state.order:  # just looked at, and nothing ran since
                    named = [entry for entry in named if id(entry[0]) not in self._just_seen]
                self._watch_all(named, final=True)

    # Backward

    def wrap_engine(self, original: Callable[..., Any]) -> Callable[..., Any]:
        state = self.state

        def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            nested = state.backward is not None and private.current_node() is not None
            if threading.get_ident() != self.thread and not nested:
                return original(roots, *args, **kwargs)
            given = dict(zip(("grad_tensors", "keep_graph", "create_graph", "inputs"), args), **kwargs)
            accumulates = bool(given.get("accumulate_grad"))
            saved = state.call, state.backward, state.creates_graph
            try:
                state.creates_graph = bool(given.get("create_graph"))
                if not nested and not state.stopped:
                    autocast = accumulates and any(map(torch.is_autocast_enabled, private.AUTOCAST_DEVICES))
                    state.backward = Backward(state.order, autocast, state.creates_graph)
                    state.passes.append(state.backward)
                    with self._safely("read the loss"):
                        self._start(state.backward, roots, given.get("grad_tensors"), accumulates)
                with self._safely("prepare the backward pass"):
                    self.before_backward(roots)
                state.call = None
                result = original(roots, *args, **kwargs)
                if not nested and not state.stopped:
                    with self._safely("read the gradients"):
                        self._finish(None if accumulates else zip(given.get("inputs", ()), result))
                    state.after_backward = saved[0] is None and (accumulates or not state.creates_graph)
                return result
            finally:
                state.call, state.backward, state.creates_graph = saved

        return run_backward

    def _start(self, backward: Backward, roots: Any, gradients: Any, accumulates: bool) -> None:
        losses = tensors_in(roots)
        for root in losses:
            look = self._watch(root, Label("loss"))
            if look is not None and root.numel() == 1 == len(losses):
                backward.loss = look.reading
        self.tracker.start_backward(roots, gradients)
        if not self.state.creates_graph or accumulates:
            self._find_scale(backward, losses, tensors_in(gradients))
        if accumulates:
            for entries in self._applied.values():
                entries[:] = [entry for entry in entries if entry[2]() is entry[1].grad is not None]
                for _, parameter, _, readings in entries:
                    if (look := self.tracker.look(parameter.grad)) is not None:  # type: ignore[arg-type]
                        readings.append(look.reading)

    def _read(self, tensor: Tensor) -> Reading | None:
        inner = local(tensor)
        return self.state.meter.take(inner) if inner is not None and is_float(inner) else None

    def _find_scale(self, backward: Backward, losses: list[Tensor], gradients: list[Tensor]) -> None:
        if self.scaler is not None:
            scale = private.scale_of(self.scaler)
            backward.scales.append(self._read(scale) if isinstance(scale, Tensor) else scale)
            return
        if not losses or any(loss.numel() != 1 for loss in losses):
            return
        backward.seed = self._read(gradients[0]) if gradients else None

        def passed_back(position: int, results: Any, gradients: Any) -> None:
            with self._safely("read the loss scale"):
                if results[position] is not None and results[position].numel() == 1:
                    backward.scales.append(self._read(results[position]))

        for node, position in _scalings([loss.grad_fn for loss in losses]):
            self.state.handles.append(node.register_hook(partial(passed_back, position)))

    def _finish(self, returned: Any) -> None:
        """Look at the parameters' gradients: in `.grad`, or among those that `autograd.grad` returns."""
        state = self.state
        by_storage = None
        if returned is not None:
            by_storage = {_storage_of(t): g for t, g in returned if isinstance(t, Tensor) and g is not None}
        for owner, name, parameter in state.index.parameters():
            gradient = gradient_of(parameter) if by_storage is None else by_storage.get(_storage_of(parameter))
            if gradient is not None:
                self._take_gradient(owner, name, gradient)
        self._tallied.clear()
        self.tracker.end_backward()

    def _take_gradient(self, owner: str | None, name: str, gradient: Tensor) -> None:
        state = self.state
        look = self._watch(gradient, Label("gradient", owner, f"{name}.grad"))
        if look is not None and owner is not None:
            state.parameter_gradients.setdefault(owner, []).append(look.reading)
            in_fp16 = bool(state.passes and state.passes[-1].narrow_gradients) and owner in state.layers
            if in_fp16 and (inner := local(gradient)) is not None and id(inner) not in self._tallied:
                self._tallied.add(id(inner))  # a tied parameter counts once
                state.meter.tally(inner, state.parameter_tallies.setdefault(owner, []), True, look)

    # Optimizers

    def _parameters_of(self, optimizer: Any) -> Iterator[tuple[str | None, str, Tensor]]:
        for number, group in enumerate(optimizer.param_groups):
            for position, parameter in enumerate(group["params"]):
                owner, name = self.state.index.owner_of(parameter) or (
                    None,
                    f"param_groups[{number}]['params'][{position}]",
                )
                yield owner, name, parameter

    def _state_of(self, optimizer: Any, owner: str | None, name: str, parameter: Tensor) -> list[tuple[Tensor, Label]]:
        entries = optimizer.state.get(parameter, {}).items() if optimizer.state else ()
        return [(v, Label("state", owner, f"{name}.{k}")) for k, v in entries if isinstance(v, Tensor) and k != "step"]

    def _ours(self) -> bool:
        return not self.state.stopped and (threading.get_ident() == self.thread or self.state.backward is not None)

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._ours():
            return
        state = self.state
        state.after_backward = True
        if id(optimizer) in self._stepping:  # a subclass's `step` that calls its parent's
            return
        self._stepping.append(id(optimizer))
        state.in_optimizer += 1
        with self._safely("read the optimizer's state"):
            for label, parameter, applied, readings in self._applied.pop(id(optimizer), ()):
                if readings and applied() is parameter.grad:
                    self.reused.append((label, readings))
            older, gradients = [], []
            for owner, name, parameter in self._parameters_of(optimizer):
                if owner is None:
                    older.append((parameter, Label("parameter", None, name)))
                older += self._state_of(optimizer, owner, name, parameter)
                if (gradient := parameter.grad) is not None and state.backward is not None:
                    self._take_gradient(owner, name, gradient)  # stepping inside backward, which then drops it
                elif gradient is not None:
                    gradients.append((gradient, Label("gradient", owner, f"{name}.grad")))
            self.tracker.introduce(older)
            self._watch_all(gradients)

    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._ours() or id(optimizer) not in self._stepping:
            return
        self._stepping.remove(id(optimizer))
        self.state.in_optimizer -= 1
        with self._safely("read the optimizer's update"):
            applied = self._applied[id(optimizer)] = []
            weights, states = [], []
            for owner, name, parameter in self._parameters_of(optimizer):
                weights.append((parameter, Label("parameter", owner, name)))
                states += self._state_of(optimizer, owner, name, parameter)
                if len(applied) < _LEFTOVER_SAMPLE and parameter.grad is not None:
                    label = Label("gradient", owner, f"{name}.grad")
                    applied.append((label, parameter, weakref.ref(parameter.grad), []))
            self._watch_all(weights)
            self._watch_all(states, final=True)
            self._stepped_at = self.state.order
            self._just_seen = {id(tensor) for weight, _ in weights for tensor in (weight, weight.grad)}


def _scalings(nodes: list[Any]) -> list[tuple[Any, int]]:
    """For each term of the loss, the node that multiplies it by a constant; none unless every term has one."""
    found = []
    while nodes:
        node = nodes.pop()
        name = node.name() if node is not None else ""
        following = [(at, after) for at, (after, _) in enumerate(node.next_functions if name else ()) if after]
        by_constant = len(following) == 1
        if name.startswith("MulBackward") and by_constant:
            found.append((node, following[0][0]))
        elif name.startswith(("AddBackward", "ToCopy")) or (
            name.startswith("Div") and by_constant and not following[0][0]
        ):
            nodes += [after for _, after in following]
        else:
            return []
    return found


def _storage_of(tensor: Tensor) -> Any:
    """Identifies a parameter through `detach` and functorch's wrappers."""
    inner = local(tensor)
    return id(tensor) if inner is None else (id(inner.untyped_storage()), inner.storage_offset())
