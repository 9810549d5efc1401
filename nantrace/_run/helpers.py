"""Patches on the helpers through which a script makes, clears, clips, saves and frees things.

Noted call by call, those that touch every gradient would cost more than all the rest of a step's outline. Each is one
entry instead, or none.
"""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad

from .._monitor import hooks, weights_of
from .._outline import leave_out
from .._rerun import in_rerun
from .._torch import private
from .._torch.compiler import patch_unseen
from .._torch.model import gradient_of

if TYPE_CHECKING:
    from .training import Training


def follow_helpers(undo: ExitStack, training: Training) -> None:
    helpers = _Helpers(undo, training)
    patches: list[Any] = [
        (torch.optim.Optimizer, "add_param_group", helpers.note_optimizer),
        (torch.optim.Optimizer, "__setstate__", helpers.note_optimizer),
        (torch.optim.Optimizer, "zero_grad", helpers.clear),
        (nn.Module, "zero_grad", helpers.clear),
        (nn.utils, "clip_grad_norm_", helpers.clip),
        (clip_grad, "clip_grad_norm_", helpers.clip),
        (torch.amp.GradScaler, "__init__", helpers.note_scaler),
        (nn.Module, "__setstate__", helpers.copy_module),
        (nn.Module, "state_dict", helpers.save_weights),
        (nn.Module, "load_state_dict", helpers.replace_weights),
        (*private.MODULE_CONVERSION, helpers.convert),
        (gc, "collect", helpers.free_memory),
        (torch.cuda, "empty_cache", helpers.free_memory),
        (threading.Thread, "start", helpers.start_thread),
    ]
    for owner, name, replacement in patches:
        patch_unseen(undo, owner, name, replacement)
    undo.enter_context(nn.modules.module.register_module_module_registration_hook(helpers.add_child))
    undo.enter_context(nn.modules.module.register_module_parameter_registration_hook(helpers.add_weight))


class _Helpers:
    def __init__(self, undo: ExitStack, training: Training) -> None:
        self.undo, self.training = undo, training
        self._scalers: weakref.WeakSet[type] = weakref.WeakSet()

    def note_optimizer(self, original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self.training.optimizers.add(optimizer)
        return leave_out(original, optimizer, *args, **kwargs)

    def clear(self, original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(original, owner, *args, **kwargs)
        if (monitor := self.training.between_units()) is None:
            return run()
        if not monitor.step.passes:  # a replay starts from clean gradients anyway
            return leave_out(run)
        leave_out(monitor.before_gradients_change)
        return monitor.recorder.call_helper(run, partial(_clear, owner))

    def clip(self, original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or (monitor := self.training.between_units()) is None:
            return original(parameters, *args, **kwargs)
        weights = parameters if isinstance(parameters, Tensor) else list(parameters)
        run = partial(original, weights, *args, **kwargs)
        return monitor.recorder.call_helper(run, run)

    def note_scaler(self, original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        """A subclass may have methods of its own, which do not call these of its base."""
        if (kind := type(scaler)) not in self._scalers:
            self._scalers.add(kind)
            if kind is not torch.amp.GradScaler:
                hooks.follow_scaler(self.undo, kind)
            patch_unseen(self.undo, kind, "scale", self.scale)
            patch_unseen(self.undo, kind, "unscale_", self.unscale)
            patch_unseen(self.undo, kind, "update", leave_out)
        return original(scaler, *args, **kwargs)

    def scale(self, original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if (monitor := self.training.between_units()) is not None and scaler.is_enabled():
            monitor.scaler = scaler
        return original(scaler, *args, **kwargs)

    def unscale(self, original: Callable[..., Any], scaler: Any, optimizer: Any) -> Any:
        if (monitor := self.training.between_units()) is None or not scaler.is_enabled():
            return original(scaler, optimizer)
        return monitor.recorder.call_helper(partial(original, scaler, optimizer), partial(_unscale, scaler, optimizer))

    def add_child(self, owner: nn.Module, name: str, child: nn.Module | None) -> None:
        self.training.finder.note_child(owner, child)

    def add_weight(self, owner: nn.Module, name: str, weight: Any) -> None:
        self._note_new(owner)

    def copy_module(self, original: Callable[..., Any], module: nn.Module, state: Any) -> Any:
        result = original(module, state)
        if private.is_built(module):
            for child in private.children_of(module).values():
                self.training.finder.note_child(module, child)
        self._note_new(module)
        return result

    def _note_new(self, module: nn.Module) -> None:
        self.training.finder.note(module)
        if (monitor := self.training.between_units()) is not None and id(module) not in monitor.outline.state.modules:
            leave_out(monitor.let_go, of_the_model=True)

    def convert(self, original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Torch calls it for each submodule, behind `to` and `half`."""
        before = dict(module.named_buffers(recurse=False))
        result = self.replace_weights(original, module, *args, **kwargs)
        if before and not in_rerun() and not self.training.has_stood_down:
            with self.training.notes("check a cast of a module"):
                leave_out(self.training.run.remarks.note_cast, module, before)
        return result

    def replace_weights(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (monitor := self.training.between_units()) is not None:
            leave_out(monitor.let_go, of_the_model=False)
        return leave_out(original, *args, **kwargs)

    def free_memory(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The script may just have dropped its model."""
        if (monitor := self.training.between_units()) is not None:
            leave_out(monitor.let_go, of_the_model=True)
        return original(*args, **kwargs)

    def start_thread(self, original: Callable[..., Any], thread: threading.Thread) -> Any:
        self.training.note_thread(thread)
        return original(thread)

    def save_weights(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.training.refuse_spoilt_weights()
        if (monitor := self.training.between_units()) is not None:
            leave_out(monitor.before_saving)
        return leave_out(original, *args, **kwargs)


def _gradients_of(owner: Any) -> list[Tensor]:
    return [gradient for weight in weights_of(owner) if (gradient := gradient_of(weight)) is not None]


def _clear(owner: Any) -> None:
    """In place, which a rerun undoes whosever gradient it is."""
    for gradient in _gradients_of(owner):
        gradient.detach().zero_()


def _unscale(scaler: Any, optimizer: Any) -> None:
    """The scaler's own method would count it."""
    scale = scaler.get_scale()
    for gradient in _gradients_of(optimizer):
        gradient.detach().div_(scale)
