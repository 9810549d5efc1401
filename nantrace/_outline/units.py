"""The patches that tell a thread's recorder where a unit begins and ends."""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from .._rerun import in_rerun, modules_within_reach
from .._torch import compiler, private
from .._torch.compiler import patch_unseen
from .._torch.patching import Shared, patch
from . import loaders
from .entries import Role
from .recorder import Recorder

_ABSENT: Any = object()
# A torch function mode would turn it off, if their `forward` were called directly.
_WITH_A_FAST_PATH = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)


class _Thread(threading.local):
    recorder: Recorder | None = None
    in_region: Recorder | None = None


this_thread = _Thread()
_recorders: list[weakref.ref[Recorder]] = []  # of every thread, in use or not
_starters: list[Callable[[], Recorder | None]] = []
_modules_of_function: weakref.WeakKeyDictionary[Any, list[weakref.ref[nn.Module]]] = weakref.WeakKeyDictionary()


def follow_units(undo: ExitStack, recorder: Recorder) -> None:
    """Until `undo` closes. The recorder notes units while it is `this_thread.recorder`."""
    _patches.use(undo)
    _recorders.append(reference := weakref.ref(recorder))
    undo.callback(_recorders.remove, reference)


def follow_new_threads(undo: ExitStack, start: Callable[[], Recorder | None]) -> None:
    """`start` is called when a thread that has no recorder calls a module."""
    _patches.use(undo)
    _starters.append(start)
    undo.callback(_starters.remove, start)


def follow_module_calls(undo: ExitStack) -> None:
    """Also to be called after a live trace has made its own patch, since that trace may end inside ours."""
    patch_unseen(undo, *private.OUTER_MODULE_CALL, _call_module)


def follow_compiled_functions(undo: ExitStack) -> None:
    _regions.use(undo)


def _install(undo: ExitStack) -> None:
    follow_module_calls(undo)
    patch_unseen(undo, nn.Module, "__setattr__", _set_attribute)
    patch_unseen(undo, *private.FUNCTION_APPLY, _apply_function)
    patch_unseen(undo, *private.FUNCTIONAL_CALL, _call_as_a_unit)
    for scripted in (torch.jit.ScriptFunction, torch.ScriptMethod):
        patch_unseen(undo, scripted, "__call__", _call_script_function)
    patch(undo, torch.utils, "swap_tensors", _swap_tensors)
    for kind in _WITH_A_FAST_PATH:
        patch_unseen(undo, kind, "forward", _call_as_a_unit)
    for owner, name in (*private.script_compilers(), (torch.export, "export")):
        patch(undo, owner, name, _without_our_patches)
    for owner, name in private.LOADER_INTERNALS:
        patch_unseen(undo, owner, name, leave_out)
    loaders.follow(undo)
    patch_unseen(undo, *private.LOADER_NEXT, _next_batch)


_patches = Shared(_install)


def recorder_between_units() -> Recorder | None:
    recorder = this_thread.recorder
    return None if recorder is None or recorder.inside else recorder


def leave_out(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A patch for code that a replay must not run. What it returns is data."""
    if (recorder := recorder_between_units()) is None:
        return original(*args, **kwargs)
    with recorder.left_out():
        return original(*args, **kwargs)


def _call_module(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    recorder = this_thread.recorder
    if recorder is None and _starters and not private.is_replica(module):
        recorder = _starters[0]()
    if recorder is not None and recorder.around_modules is not None:
        original = partial(recorder.around_modules, original)
    if recorder is None or recorder.inside:
        return original(module, *args, **kwargs)
    recorder.on = True  # it is still paused if an optimizer's step has raised
    outermost = nn.Module.__call__

    def run() -> Any:
        if nn.Module.__call__ is outermost:
            return original(module, *args, **kwargs)
        return nn.Module.__call__(module, *args, **kwargs)  # a live trace has just begun or ended

    return recorder.call_unit(run, Role.MODULE, module, [module], partial(_play_module, module), args, kwargs)


def _play_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """What a subclass does in a `__call__` of its own has entries of its own."""
    return nn.Module.__call__(module, *args, **kwargs)


def _apply_function(original: Callable[..., Any], kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (recorder := recorder_between_units()) is None:
        return original(kind, *args, **kwargs)
    return recorder.call_unit(partial(original, kind, *args, **kwargs), Role.UNIT, kind, [], kind.apply, args, kwargs)


def _call_script_function(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (recorder := recorder_between_units()) is None:
        return original(function, *args, **kwargs)
    run = partial(original, function, *args, **kwargs)
    return recorder.call_unit(run, Role.UNIT, function, [], function, args, kwargs)


def _without_our_patches(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For what reads or traces a module's code."""
    with compiler.unpatched():
        return leave_out(original, *args, **kwargs)


def _call_as_a_unit(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """For other ways to run a module than by calling it."""
    if (recorder := recorder_between_units()) is None:
        return original(module, *args, **kwargs)
    play = partial(original, module)
    return recorder.call_unit(partial(play, *args, **kwargs), Role.MODULE, module, [module], play, args, kwargs)


def _next_batch(original: Callable[..., Any], iterator: Any) -> Any:
    recorder = this_thread.recorder
    if recorder is not None and recorder.unit is not None:
        recorder.outline.obstacle = "a module drew a batch from a loader"
    return leave_out(original, iterator)


def _swap_tensors(original: Callable[..., Any], *args: Tensor, **kwargs: Tensor) -> Any:
    """It refuses a tensor that is referred to weakly."""
    for reference in _recorders[:]:
        if (recorder := reference()) is not None:
            for tensor in (*args, *kwargs.values()):
                recorder.outline.let_go_of(tensor)
    return leave_out(original, *args, **kwargs)


def _set_attribute(original: Callable[..., Any], module: nn.Module, name: str, value: Any) -> None:
    if module.__dict__.get(name, _ABSENT) is not value and not isinstance(value, (nn.Parameter, nn.Module)):
        for reference in _recorders[:]:
            if (recorder := reference()) is not None and not in_rerun():
                recorder.note_attribute(module, name, value)
    return original(module, name, value)


class _CompiledFunctions:
    def enter_region(self, frame: FrameType) -> None:
        if (recorder := recorder_between_units()) is None:
            return
        this_thread.in_region = recorder
        recorder.step_in()
        with recorder.guard("note a compiled function"):
            function, compile, args, kwargs = compiler.call_in(frame)
            modules = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, nn.Module)] + _modules_of(function)
            recorder.begin_unit(Role.UNIT, function, modules, partial(_play_compiled, function, compile), args, kwargs)

    def leave_region(self, frame: FrameType) -> None:
        recorder, this_thread.in_region = this_thread.in_region, None
        if recorder is not None:
            recorder.end_unit(compiler.result_in(frame))
            recorder.listener.after_compiled_function()
            recorder.step_out()


_regions = Shared(lambda undo: compiler.listen(undo, _CompiledFunctions()))


def _play_compiled(function: Any, compile: Callable[[Any], Any], /, *args: Any, **kwargs: Any) -> Any:
    return compile(function)(*args, **kwargs)


def _modules_of(function: Callable[..., Any]) -> list[nn.Module]:
    """Their calls cannot be seen in compiled code, so they are looked for once."""
    if function not in _modules_of_function:
        _modules_of_function[function] = [weakref.ref(module) for module in modules_within_reach(function)]
    return [module for reference in _modules_of_function[function] if (module := reference()) is not None]
