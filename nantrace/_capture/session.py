"""Installs the parts of a capture, takes every one of them out again, and hands over the record."""

import os
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._data.failures import Attempt
from .._data.formats import FORMATS, NEAR
from .._data.record import Record
from .._torch import private
from .._torch.model import Model, ModelIndex, active_scaler
from .._torch.patching import patch
from .._torch.tensors import dtype_name
from .collect import collect
from .intercept import BackwardInterceptor, ExitInterceptor, ModuleInterceptor, OpInterceptor, StoredState, Supervisor
from .per_module import ModuleTracker
from .per_op import OpTracker
from .state import Context, Tracker

_running = threading.Lock()
is_tracing = _running.locked
_active: list["Capture"] = []
_EAGER = (
    "nantrace runs compiled code eagerly inside the block, so this step's numbers and dropout masks can differ "
    "from the compiled ones. The compiled code is untouched, and is used again afterwards."
)


def _branch(cond: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """What `torch.cond` means. The real one needs the compiler, which is off in the block."""
    return true_fn(*operands) if pred else false_fn(*operands)


class Capture:
    def __init__(
        self,
        model: Model,
        scaler: Any = None,
        dtype: Any = None,
        ops: bool = True,
        supervisor: Supervisor | None = None,
        floor: float | None = None,
    ) -> None:
        """Values inside a module are followed once they pass `floor`; by default, once they are near the limit."""
        dtype = torch.float16 if dtype is None else dtype
        if not isinstance(dtype, torch.dtype) or dtype_name(dtype) not in FORMATS:
            choices = ", ".join(f"torch.{name}" for name in FORMATS)
            raise ValueError(f"dtype is the float format that risk is measured against, not {dtype!r}. Use {choices}.")
        self.dtype, self.ops, self.supervisor = dtype_name(dtype), ops, supervisor
        self.context = Context(ModelIndex(model), floor or FORMATS[self.dtype].largest / NEAR)
        self.scaler = active_scaler(scaler)

    def start(self) -> None:
        if self.context.index.compiled and not self.supervisor:
            warnings.warn(_EAGER, stacklevel=3)
        with ExitStack() as undo:
            if not _running.acquire(blocking=False):
                raise RuntimeError(
                    "Another nantrace.trace block is already running in this process, and they cannot nest or "
                    "overlap. To see several models at once, pass one dict: trace({'a': model_a, 'b': model_b})."
                )
            undo.callback(_running.release)
            _active.append(self)
            undo.callback(_active.clear)
            self._install(undo)
            self._undo = undo.pop_all()

    def _install(self, undo: ExitStack) -> None:
        context, supervisor = self.context, self.supervisor
        context.position.thread = threading.get_ident()
        undo.callback(self._remove_hooks)
        # Without this, a compiled model that meets a dispatch mode stays uncompiled for good.
        undo.enter_context(private.eager_stance())
        tracker = OpTracker(context) if self.ops else ModuleTracker(context)
        mode = self.exits = None
        if isinstance(tracker, OpTracker):
            self.exits = ExitInterceptor(context, tracker)
            mode = OpInterceptor(context, tracker.follower, self.exits, supervisor)
            patch(undo, torch.Tensor, "numpy", self.exits.convert)
            patch(undo, torch.Tensor, "tolist", self.exits.convert)
        self.tracker: Tracker = tracker
        self.modules, self.stored = ModuleInterceptor(context, tracker, supervisor), StoredState(context, tracker)
        if not context.stands_aside():
            with context.guard("read the model's state on entry"), private.Quiet():
                self.stored.open()
        patch(undo, *private.MODULE_CALL, self.modules.call_module)
        for module in (*context.index.modules.values(), *context.index.wrappers) if context.index.compiled else ():
            private.uncompile(module, undo)
        patch(undo, *private.ENGINE, BackwardInterceptor(context, tracker, self.stored, mode, self.scaler).run)
        patch(undo, torch.nn.DataParallel, "parallel_apply", self.modules.apply_replicas)
        patch(undo, torch, "cond", _branch)
        if not supervisor:  # a rerun has no optimizer, and may itself be running inside one of these hooks
            undo.enter_context(register_optimizer_step_pre_hook(self.stored.before_step))
            undo.enter_context(register_optimizer_step_post_hook(self.stored.after_step))
        if mode:
            undo.enter_context(private.higher_order_support(mode))
            undo.enter_context(mode)

    def _remove_hooks(self) -> None:
        while self.context.hooks:
            self.context.hooks.pop().remove()

    def finish(self, error: BaseException | None = None) -> Callable[[], Record]:
        """Let go of the step and of every tensor. The record is put together when it is asked for."""
        context = self.context
        self._undo.close()
        with context.guard("read the model's state on exit"), private.Quiet():
            self.stored.close()
        with context.guard("fetch the statistics"), private.Quiet():
            if not private.is_capturing():
                self.tracker.settle()
        with context.guard("tell why the block raised"):
            if self.exits:
                self.exits.close(error)
        if context.meter.missed and not context.log.stopped:
            context.guard.note(f"{context.meter.missed:,} of the tensors could not be measured")
        context.meter.abandon()
        eager = context.index.compiled or self.modules.ran_compiled
        if eager and not context.index.compiled and not self.supervisor and error is None:
            warnings.warn(_EAGER, stacklevel=3)
        return collect(context, self.tracker, self.dtype, self.scaler, self.ops, eager, error)

    def all_finite(self) -> bool:
        """If so there is no origin, and that is known without any analysis."""
        return not any(seen.reading.counts for _, seen, _ in self.context.log.watched)

    def abandon(self) -> None:
        self.context.log.stopped = "the process was forked"
        with Attempt():  # the mode is not there, if another thread forked
            self._undo.close()


if hasattr(os, "register_at_fork"):  # a DataLoader's worker would be traced for as long as it lives
    os.register_at_fork(after_in_child=lambda: _active[0].abandon() if _active else None)
