"""Defines `keep_fp32`."""

from __future__ import annotations

import copy
import difflib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._data.failures import Attempt
from .._torch import private
from .._torch.distributed import casts_weights_to_half, rank
from .._torch.model import Model, ModelIndex
from .._torch.tensors import PLAIN, holds_codes
from .mixed_operands import HALF, MixedOperands, cast, one_mode


def keep_fp32(model: Model, names: str | Iterable[str]) -> Handle:
    """Make the named modules compute in fp32, under autocast or in a `.half()` model, and leave their outputs fp32.

    Parameters keep their identity and dtype. Half-precision buffers of those modules are fp32 until `remove()`.
    Half-precision layers elsewhere in the model take the fp32 outputs by casting them down.

    Args:
        model: A module, or a dict of named modules.
        names: Module names, as in `report.layers`. They still apply after a trainer or adapter wraps the model.

    Returns:
        A handle, also a context manager, whose `remove()` puts the model back as it was.

    Raises:
        ValueError: The model has no module of such a name.
        TypeError: A name is not a string.

    Example:
        >>> import nantrace, torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        >>> handle = nantrace.keep_fp32(model, ["1"])
        >>> with torch.autocast("cpu", torch.float16):
        ...     model[0](torch.ones(4)).dtype, model(torch.ones(4)).dtype
        (torch.float16, torch.float32)
        >>> handle.remove()
    """
    index = ModelIndex(model)
    kept: dict[int, nn.Module] = {}
    for name in [names] if isinstance(names, str) else names:
        kept.update((id(module), module) for module in find_module(index, name).modules())
    handle = Handle(list(index.roots().values()))
    for module in kept.values():
        _cover(module, handle._use, is_wide=not _is_quantised(module))
    for name, module in index.modules.items():
        parent = index.parents[name] if id(module) in kept else None
        while parent is not None and parent in index.modules:
            _follow_conversions(index.modules[parent], handle._use)
            parent = index.parents[parent]
    if kept:
        _cover_if_half(handle._roots, handle._use)
        if rank() is not None:
            _look_again_at_the_first_call(handle._roots, handle._use)
    return handle


def is_kept_in_fp32(module: nn.Module) -> bool:
    methods = (method for method in vars(module).values() if isinstance(method, _Installed))
    return any(method.args[0].is_wide and method.args[0].use.is_live for method in methods)


def find_module(index: ModelIndex, name: str) -> nn.Module:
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
    for inner in inside_wrappers(index):
        if f"{inner}.{name}" in index.modules:
            return index.modules[f"{inner}.{name}"]
    close = difflib.get_close_matches(name, list(index.modules), 3)
    hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else "Use the names in report.layers."
    raise ValueError(f"The model has no module named {name!r}. {hint}")


def inside_wrappers(index: ModelIndex) -> list[str]:
    """Returns the names of the wrapped models, outermost first.

    A wrapper is a module whose weights are all one child's.
    """
    names, name = [], ""
    while (module := index.modules.get(name)) is not None and not list(module.parameters(recurse=False)):
        children = [child for child, parent in index.parents.items() if parent == name and child != name]
        with_weights = [child for child in children if next(index.modules[child].parameters(), None) is not None]
        if len(with_weights) != 1:
            break
        names.append(name := with_weights[0])
    return names


@dataclass(eq=False)
class _Use:
    """One call of `keep_fp32`. If it ends while another's stand-ins cover its own, its own only forward calls."""

    is_live: bool = True


class Handle:
    """What `keep_fp32` returns. It is also a context manager."""

    def __init__(self, roots: list[nn.Module]) -> None:
        self._roots, self._use = roots, _Use()

    def remove(self) -> None:
        """Undoes `keep_fp32`. A second call does nothing."""
        self._use.is_live = False
        for module in _modules_in(self._roots):
            for stand_in in _stand_ins_of(module, self._use):
                stand_in.narrow_buffers()
            for name in list(vars(module)):
                _drop_idle(module, name)

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


class _StandIn:
    """Replaces one method of one module. It is an object, not a closure, so that a copy of the module gets its own."""

    def __init__(self, module: nn.Module, name: str, use: _Use, is_wide: bool = False) -> None:
        self.module, self.name, self.use = module, name, use
        self.is_wide, self.has_half, self.is_quantised = is_wide, False, False
        self.looks_for_half = False  # in the whole model, at its next call
        self.earlier: Any = vars(module).get(name)
        self.half_buffers: dict[str, Tensor] = {}

    def install(self, run: Callable[..., Any]) -> None:
        vars(self.module)[self.name] = _Installed(run, self)

    @property
    def widened_modules(self) -> list[nn.Module]:
        """Returns the modules whose half-precision weights are cast to fp32 while this one runs."""
        if not self.is_wide:
            return []
        return [inner for inner in self.module.modules() if not _is_quantised(inner)]

    def original(self, *args: Any, **kwargs: Any) -> Any:
        if self.earlier is None:
            return getattr(type(self.module), self.name)(self.module, *args, **kwargs)
        return self.earlier(*args, **kwargs)

    def widen_buffers(self, exact: dict[str, Tensor]) -> None:
        """Casts the module's half buffers to fp32. `exact` holds their values from before a conversion rounded them."""
        buffers = private.buffers_of(self.module)
        for name, buffer in buffers.items():
            if _is_half(buffer):
                self.half_buffers[name] = buffer
                source = exact[name] if name in exact and not exact[name].is_meta else buffer
                buffers[name] = source.to(buffer.device, torch.float32)

    def narrow_buffers(self) -> None:
        buffers = private.buffers_of(self.module)
        while self.half_buffers:
            name, half = self.half_buffers.popitem()
            now = buffers[name]
            fits = now.shape == half.shape and now.device == half.device
            buffers[name] = half if fits else now.to(half.dtype)
            buffers[name].data.copy_(now)


class _Installed(partial[Any]):
    """An installed stand-in. It is a partial, which the compiler can trace through."""

    @property
    def __signature__(self) -> inspect.Signature:
        stand_in = self.args[0]
        unbound = getattr(type(stand_in.module), stand_in.name, None)
        return inspect.signature(stand_in.earlier or unbound.__get__(stand_in.module))  # type: ignore[union-attr]


def _modules_in(roots: list[nn.Module]) -> list[nn.Module]:
    modules = (module for root in roots for module in root.modules())
    return [module for module in modules if not isinstance(module, private.wrapper_types())]


def _stand_ins_of(module: nn.Module, use: _Use) -> list[_StandIn]:
    found = []
    for method in vars(module).values():
        while isinstance(method, _Installed):
            if method.args[0].use is use:
                found.append(method.args[0])
            method = method.args[0].earlier
    return found


def _forward_of(module: nn.Module, use: _Use) -> _StandIn | None:
    others = (private.CONVERT, private.REPLICATE)
    return next((stand_in for stand_in in _stand_ins_of(module, use) if stand_in.name not in others), None)


def _drop_idle(module: nn.Module, name: str) -> None:
    while isinstance(top := vars(module).get(name), _Installed) and not top.args[0].use.is_live:
        if (earlier := top.args[0].earlier) is None:
            del vars(module)[name]
        else:
            vars(module)[name] = earlier


def _cover(module: nn.Module, use: _Use, is_wide: bool) -> _StandIn | None:
    """Installs a stand-in for the module's forward. Inner modules need one too, as a checkpoint calls them directly."""
    if isinstance(module, torch.jit.ScriptModule):
        return None
    forward = _StandIn(module, private.innermost_forward(module), use, is_wide)
    forward.is_quantised = _is_quantised(module)
    forward.install(_run)
    _follow_conversions(module, use)
    if is_wide:
        forward.widen_buffers({})
    return forward


def _follow_conversions(module: nn.Module, use: _Use) -> None:
    is_followed = any(stand_in.name == private.CONVERT for stand_in in _stand_ins_of(module, use))
    if not is_followed and not isinstance(module, torch.jit.ScriptModule):
        _StandIn(module, private.CONVERT, use).install(_convert)
        _StandIn(module, private.REPLICATE, use).install(_replicate)


def _cover_if_half(roots: list[nn.Module], use: _Use) -> None:
    """Covers every module if there are half-precision weights, because the other layers must then cast their inputs."""
    has_half = any(weight.dtype in HALF for root in roots for weight in root.parameters())
    if has_half or any(casts_weights_to_half(module) for root in roots for module in root.modules()):
        for module in _modules_in(roots):
            if (forward := _forward_of(module, use) or _cover(module, use, is_wide=False)) is not None:
                forward.has_half = True


def _look_again_at_the_first_call(roots: list[nn.Module], use: _Use) -> None:
    """Checks for half weights again at the first call, because FSDP's mixed precision may be applied later."""
    for root in roots:
        if (forward := _forward_of(root, use) or _cover(root, use, is_wide=False)) is not None:
            forward.looks_for_half = True


def _convert(stand_in: _StandIn, /, *args: Any, **kwargs: Any) -> Any:
    """Handles `.half()` and `.to()`, and keeps the buffers of a kept module in fp32."""
    module, use = stand_in.module, stand_in.use
    exact = {name: buffer for name, buffer in private.buffers_of(module).items() if buffer is not None}
    result = stand_in.original(*args, **kwargs)
    if use.is_live:
        if (forward := _forward_of(module, use)) is not None and forward.is_wide:
            forward.widen_buffers(exact)
        _cover_if_half([module], use)
    return result


def _replicate(stand_in: _StandIn) -> nn.Module:
    """Binds the stand-ins to an `nn.DataParallel` replica. The copied ones would still run the original module."""
    replica: nn.Module = stand_in.original()
    for name, method in list(vars(replica).items()):
        vars(replica)[name] = _moved_to(replica, method)
    return replica


def _moved_to(replica: nn.Module, method: Any) -> Any:
    if not isinstance(method, _Installed):
        return method
    twin = copy.copy(method.args[0])
    twin.module, twin.earlier, twin.half_buffers = replica, _moved_to(replica, twin.earlier), {}
    return _Installed(method.func, twin)


def _run(forward: _StandIn, /, *args: Any, **kwargs: Any) -> Any:
    module = forward.module
    if not forward.use.is_live:
        return forward.original(*args, **kwargs)
    if forward.looks_for_half and not torch.compiler.is_compiling():
        forward.looks_for_half = False
        _cover_if_half([module], forward.use)
    if forward.is_wide:
        args, kwargs = cast((args, kwargs), HALF, torch.float32)
    if not forward.has_half:
        return _compute(forward, args, kwargs)
    # A recurrent layer checks its input's dtype in Python, and a quantised one has no kernel for another.
    if not forward.is_wide and (forward.is_quantised or isinstance(module, nn.RNNBase)):
        if _is_half(weight := next(module.parameters())):
            args, kwargs = cast((args, kwargs), (torch.float32,), weight.dtype)
    tables = [private.parameters_of(inner) for inner in forward.widened_modules]
    halves = [(table, name, weight) for table in tables for name, weight in table.items() if _is_half(weight)]
    for table, name, weight in halves:
        table[name] = weight.float()
    try:
        if torch.compiler.is_compiling():
            with MixedOperands(forward.is_wide):
                return _compute(forward, args, kwargs)
        with one_mode(forward.is_wide):
            return _compute(forward, args, kwargs)
    finally:
        for table, name, weight in halves:
            table[name] = weight


def _compute(forward: _StandIn, args: Any, kwargs: Any) -> Any:
    if forward.is_wide:
        for device in private.AUTOCAST_DEVICES:
            if torch.is_autocast_enabled(device):
                with torch.autocast(device, enabled=False):
                    return _compute(forward, args, kwargs)
    return forward.original(*args, **kwargs)


def _is_quantised(module: nn.Module) -> bool:
    """Returns whether a weight claims to be half precision but cannot be cast to fp32. Such a module is not changed."""
    for weight in private.parameters_of(module).values():
        if type(weight) not in PLAIN and _is_half(weight) and (holds_codes(weight) or not _can_be_widened(weight)):
            return True
    return False


_widens: dict[type, bool] = {}


def _can_be_widened(weight: Tensor) -> bool:
    if type(weight) not in _widens:
        with Attempt() as attempt:
            _widens[type(weight)] = weight.detach().float().dtype is torch.float32
        if attempt.kind:
            _widens[type(weight)] = False
    return _widens[type(weight)]


def _is_half(tensor: Tensor | None) -> bool:
    """Returns whether the tensor is half precision. An offloaded meta tensor counts only once it has been loaded."""
    return tensor is not None and tensor.dtype in HALF and not tensor.is_meta
