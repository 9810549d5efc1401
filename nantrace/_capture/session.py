"""Installs the parts of a capture, takes every one of them out again, and hands over the record."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._formats import FORMATS
from .._record import Record
from . import private
from .boundary import BoundaryTracker
from .calls import CallWatcher
from .collect import collect
from .loop import LoopWatcher
from .model import Model, ModelIndex, active_scaler
from .opinfo import OpInfo
from .ops import OpTracker
from .recorder import Recorder
from .state import State, Tracker
from .tensors import dtype_name

_running = threading.Lock()
_EAGER = (
    "nantrace runs compiled code eagerly inside the block, so this step's numbers and dropout masks can differ "
    "from the compiled ones. The compiled code is untouched, and is used again afterwards."
)


class Guard(Protocol):
    """Oversees a rerun, which unlike a traced step must leave nothing changed. It refuses by raising."""

    def before_op(self, op: OpInfo, written: list[Tensor], generator: Any) -> None: ...

    def before_foreign_module(self, module: nn.Module) -> None: ...


def is_tracing() -> bool:
    return _running.locked()


def patch(stack: ExitStack, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)
    stack.callback(setattr, owner, name, original)
    setattr(owner, name, wrap(original))


def _branch(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """What `torch.cond` means. The real one needs the compiler, which is off in the block."""
    return true_fn(*operands) if pred else false_fn(*operands)


class Capture:
    def __init__(
        self,
        model: Model,
        scaler: Any = None,
        dtype: Any = None,
        ops: bool = True,
        guard: Guard | None = None,
        floor: float | None = None,
    ) -> None:
        dtype = torch.float16 if dtype is None else dtype
        if not isinstance(dtype, torch.dtype) or dtype_name(dtype) not in FORMATS:
            choices = ", ".join(f"torch.{name}" for name in FORMATS)
            raise ValueError(f"dtype is the float format that risk is measured against, not {dtype!r}. Use {choices}.")
        self.state = State(ModelIndex(model), dtype_name(dtype), floor)
        self.scaler = active_scaler(scaler)
        self.ops, self.guard = ops, guard
        self._undo = ExitStack()

    def start(self) -> None:
        if self.state.index.compiled and not self.guard:
            warnings.warn(_EAGER, stacklevel=3)
        with ExitStack() as undo:
            if not _running.acquire(blocking=False):
                raise RuntimeError(
                    "Another nantrace.trace block is already running in this process, and they cannot nest or "
                    "overlap. To see several models at once, pass one dict: trace({'a': model_a, 'b': model_b})."
                )
            undo.callback(_running.release)
            self._install(undo)
            self._undo = undo.pop_all()

    def _install(self, undo: ExitStack) -> None:
        state, guard = self.state, self.guard
        undo.callback(self._remove_hooks)
        # Without this, a compiled model that meets a dispatch mode stays uncompiled for good.
        undo.enter_context(private.eager_stance())
        recorder = None
        self.tracker: Tracker
        if self.ops:
            self.tracker = tracker = OpTracker(state)
            recorder = Recorder(tracker, guard.before_op if guard else None)
        else:
            self.tracker = BoundaryTracker(state)
        self.calls = CallWatcher(state, self.tracker, guard.before_foreign_module if guard else None)
        prepare = recorder.step_aside_where_needed if recorder else lambda roots: None
        self.loop = LoopWatcher(state, self.tracker, self.scaler, prepare)
        self.loop.open()
        patch(undo, *private.MODULE_CALL, self.calls.wrap)
        undo.callback(self.calls.retire)
        if state.index.compiled:
            for module in (*state.index.modules.values(), *state.index.wrappers):
                private.uncompile(module, undo)
        patch(undo, *private.ENGINE, self.loop.wrap_engine)
        patch(undo, torch, "cond", lambda original: _branch)
        if not guard:  # a rerun has no optimizer, and may itself be running inside one of these hooks
            undo.enter_context(register_optimizer_step_pre_hook(self.loop.before_step))
            undo.enter_context(register_optimizer_step_post_hook(self.loop.after_step))
        if recorder:
            undo.enter_context(private.higher_order_support(recorder))
            undo.enter_context(recorder)

    def _remove_hooks(self) -> None:
        while self.state.handles:
            self.state.handles.pop().remove()

    def finish(self, error: BaseException | None = None) -> Callable[[], Record]:
        """Let go of the step and of every tensor. The record is put together when it is asked for."""
        state = self.state
        self._undo.close()
        self.loop.close()
        try:
            with private.Quiet():
                self.tracker.settle()
        except Exception as failure:
            state.could_not("fetch the statistics", failure)
        eager = state.index.compiled or self.calls.ran_compiled
        if eager and not state.index.compiled and not self.guard and error is None:
            warnings.warn(_EAGER, stacklevel=3)
        return collect(state, self.tracker, self.loop, self.scaler, self.ops, eager, error)
