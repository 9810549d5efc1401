"""Runs a step again under the tracer, and leaves the model, its gradients and the random state as they were."""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .._capture import Capture
from .._data.record import Record
from .._torch import private
from .._torch.containers import tensors_in
from .._torch.model import Model, ModelIndex, is_parallel, world_size
from .._torch.opinfo import OpInfo
from .._torch.tensors import autograd_nodes, local

_current = threading.local()


def in_rerun() -> bool:
    return getattr(_current, "active", False)


class Refused(RuntimeError):
    """The rerun was about to do something that cannot be undone, or that other ranks would wait for."""


class RandomState:
    """Of torch, on the CPU and on each device in use, and of Python's and NumPy's global generators."""

    def __init__(self, devices: list[torch.device]) -> None:
        self.cpu = torch.get_rng_state()
        self.devices = {device: torch.get_device_module(device).get_rng_state(device) for device in devices}
        self.python = random.getstate()
        numpy = sys.modules.get("numpy.random")
        self.numpy = numpy.get_state() if numpy else None

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        for device, state in self.devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        random.setstate(self.python)
        if self.numpy is not None:
            sys.modules["numpy.random"].set_state(self.numpy)


def devices_of(index: ModelIndex) -> list[torch.device]:
    """Those of the weights, and any other that holds memory, since offloaded weights are elsewhere between calls."""
    devices = {p.device for _, _, p in index.parameters() if p.device.type not in ("cpu", "meta")}
    if torch.cuda.is_initialized():
        in_use = (number for number in range(torch.cuda.device_count()) if torch.cuda.max_memory_allocated(number))
        devices.update(torch.device("cuda", number) for number in (torch.cuda.current_device(), *in_use))
    return list(devices)


def loss_in(result: Any) -> Tensor | None:
    """The loss in what a function returned: itself, its `loss` entry, or its first tensor, preferring scalars."""
    if isinstance(result, Tensor):
        return result
    named = result.get("loss") if isinstance(result, dict) else getattr(result, "loss", None)
    if isinstance(named, Tensor):
        return named
    tensors = [tensor for tensor in tensors_in(result) if tensor.is_floating_point()]
    return min(tensors, key=lambda tensor: (not tensor.requires_grad, tensor.numel() != 1), default=None)


class Rerun:
    """A context in which the model may be run freely. `together`: every rank is doing the same."""

    def __init__(self, model: Model, together: bool = False) -> None:
        self.model, self.index, self.together = model, ModelIndex(model), together
        self._undo = ExitStack()
        self._protected: dict[int, Any] = {}  # storages whose contents must survive
        self._set_aside: set[int] = set()

    def __enter__(self) -> Rerun:
        with self._undo as undo:
            undo.callback(setattr, _current, "active", in_rerun())
            _current.active = True
            undo.callback(RandomState(devices_of(self.index)).restore)
            # Casts cached by an enclosing autocast block belong to a graph that is gone, and ours soon will.
            torch.clear_autocast_cache()
            undo.callback(torch.clear_autocast_cache)
            undo.enter_context(torch.enable_grad())
            for module in self.index.modules.values():
                self._isolate(module, undo)
            for _, _, parameter in self.index.parameters():
                self._set_gradient_aside(parameter, undo)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def _isolate(self, module: nn.Module, undo: ExitStack) -> None:
        """Counters, caches and metrics live in attributes, and running statistics in buffers."""
        attributes, buffers = vars(module), private.buffers_of(module)
        if isinstance(module, torch.jit.ScriptModule):
            self._protect(dict(buffers.items()).values())
            return
        undo.callback(_replace_contents, attributes, dict(attributes))
        undo.callback(_replace_contents, buffers, dict(buffers))
        buffers.update({name: buffer.detach().clone() for name, buffer in buffers.items() if _is_ready(buffer)})
        for name, value in attributes.items():
            if name not in private.MODULE_TABLES:
                if type(value) in (list, dict):
                    undo.callback(_replace_contents, value, value.copy())
                elif isinstance(value, Tensor):
                    self._protect([value])
        self._protect(private.parameters_of(module).values())

    def _protect(self, tensors: Any) -> None:
        for tensor in tensors:
            if _is_ready(tensor) and (inner := local(tensor)) is not None:
                storage = inner.untyped_storage()
                self._protected[id(storage)] = storage

    def _set_gradient_aside(self, leaf: Tensor, undo: ExitStack) -> None:
        if id(leaf) in self._set_aside or not leaf.is_leaf:
            return
        self._set_aside.add(id(leaf))
        undo.callback(setattr, leaf, "grad", leaf.grad)
        leaf.grad = None
        hooks = private.post_accumulate_hooks(leaf)  # where an optimizer may step inside backward
        if hooks:
            undo.callback(_replace_contents, hooks, dict(hooks))
            hooks.clear()

    def backward(self, loss: Tensor, gradient: Tensor | None = None) -> None:
        """Also spares the gradients of leaves outside the model, such as a criterion's or an input's."""
        for node in autograd_nodes([loss]):
            if hasattr(node, "variable") and not self.together:
                self._set_gradient_aside(node.variable, self._undo)
        with private.no_autocast():
            loss.backward(gradient)

    def trace(self, run: Callable[[], None], scaler: Any = None, floor: float | None = None) -> Record:
        capture = Capture(self.model, scaler, supervisor=self, floor=floor)
        self._position = capture.context.position
        capture.start()
        try:
            run()
        finally:
            build = capture.finish()
        return build()

    @property
    def order(self) -> int:
        """How far the trace has got, in the units of `Event.order`."""
        return self._position.order

    def before_op(self, op: OpInfo, written: list[Tensor], generator: Any) -> None:
        if generator is not None:
            with private.Quiet():
                self._undo.callback(generator.set_state, generator.get_state())
        if op.collective and not self.together:
            raise Refused(f"it calls the collective {op.name}, which the other ranks would not join")
        for tensor in written:
            inner = local(tensor)
            if inner is not None and (storage := self._protected.pop(id(inner.untyped_storage()), None)) is not None:
                with private.Quiet():
                    self._undo.callback(storage.copy_, storage.clone())

    def before_foreign_module(self, module: nn.Module) -> None:
        if not self.together and is_parallel(module) and world_size() > 1:
            raise Refused(f"it calls a {type(module).__name__} module, which needs every rank")


def _is_ready(tensor: Tensor | None) -> bool:
    return tensor is not None and not torch.nn.parameter.is_lazy(tensor)


def _replace_contents(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)
