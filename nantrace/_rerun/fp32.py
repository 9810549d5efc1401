"""The front door: `keep_fp32`."""

from __future__ import annotations

import difflib
import inspect
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._torch import private
from .._torch.containers import map_tensors
from .._torch.model import Model, ModelIndex

HALF = (torch.float16, torch.bfloat16)
# Functions that refuse a mixture of fp32 and half operands. Any other is given one more try if it does so.
_NORMS = frozenset({"layer_norm", "group_norm", "batch_norm", "instance_norm", "rms_norm"})
_STRICT = _NORMS | frozenset(
    """linear bilinear matmul __matmul__ mm bmm mv dot addmm baddbmm einsum conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d prelu
    scaled_dot_product_attention multi_head_attention_forward lstm_cell gru_cell""".split()
)
# The compiler cannot read a builtin's name.
_NAMES = {getattr(o, name): name for o in (torch, nn.functional, Tensor) for name in _STRICT if hasattr(o, name)}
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
        self.name = private.innermost_forward(module)
        self.earlier: Any = vars(module).get(self.name)
        self.buffers: dict[str, Tensor] = {}

    def install(self) -> None:
        buffers = private.buffers_of(self.module)
        if self.wide:
            self.buffers = {name: buffer for name, buffer in buffers.items() if _is_half(buffer)}
            buffers.update({name: buffer.float() for name, buffer in self.buffers.items()})
        setattr(self.module, self.name, _Installed(_run, self))

    def remove(self) -> None:
        buffers = private.buffers_of(self.module)
        for name, buffer in self.buffers.items():
            now = buffers[name]
            fits = now.shape == buffer.shape and now.device == buffer.device
            buffers[name] = buffer if fits else now.to(buffer.dtype)
            buffers[name].data.copy_(now)
        self.wide = self.has_half = False  # it may lie under another, and then it stays, doing nothing
        while isinstance(top := vars(self.module).get(self.name), _Installed) and top.args[0].is_idle():
            earlier = top.args[0].earlier
            delattr(self.module, self.name) if earlier is None else setattr(self.module, self.name, earlier)

    def is_idle(self) -> bool:
        return not (self.wide or self.has_half)

    def original(self, *args: Any, **kwargs: Any) -> Any:
        if self.earlier is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.earlier(*args, **kwargs)


class _Installed(partial[Any]):
    """A partial, which the compiler can see through."""

    @property
    def __signature__(self) -> inspect.Signature:
        forward = self.args[0]
        return inspect.signature(forward.earlier or type(forward.module).forward.__get__(forward.module))


def _run(forward: _Forward, /, *args: Any, **kwargs: Any) -> Any:
    module = forward.module
    if forward.wide:
        args, kwargs = cast((args, kwargs), HALF, torch.float32)
    if not forward.has_half:
        return _compute(forward, args, kwargs)
    if isinstance(module, nn.RNNBase) and not forward.wide and _is_half(weight := next(module.parameters())):
        args, kwargs = cast((args, kwargs), (torch.float32,), weight.dtype)  # it checks its input's dtype in Python
    tables = [private.parameters_of(inner) for inner in module.modules()] if forward.wide else []
    halves = [(table, name, weight) for table in tables for name, weight in table.items() if _is_half(weight)]
    for table, name, weight in halves:
        table[name] = weight.float()
    try:
        if torch.compiler.is_compiling():
            with _MixedOperands(forward.wide):
                return _compute(forward, args, kwargs)
        with _one_mode(forward.wide):
            return _compute(forward, args, kwargs)
    finally:
        for table, name, weight in halves:
            table[name] = weight


def _compute(forward: _Forward, args: Any, kwargs: Any) -> Any:
    for device in private.AUTOCAST_DEVICES if forward.wide else ():
        if torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                return _compute(forward, args, kwargs)
    return forward.original(*args, **kwargs)


def _is_half(tensor: Tensor | None) -> bool:
    """An offloaded one is a meta tensor, and is widened only once its module has loaded it."""
    return tensor is not None and tensor.dtype in HALF and not tensor.is_meta


@contextmanager
def _one_mode(wide: bool) -> Iterator[None]:
    """One for each module that is running would cost every op as many detours."""
    with ExitStack() as stack:
        mode = getattr(_scope, "mode", None)
        if mode is None:
            stack.callback(setattr, _scope, "mode", None)
            mode = _scope.mode = stack.enter_context(_MixedOperands(wide))
        stack.callback(setattr, mode, "wide", mode.wide)
        mode.wide = mode.wide or wide
        yield


class _MixedOperands(TorchFunctionMode):
    """Reconciles fp32 and half operands: upwards inside a kept module, downwards outside."""

    def __init__(self, wide: bool) -> None:
        self.wide = wide

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _NAMES.get(func, "") if torch.compiler.is_compiling() else getattr(func, "__name__", "")
        if name not in _STRICT:
            if torch.compiler.is_compiling():
                return func(*args, **kwargs)
            try:
                return func(*args, **kwargs)
            except RuntimeError:
                if _half_beside_fp32(args, kwargs) is None:
                    raise
        half = _half_beside_fp32(args, kwargs)
        if name in _NORMS and args and args[0].dtype is half and not self.wide:
            half = None  # fp32 weights with a half input are a mixture that norms support
        if half is not None:
            sources: tuple[torch.dtype, ...]
            sources, target = (HALF, torch.float32) if self.wide else ((torch.float32,), half)
            # An op that writes to its first argument must get that very tensor.
            if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
                sources, target = (torch.float32, *HALF), args[0].dtype
            args, kwargs = cast((args, kwargs), sources, target)
        return func(*args, **kwargs)


def _half_beside_fp32(args: Any, kwargs: Any) -> torch.dtype | None:
    dtypes = [arg.dtype for arg in private.pytree_leaves((args, kwargs)) if isinstance(arg, Tensor)]
    halves = [dtype for dtype in HALF if dtype in dtypes]
    return halves[0] if halves and torch.float32 in dtypes else None


def cast(value: Any, sources: tuple[torch.dtype, ...], target: torch.dtype) -> Any:
    """Containers with nothing to cast stay the same objects, since the module may fill them in."""
    walk = private.pytree_map if torch.compiler.is_compiling() else map_tensors
    return walk(value, lambda tensor: tensor.to(target) if tensor.dtype in sources else tensor)
