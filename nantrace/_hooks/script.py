"""Handles the patches that see a script create, clear, clip, save and free things.

Recorded call by call, the functions that touch every gradient would cost more than all the rest of a step's outline.
Each is one entry instead, or none.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from .._torch import private
from .._torch.model import gradients_of
from .._torch.unwritten import mark_as_unwritten
from . import table
from .events import call_unrecorded, in_rerun, recorder_between_units, tell

_SAVED_DEPTH = 3  # of the containers in which `torch.save` is searched for modules and tensors
_SAVED_ITEMS = 1000  # of each of those


def hook_script(undo: ExitStack) -> None:
    table.install(undo, "script", sys.modules[__name__])
    table.install(undo, "the autograd engine", sys.modules[__name__], private.open_the_engine(undo))
    undo.enter_context(nn.modules.module.register_module_module_registration_hook(_add_child))
    undo.enter_context(nn.modules.module.register_module_parameter_registration_hook(_add_weight))


def _tell_between_units(event: str, *args: Any) -> None:
    """Sends an event, except from a module's own code or from torch's recursion into submodules."""
    if recorder_between_units() is not None:
        call_unrecorded(tell, event, *args)


def make_optimizer(original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    tell("on_optimizer", optimizer)
    return call_unrecorded(original, optimizer, *args, **kwargs)


def zero_grad(original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (recorder := recorder_between_units()) is None:
        return original(owner, *args, **kwargs)
    return recorder.clear_gradients(partial(original, owner, *args, **kwargs), partial(_zero_in_place, owner))


def _zero_in_place(owner: Any) -> None:
    """Stands in for `zero_grad` in a replay. A rerun undoes a write in place, whosever gradient it is."""
    for gradient in gradients_of(owner):
        gradient.detach().zero_()


def clip(original: Callable[..., Any], /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or (recorder := recorder_between_units()) is None:
        return original(parameters, *args, **kwargs)
    weights = parameters if isinstance(parameters, Tensor) else list(parameters)
    run = partial(original, weights, *args, **kwargs)
    return recorder.call_helper(run, run)


def run_engine(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Records a backward pass that starts at the engine.

    Megatron does that, to bypass `torch.autograd.backward` and its shape check.
    """
    if private.is_torchs_call_of_the_engine(sys._getframe(2)):
        return original(*args, **kwargs)
    given = dict(zip(private.ENGINE_ARGUMENTS, args), **kwargs)
    roots, seeds = given.pop("tensors"), given.pop("grad_tensors")
    if has_torch_function(roots) and recorder_between_units() is not None:  # so that the recorder sees it
        return handle_torch_function(private.start_backward, roots, roots, seeds, **given)
    return private.start_backward(roots, seeds, **given)


def _add_child(owner: nn.Module, name: str, child: nn.Module | None) -> None:
    tell("on_child", owner, child)


def _add_weight(owner: nn.Module, name: str, weight: Any) -> None:
    tell("on_module", owner)


def copy_module(original: Callable[..., Any], module: nn.Module, state: Any) -> Any:
    result = original(module, state)
    if private.is_built(module):
        for child in private.children_of(module).values():
            tell("on_child", module, child)
    tell("on_module", module)
    return result


def state_dict(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    _tell_between_units("before_saving", [module], True)
    return call_unrecorded(original, module, *args, **kwargs)


def save(original: Callable[..., Any], /, obj: Any, *args: Any, **kwargs: Any) -> Any:
    """Checks the models before `torch.save` runs, because it empties the file before it pickles anything."""
    if recorder_between_units() is not None:
        _tell_between_units("before_saving", _saved_in(obj, _SAVED_DEPTH), True)
    return call_unrecorded(original, obj, *args, **kwargs)


def _saved_in(value: Any, depth: int) -> list[nn.Module | Tensor]:
    if isinstance(value, (nn.Module, Tensor)):
        return [value]
    if not depth or not isinstance(value, (dict, list, tuple)):
        return []
    items = value.values() if isinstance(value, dict) else value
    return [each for item in islice(items, _SAVED_ITEMS) for each in _saved_in(item, depth - 1)]


def pickle_module(original: Callable[..., Any], module: nn.Module, /) -> Any:
    """Checks a module that is being pickled, except by `copy.deepcopy`, which saves nothing."""
    if sys._getframe(2).f_globals.get("__name__") != "copy":
        _tell_between_units("before_saving", [module], False)
    return original(module)


def load_state_dict(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    _tell_between_units("before_replacing", module)
    return call_unrecorded(original, module, *args, **kwargs)


def convert(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Handles `to` and `half`, for which torch calls it on each submodule."""
    before = dict(module.named_buffers(recurse=False))
    result = load_state_dict(original, module, *args, **kwargs)
    if before and not in_rerun():
        call_unrecorded(tell, "after_cast", module, before)
    return result


def to_empty(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    result = original(module, *args, **kwargs)
    if recorder_between_units() is not None:
        recurse = kwargs.get("recurse", True)
        for tensor in (*module.parameters(recurse), *module.buffers(recurse=recurse)):
            call_unrecorded(mark_as_unwritten, tensor)
    return result


def make_tensor(original: Callable[..., Any], tensor: Tensor, /, *args: Any, **kwargs: Any) -> None:
    """Records an allocation by `torch.Tensor(3, 4)`, which no torch function mode sees. `original` does nothing."""
    is_given_a_shape = bool(args) and all(type(arg) in (int, torch.Size) for arg in args)
    if is_given_a_shape and type(tensor) is Tensor and (recorder := recorder_between_units()) is not None:
        call_unrecorded(recorder.on_allocation, tensor)


def free_memory(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _tell_between_units("before_freeing")
    return original(*args, **kwargs)


def start_thread(original: Callable[..., Any], thread: threading.Thread, /) -> Any:
    tell("on_thread", thread)
    return original(thread)
