"""Finds a script's steps, and traces them one capture after another."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from .._capture import Capture
from .._data.failures import Guard
from .._torch import private
from .._torch.containers import tensors_in
from .._torch.deepspeed import around_every_update
from .._torch.finder import Finder
from .._torch.patching import patch
from .._watch import hooks
from .verdicts import Judge

# In ops. Memory stays flat because a capture ends once it is this long, as soon as nothing would be lost by that.
_LONG, _VERY_LONG = 10_000, 800_000
_DROPPED_GRAPHS = 8  # so many make it an evaluation without no_grad


class _Token:
    """Lives as long as the autograd graph that holds it."""


class Follower:
    """A step ends where an optimizer is stepped or a scaler skips it; with no optimizer, at each backward pass."""

    def __init__(self, judge: Judge, first: int, guard: Guard) -> None:
        self.judge, self.first, self.guard = judge, first, guard
        self.finder, self.step = Finder(), 0
        self._capture: Capture | None = None
        self._thread, self._process = threading.get_ident(), os.getpid()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._graphs: list[weakref.ref[_Token]] = []  # of the forward passes since the last backward pass
        self._depth = 0  # of module calls and backward passes
        self._uncounted = self._updated = self._scaler_is_stepping = self._ended = self._follows_engines = False
        self._for_the_run, self._for_the_capture = ExitStack(), ExitStack()
        undo = self._for_the_run
        hooks.listen(self, None)
        undo.callback(hooks.stop_listening, self)
        patch(undo, torch.optim.Optimizer, "add_param_group", self._note_optimizer)
        patch(undo, torch.amp.GradScaler, "step", self._scaler_step)
        patch(undo, torch.amp.GradScaler, "update", self._scaler_update)
        undo.enter_context(nn.modules.module.register_module_module_registration_hook(self._note_owner))
        undo.enter_context(nn.modules.module.register_module_parameter_registration_hook(self._note_new_weight))
        self._begin()

    def _is_ours(self) -> bool:
        here = (threading.get_ident(), os.getpid()) == (self._thread, self._process)
        return here and not self._ended and not private.is_being_traced()

    def _begin(self) -> None:
        """Our own patches go on last, so that a capture can end and the next begin inside them."""
        if self.step >= self.first:
            self._capture = Capture(self.finder, host=self._give_way, compiled=True)
            self._capture.start()
            patch(self._for_the_capture, *self._capture.module_call, self._call_module)
        patch(self._for_the_capture, *private.ENGINE, self._backward)

    def _end(self, error: BaseException | None = None, last: bool = False) -> Callable[[], bool]:
        """The function judges what was captured."""
        capture, self._capture = self._capture, None
        self._for_the_capture.close()
        updated, self._updated = self._updated, False
        self._graphs.clear()
        if capture is None:
            return lambda: False
        record, finite = capture.finish(error)(), capture.all_finite()
        # The step has been counted already, if this stretch holds its update.
        step = self.step - (self.step > 0 and not self._uncounted and (updated or bool(record.passes)))
        return lambda: self.judge.judge(record, finite, step, updated, last)

    def _cut(self) -> None:
        """A mode that the script has put on top of ours would be taken off in its place, so the cut then waits."""
        capture = self._capture
        if capture is None and self.step < self.first:
            return
        if capture and capture.regions and capture.regions.inside:
            capture.regions.on_exit = self._cut
            return
        if self._depth or private.is_capturing() or not private.is_top_mode(capture.mode if capture else None):
            return
        with self.guard("follow a step") as attempt:
            self._end()()
            self._begin()
        if attempt.kind:
            self._stand_down()

    def _stand_down(self) -> None:
        self._ended = True
        with self.guard("stand down"):
            self._end()
        self._for_the_run.close()

    def _give_way(self) -> None:
        self.guard.note("was started by the script itself")
        self._stand_down()

    def finish(self, error: BaseException | None) -> Callable[[], bool]:
        """The function prints what there is to say, and tells whether the last step failed."""
        judge: Callable[[], bool] | None = None
        if self._is_ours():
            with self.guard("check the last step"):
                judge = self._end(error, last=True)
            self._stand_down()

        def conclude() -> bool:
            with self.guard("check the last step"):
                if judge and judge():
                    return True
                if judge:
                    self.judge.summarise(self.step, self.first)
            return False

        return conclude

    def _count(self) -> None:
        """A second optimizer on the same gradients makes no second step."""
        self.step += self._uncounted
        self._uncounted = False

    def before_step(self, optimizer: Any) -> None:
        if self._capture is not None and (self._is_ours() or private.current_node()):
            if not self._capture.context.index.modules:
                for root in self.finder.known_roots():
                    self._capture.adopt(root, True)
            self._capture.stored.before_step(optimizer)

    def after_step(self, optimizer: Any) -> None:
        if self._is_ours() or private.current_node():
            self._updated = True
            if self._capture is not None:
                self._capture.stored.after_step(optimizer)
            if not (self._scaler_is_stepping or self._depth):
                self._count()
                self._cut()

    def _scaler_step(self, step: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self._is_ours() and scaler.is_enabled()):
            return step(scaler, *args, **kwargs)
        self._scaler_is_stepping = True
        try:
            return step(scaler, *args, **kwargs)
        finally:
            self._scaler_is_stepping = False
            self._count()

    def _scaler_update(self, update: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        """By now every optimizer has had its turn."""
        if self._is_ours() and scaler.is_enabled():
            self._count()
            self._cut()
        return update(scaler, *args, **kwargs)

    def _engine_update(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed is its own scaler."""
        if not self._is_ours():
            return update(*args, **kwargs)
        self._scaler_is_stepping = True
        try:
            result = update(*args, **kwargs)
        finally:
            self._scaler_is_stepping = False
        self._count()
        self._cut()
        return result

    def _backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._is_ours():
            return original(*args, **kwargs)
        self._follows_engines = self._follows_engines or around_every_update(self._for_the_run, self._engine_update)
        self._depth, updated_before = self._depth + 1, self._updated
        try:
            result = original(*args, **kwargs)
        finally:
            self._depth -= 1
        keeps_graph = any(args[2:4]) or kwargs.get("keep_graph") or kwargs.get("create_graph")
        if not self._depth:
            self._uncounted = True
            if self._updated > updated_before or not (self._optimizers or keeps_graph):
                self._count()
                self._cut()
            elif not keeps_graph and kwargs.get("accumulate_grad"):
                self._graphs.clear()
        return result

    def _call_module(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._depth or not self._is_ours():
            return original(module, *args, **kwargs)
        if (capture := self._capture) is not None and self._is_long_enough(capture):
            self._cut()
            if self._capture is not capture:
                return getattr(nn.Module, capture.module_call[1])(module, *args, **kwargs)
        self._depth += 1
        try:
            result = original(module, *args, **kwargs)
        finally:
            self._depth -= 1
        if torch.is_grad_enabled():
            with self.guard("follow a forward pass"), private.Quiet():
                node: Any = next((tensor.grad_fn for tensor in tensors_in(result) if tensor.grad_fn), None)
                if node is not None:
                    self._graphs.append(weakref.ref(node.metadata.setdefault("nantrace", _Token())))
        return result

    def _is_long_enough(self, capture: Capture) -> bool:
        length = capture.context.position.order
        if not _LONG < length <= _VERY_LONG:
            return length > _VERY_LONG
        dropped = sum(graph() is None for graph in self._graphs[:: max(1, len(self._graphs) // 64)])
        if self._graphs and dropped < _DROPPED_GRAPHS:
            return False  # a backward pass is still to come
        with self.guard("follow an evaluation"), private.Quiet():
            return not capture.holds_a_bad_score()
        return True

    def _note_optimizer(self, add_group: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._optimizers.add(optimizer)
        return add_group(optimizer, *args, **kwargs)

    def _note_owner(self, owner: nn.Module, name: str, child: nn.Module | None) -> None:
        self.finder.note(owner)

    def _note_new_weight(self, owner: nn.Module, name: str, weight: Any) -> None:
        """The script may have dropped its last model to make room for this one, so we let go of it too."""
        capture = self._capture
        if self._is_ours() and capture and capture.context.index.modules and not self._uncounted:
            if id(owner) not in capture.context.index.names and not any(graph() for graph in self._graphs):
                self._cut()
