"""The front door: `keep_fp32`."""

from __future__ import annotations

import difflib
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._torch import private
from .._torch.containers import map_tensors, tensors_in
from .._torch.model import Model, ModelIndex

HALF = (torch.float16, torch.bfloat16)
# Functions that refuse a mixture of fp32 and half operands. Any other is given one more try if it does so.
_STRICT = frozenset(
    """linear bilinear matmul __matmul__ mm bmm mv dot addmm baddbmm einsum conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d layer_norm group_norm batch_norm instance_norm prelu
    scaled_dot_product_attention multi_head_attention_forward lstm_cell gru_cell""".split()
)
_scope = threading.local()


def keep_fp32(model: Model, names: str | Iterable[str]) -> Handle:
    """Make the named modules compute in fp32, under autocast or in a `.half()` model, and leave their outputs fp32.

    Parameters keep their identity and dtype. Half-precision buffers of those modules are fp32 until `remove()`.
    Half-precision layers elsewhere in the model take the fp32 outputs by casting them down.

    Returns:
        A handle, also a context manager, whose `remove()` puts the model back as it was.
    """
    index = ModelIndex(model)
    kept: dict[int, nn.Module] = {}
    for name in [names] if isinstance(names, str) else names:
        kept.update((id(module), module) for module in _find(index, name).modules())
    has_half = any(parameter.dtype in HALF for _, _, parameter in index.parameters())
    handle = Handle()
    # Every module is wrapped, not only the outermost, because a checkpoint calls inner ones by themselves.
    for module in {**{id(m): m for m in index.modules.values() if has_half and kept}, **kept}.values():
        if not isinstance(module, torch.jit.ScriptModule):
            handle._install(_Forward(module, id(module) in kept, has_half))
    return handle


def _find(index: ModelIndex, name: str) -> nn.Module:
    if not isinstance(name, str):
        raise TypeError(f"names must be module names, as in report.layers, but one is a {type(name).__name__}.")
    if name == "" and name not in index.modules:
        return nn.ModuleList(index.modules.values())
    if name in index.modules:
        return index.modules[name]
    for key, root in index.modules.items():  # a shared module's second name
        if not index.parents[key] and (not key or name.startswith(f"{key}.")):
            try:
                return root.get_submodule(name.removeprefix(f"{key}.") if key else name)
            except AttributeError:
                pass
    close = difflib.get_close_matches(name, list(index.modules), 3)
    hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else "Use the names in report.layers."
    raise ValueError(f"The model has no module named {name!r}. {hint}")


class Handle:
    def __init__(self) -> None:
        self._forwards: list[_Forward] = []

    def _install(self, forward: _Forward) -> None:
        self._forwards.append(forward)
        forward.install()

    def remove(self) -> None:
        """Undo `keep_fp32`. A second call does nothing."""
        while self._forwards:
            self._forwards.pop().remove()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


class _Forward:
    """Stands in for one module's `forward`. An object, not a closure, so that a copy of the model gets its own."""

    def __init__(self, module: nn.Module, wide: bool, has_half: bool) -> None:
        self.module, self.wide, self.has_half = module, wide, has_half
        self.earlier: Any = vars(module).get("forward")
        self.buffers: dict[str, Tensor] = {}

    def install(self) -> None:
        buffers = private.buffers_of(self.module)
        if self.wide:
            self.buffers = {name: b for name, b in buffers.items() if b is not None and b.dtype in HALF}
            buffers.update({name: buffer.float() for name, buffer in self.buffers.items()})
        self.module.forward = self

    def remove(self) -> None:
        buffers = private.buffers_of(self.module)
        for name, buffer in self.buffers.items():
            now = buffers[name]
            fits = now.shape == buffer.shape and now.device == buffer.device
            buffers[name] = buffer if fits else now.to(buffer.dtype)
            buffers[name].data.copy_(now)
        outer = vars(self.module).get("forward")
        if outer is not self:  # handles may be removed in any order
            while isinstance(outer, _Forward) and outer.earlier is not self:
                outer = outer.earlier
            if isinstance(outer, _Forward):
                outer.earlier = self.earlier
            self.wide = self.has_half = False
        elif self.earlier is None:
            del self.module.forward
        else:
            self.module.forward = self.earlier

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._original())

    def _original(self) -> Callable[..., Any]:
        return self.earlier or type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.wide:
            args, kwargs = cast((args, kwargs), HALF, torch.float32)
        if not self.has_half:
            return self._compute(args, kwargs)
        with self._among_halves():
            weight = next(self.module.parameters(), None) if isinstance(self.module, nn.RNNBase) else None
            if weight is not None and weight.dtype in HALF:  # it checks its input's dtype in Python
                args, kwargs = cast((args, kwargs), (torch.float32,), weight.dtype)
            return self._compute(args, kwargs)

    def _compute(self, args: Any, kwargs: Any) -> Any:
        device = next((device for device in private.AUTOCAST_DEVICES if torch.is_autocast_enabled(device)), None)
        if device is None or not self.wide:
            return self._original()(*args, **kwargs)
        with torch.autocast(device, enabled=False):
            return self._compute(args, kwargs)

    @contextmanager
    def _among_halves(self) -> Iterator[None]:
        outer = getattr(_scope, "wide", None)
        with ExitStack() as stack:
            stack.callback(setattr, _scope, "wide", outer)
            _scope.wide = self.wide or bool(outer)
            if outer is None:
                stack.enter_context(_MixedOperands())
            if self.wide:
                for table in map(private.parameters_of, self.module.modules()):
                    halves = {name: p for name, p in table.items() if p is not None and p.dtype in HALF}
                    stack.callback(table.update, halves)
                    table.update({name: parameter.float() for name, parameter in halves.items()})
            yield


class _MixedOperands(TorchFunctionMode):
    """Reconciles fp32 and half operands: upwards inside a kept module, downwards outside."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name not in _STRICT:
            try:
                return func(*args, **kwargs)
            except RuntimeError:
                if self._half_in(args, kwargs) is None:
                    raise
        half = self._half_in(args, kwargs)
        if name.endswith("_norm") and args and args[0].dtype is half and not _scope.wide:
            half = None  # fp32 weights with a half input are a mixture that norms support
        if half is not None:
            sources: tuple[torch.dtype, ...]
            sources, target = (HALF, torch.float32) if _scope.wide else ((torch.float32,), half)
            # An op that writes to its first argument must get that very tensor.
            writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            if writes:
                sources, target = (torch.float32, *HALF), args[0].dtype
            args, kwargs = cast((args, kwargs), sources, target)
        return func(*args, **kwargs)

    @staticmethod
    def _half_in(args: Any, kwargs: Any) -> torch.dtype | None:
        dtypes = {tensor.dtype for tensor in tensors_in((args, kwargs))}
        return next((dtype for dtype in HALF if dtype in dtypes), None) if torch.float32 in dtypes else None


def cast(value: Any, sources: tuple[torch.dtype, ...], target: torch.dtype) -> Any:
    """Containers with nothing to cast stay the same objects, since the module may fill them in."""
    return map_tensors(value, lambda tensor: tensor.to(target) if tensor.dtype in sources else tensor)
