"""Handles the patches on module calls, other units and backward passes.

Each is patched once. The thread's recorder sees a call first, and then any observers do, such as a trace.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from .._torch import private
from .._torch.patching import Shared, unpatched
from . import compiler, table, warnings
from .events import CallRecorder, call_unrecorded, in_rerun, recorder_between_units, tell, this_thread

ModuleObserver = Callable[..., Any]  # called like a patch's handler
_ABSENT: Any = object()
_recorders: list[weakref.ref[CallRecorder]] = []  # of every thread, in use or not
_module_observers: list[ModuleObserver] = []
_backward_observers: list[ModuleObserver] = []


def _patches(group: str) -> Shared:
    return Shared(lambda undo: table.install(undo, group, sys.modules[__name__]))


def _follow_registrations(undo: ExitStack) -> None:
    hooks = nn.modules.module
    undo.enter_context(hooks.register_module_module_registration_hook(_register))
    undo.enter_context(hooks.register_module_parameter_registration_hook(_register))
    undo.enter_context(hooks.register_module_buffer_registration_hook(_register_buffer))


def _register(module: nn.Module, name: str, value: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        for reference in _recorders[:]:
            if (recorder := reference()) is not None:
                recorder.before_registering(module)


def _register_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> None:
    """Handles a new buffer. Many modules set an existing buffer again at each step, which changes no layout."""
    if not torch.compiler.is_dynamo_compiling() and private.buffers_of(module).get(name) is None:
        _register(module, name, buffer)


_module_calls, _backward, _units = _patches("module calls"), _patches("backward"), _patches("units")
_registrations = Shared(_follow_registrations)


def hook_units(undo: ExitStack) -> None:
    """Hands each unit to `this_thread.recorder`, until `undo` closes."""
    _module_calls.use(undo)
    _units.use(undo)
    _registrations.use(undo)
    warnings.hook_warnings(undo)


def hook_backward(undo: ExitStack) -> None:
    _backward.use(undo)


def hook_compiled_functions(undo: ExitStack) -> None:
    _regions.use(undo)


def add_recorder(undo: ExitStack, recorder: CallRecorder) -> None:
    """Tells it of changes to modules and tensors, whichever thread makes them."""
    _recorders.append(reference := weakref.ref(recorder))
    undo.callback(_recorders.remove, reference)


def observe_modules(undo: ExitStack, observer: ModuleObserver) -> None:
    """Passes every module call of every thread through `observer`, also inside a unit."""
    _module_calls.use(undo)
    _module_observers.append(observer)
    undo.callback(_module_observers.remove, observer)


def observe_backward(undo: ExitStack, observer: ModuleObserver) -> None:
    _backward.use(undo)
    _backward_observers.append(observer)
    undo.callback(_backward_observers.remove, observer)


def _observed(observers: list[ModuleObserver], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for observer in observers:
        original = partial(observer, original)
    return original(*args, **kwargs)


def call_module(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    recorder = this_thread.recorder
    if recorder is None and not private.is_replica(module):
        tell("on_a_new_thread")
        recorder = this_thread.recorder
    if recorder is not None:
        if not recorder.inside:
            # The observers are looked up late, since the recorder may begin a live trace first.
            run = partial(_observed, _module_observers, original)
            return recorder.call_module(run, _play_module, module, args, kwargs)
        recorder.before_inner_call(module)
    if _module_observers:
        return _observed(_module_observers, original, module, *args, **kwargs)
    return original(module, *args, **kwargs)


def _play_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a module without a subclass's own `__call__`, whose work has its own entries."""
    return nn.Module.__call__(module, *args, **kwargs)


def call_method(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Handles the ways to run a module other than by calling it."""
    if (recorder := recorder_between_units()) is None:
        return original(module, *args, **kwargs)
    return recorder.call_module(original, original, module, args, kwargs)


def apply_function(original: Callable[..., Any], kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (recorder := recorder_between_units()) is None:
        return original(kind, *args, **kwargs)
    return recorder.call_function(partial(original, kind, *args, **kwargs), kind, kind.apply, args, kwargs)


def call_script_function(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (recorder := recorder_between_units()) is None:
        return original(function, *args, **kwargs)
    return recorder.call_function(partial(original, function, *args, **kwargs), function, function, args, kwargs)


def call_unpatched(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with unpatched():
        return call_unrecorded(original, *args, **kwargs)


def swap_tensors(original: Callable[..., Any], /, *args: Tensor, **kwargs: Tensor) -> Any:
    for reference in _recorders[:]:
        if (recorder := reference()) is not None:
            for tensor in (*args, *kwargs.values()):
                recorder.before_swapping(tensor)
    return call_unrecorded(original, *args, **kwargs)


def receive(original: Callable[..., Any], group: Any, tensors: list[Tensor], /, *args: Any, **kwargs: Any) -> Any:
    if (recorder := this_thread.recorder) is not None and not in_rerun():
        recorder.before_receiving(tensors)
    return original(group, tensors, *args, **kwargs)


def set_attribute(original: Callable[..., Any], module: nn.Module, name: str, value: Any) -> None:
    if module.__dict__.get(name, _ABSENT) is not value and not isinstance(value, (nn.Parameter, nn.Module)):
        for reference in _recorders[:]:
            if (recorder := reference()) is not None and not in_rerun():
                recorder.before_setting(module, name, value)
    return original(module, name, value)


def run_backward(original: Callable[..., Any], roots: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_outermost = private.current_node() is None and not in_rerun() and not private.is_recording_a_graph()
    if this_thread.recorder is None and is_outermost:
        tell("on_a_new_thread")
    if not (is_outermost and kwargs.get("accumulate_grad")):
        return call_unrecorded(_observed, _backward_observers, original, roots, *args, **kwargs)
    return call_unrecorded(_accumulate, original, roots, *args, **kwargs)


def _accumulate(original: Callable[..., Any], roots: Any, /, *args: Any, **kwargs: Any) -> Any:
    has_raised = True
    try:
        tell("before_backward", roots)
        result = _observed(_backward_observers, original, roots, *args, **kwargs)
        has_raised = False
        return result
    finally:
        tell("after_backward", has_raised)


class _CompiledFunctions(threading.local):
    recorder: CallRecorder | None = None  # the one that has recorded this thread's running function

    def enter_region(self, frame: FrameType) -> None:
        self.recorder = recorder_between_units()
        if self.recorder is not None:
            self.recorder.enter_region(frame)

    def leave_region(self, frame: FrameType) -> None:
        recorder, self.recorder = self.recorder, None
        if recorder is not None:
            recorder.leave_region(frame)


_regions = Shared(lambda undo: compiler.listen(undo, _CompiledFunctions()))
