"""Installs the parts of a capture, removes them again, and returns the record."""

import os
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._data.formats import FORMATS, NEAR
from .._data.record import Record
from .._hooks import calls
from .._torch import private
from .._torch.deepspeed import Engine
from .._torch.devices import is_capturing
from .._torch.finder import Finder
from .._torch.frames import CallStack, Frames, release_guards
from .._torch.linalg import keep_linalg_exact
from .._torch.model import Model, ModelIndex, active_scaler, scaler_types
from .._torch.patching import patch, patch_unseen
from .._torch.tensors import dtype_name
from .adapters import Adapters
from .collect import amended, collect, with_final_names
from .intercept import (
    BackwardInterceptor,
    ExitInterceptor,
    Kernels,
    ModuleInterceptor,
    Observer,
    OpMode,
    StoredState,
    Supervisor,
    keep_control_flow_working,
)
from .per_module import ModuleTracker
from .per_op import OpTracker
from .state import Context, Tracker

_running = threading.Lock()
_active: list["Capture"] = []
_before_a_block: list[Callable[[], None]] = []
_EAGER = (
    "nantrace runs compiled code eagerly inside the block, so this step's numbers and dropout masks can differ "
    "from the compiled ones. The compiled code is untouched, and is used again afterwards. "
    "Pass compiled=True to trace it as it is."
)


def is_tracing() -> bool:
    """Returns whether a user's trace block is running."""
    return _running.locked()


def when_the_user_steps_in(undo: ExitStack, give_way: Callable[[], None]) -> None:
    """Calls `give_way` before a user's own block, so that `nantrace run` leaves the checking to the script."""
    _before_a_block.append(give_way)
    undo.callback(_before_a_block.remove, give_way)


def step_in() -> None:
    for give_way in list(_before_a_block):
        give_way()


class Capture:
    def __init__(
        self,
        model: Model | Finder,
        scaler: Any = None,
        dtype: Any = None,
        ops: bool = True,
        supervisor: Supervisor | None = None,
        floor: float | None = None,
        hosted: bool = False,
        observer: Observer | None = None,
        compiled: bool = False,
    ) -> None:
        """Sets up a capture.

        Values inside a module are tracked once they pass `floor`, by default near the limit. A `hosted` capture is
        started by a run's monitor, which passes the optimizer's steps on to `stored` itself. Each thread may have one.
        """
        self.finder, self.hosted = model if isinstance(model, Finder) else None, hosted
        dtype = torch.float16 if dtype is None else dtype
        if not isinstance(dtype, torch.dtype) or dtype_name(dtype) not in FORMATS:
            choices = ", ".join(f"torch.{name}" for name in FORMATS)
            raise ValueError(f"dtype is the float format that risk is measured against, not {dtype!r}. Use {choices}.")
        self.dtype, self.ops, self.supervisor, self.observer = dtype_name(dtype), ops, supervisor, observer
        self.context = Context(ModelIndex(model), floor or FORMATS[self.dtype].largest / NEAR)
        self.scaler, self.compiled = active_scaler(scaler), compiled

    def start(self) -> None:
        self._thread_state = private.ThreadState()
        self._warned = bool(self.supervisor or self.hosted or self.compiled)
        if self.context.index.compiled and not self._warned:
            warnings.warn(_EAGER, stacklevel=3)
            self._warned = True
        with ExitStack() as undo:
            if not self.hosted:
                step_in()
                if not _running.acquire(blocking=False):
                    raise RuntimeError(
                        "Another nantrace.trace block is already running in this process, and they cannot nest or "
                        "overlap. To see several models at once, pass one dict: trace({'a': model_a, 'b': model_b})."
                    )
                undo.callback(_running.release)
            _active.append(self)
            undo.callback(_active.remove, self)
            self._install(undo)
            self._undo = undo.pop_all()

    def _install(self, undo: ExitStack) -> None:
        context, supervisor = self.context, self.supervisor
        context.position.thread = threading.get_ident()
        undo.callback(self._remove_hooks)
        self._prepare_for_compiled_code(undo)
        tracker = OpTracker(context) if self.ops else ModuleTracker(context)
        self.tracker: Tracker = tracker
        self.mode = mode = self.exits = None
        if isinstance(tracker, OpTracker):
            self.exits = ExitInterceptor(context, tracker)
            keeps_compiled = self.regions is not None
            self.mode = mode = OpMode(context, tracker.follower, self.exits, supervisor, self.observer, keeps_compiled)
            self.adapters.kernels = Kernels(mode)
            patch_unseen(undo, torch.Tensor, "numpy", self.exits.convert)
            patch_unseen(undo, torch.Tensor, "tolist", self.exits.convert)
        self.modules, self.stored = ModuleInterceptor(context, tracker, supervisor), StoredState(context, tracker)
        self.modules.before_the_model, self.modules.sees_wrappers = self.adapters.follow_triton, bool(self.regions)
        self._backward = BackwardInterceptor(context, tracker, self.stored, mode, self.scaler, bool(self.finder))
        if mode and (supervisor or self.hosted):
            mode.before_sending = self.stored.watch_sent
        self._open(context.index, undo)
        if self.regions:
            calls.observe_modules(undo, self.modules.call_module)  # before `module.compile()`'s own code
        else:
            patch(undo, *private.MODULE_CALL, self.modules.call_module)
        calls.observe_backward(undo, self._backward.run)
        if self.finder:
            self.modules.adopt = self.adopt
            for scaler_type in scaler_types("scale"):
                patch_unseen(undo, scaler_type, "scale", self._record_scaler)
        patch(undo, torch.nn.DataParallel, "parallel_apply", self.modules.apply_replicas)
        # A rerun has no optimizer, and may itself be running inside one of these hooks.
        if not (supervisor or self.hosted):
            hide = torch.compiler.disable if self.regions else lambda hook: hook
            undo.enter_context(register_optimizer_step_pre_hook(hide(self.stored.before_step)))
            undo.enter_context(register_optimizer_step_post_hook(hide(self.stored.after_step)))
        self.adapters.follow_triton()
        if not self.regions:
            keep_control_flow_working(undo, mode)
        if mode:
            keep_linalg_exact(undo)
            undo.enter_context(private.higher_order_support(mode))
            undo.enter_context(mode)

    def _prepare_for_compiled_code(self, undo: ExitStack) -> None:
        self.adapters = Adapters(self.context, undo.enter_context(ExitStack()), self._adopt_owners)
        self.regions = self.adapters.keep_compiled() if self.compiled else None
        if not self.regions:
            # Without this, a compiled model that meets a dispatch mode stays uncompiled for good.
            undo.enter_context(private.eager_stance())

    def _follow_engine(self, engine: Engine, index: ModelIndex) -> None:
        self.stored.take_on_arrival(index)
        if not self.supervisor:  # a rerun is told its scale
            self.scaler = self._backward.scaler = self.scaler or engine.scaler

    def _open(self, index: ModelIndex, undo: ExitStack) -> None:
        if not self.context.stands_aside():
            with self.context.guard("read the model's state on entry"), private.Quiet():
                self.stored.open(index)
            if engine := index.engine:
                self.adapters.fit("DeepSpeed", lambda _: self._follow_engine(engine, index))
        if index.compiled and not self.regions:
            for module in (*index.modules.values(), *index.wrappers):
                private.uncompile(module, undo)

    def adopt(self, module: torch.nn.Module, outermost: bool) -> None:
        """Adds a module's model to the trace.

        One with no weights that a known module builds on the fly is not added.
        """
        index = self.context.index
        with self.context.guard("find the model"), private.Quiet():
            known = id(module) in index.names or any(module is wrapper for wrapper in index.wrappers)
            if self.finder and not known and (outermost or next(module.parameters(), None) is not None):
                root = self.finder.root_of(module)
                if id(root) not in index.names and not any(root is wrapper for wrapper in index.wrappers):
                    self._open(index.adopt(self.finder.name_for(root), root), self._undo)

    def _adopt_owners(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if self.finder and isinstance(tensor, torch.nn.Parameter) and not self.context.index.owner_of(tensor):
                if (owner := self.finder.owner_of(tensor)) is not None:
                    self.adopt(owner, True)

    def _record_scaler(self, scale: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if self.context.position.on_our_thread() and scaler.is_enabled():
            self.scaler = self._backward.scaler = scaler
        return scale(scaler, *args, **kwargs)

    def _remove_hooks(self) -> None:
        while self.context.hooks:
            self.context.hooks.pop().remove()

    def call_from(self, call_stack: CallStack, frames: Frames | None, call: Callable[[], Any]) -> Any:
        """Runs a replayed call as if the script made it at that call stack, with those frames on the stack."""
        current = self.context.position.current
        outer, current.entry = current.entry, (sys._getframe(), call_stack)
        if self.exits:
            self.exits.frames = frames
        try:
            return call()
        finally:
            current.entry = outer

    def uninstall(self) -> None:
        self._undo.close()

    def finish(self, error: BaseException | None = None) -> Callable[[], Record]:
        """Ends the capture and releases every tensor. The record is built when it is asked for."""
        if error is None or isinstance(error, Exception):
            self.uninstall()
        else:
            release_guards(error)
            self.uninstall()
            self._thread_state.restore()
        return self.conclude(error)

    def conclude(self, error: BaseException | None = None) -> Callable[[], Record]:
        """Does what `finish` does when the mode cannot be removed yet.

        The mode then passes ops on until `uninstall`.
        """
        context = self.context
        with context.guard("read the model's state on exit"), private.Quiet():
            self.stored.close()
        with context.guard("fetch the statistics"), private.Quiet():
            if not is_capturing():
                self.tracker.settle()
        with context.guard("find why the block raised"):
            if self.exits:
                self.exits.close(error)
                if error is None and not self.hosted:  # a monitor follows those beyond the end of a trace
                    self.exits.record_skipped_losses()
        if context.meter.missed and not context.log.stopped:
            context.guard.add_note(f"{context.meter.missed:,} of the tensors could not be measured")
        context.meter.abandon()
        eager = not self.regions and (context.index.compiled or self.modules.ran_compiled)
        amend = self.adapters.finish(eager)
        if eager and not self._warned and error is None:
            warnings.warn(_EAGER, stacklevel=3)
        build = collect(context, self.tracker, self.dtype, self.scaler, self.ops, eager, error)
        context.log.stopped = context.log.stopped or "the capture has ended"
        build = partial(amended, build, amend) if amend else build
        if self.finder or self.hosted:  # so a step with no module in it is complete
            return partial(with_final_names, build, self.finder.renamer() if self.finder else str)
        return build

    def all_finite(self) -> bool:
        """Returns whether every watched tensor is finite. Then there is no origin, and no analysis is needed."""
        return not any(seen.reading.counts for _, seen, _ in self.context.log.watched)

    def abandon(self) -> None:
        self.context.log.stopped = "the process was forked"
        with suppress(RuntimeError):  # the mode is not there, if another thread forked
            self._undo.close()


def _abandon_all() -> None:
    for capture in _active[::-1]:
        capture.abandon()


if hasattr(os, "register_at_fork"):  # a DataLoader's worker would be traced for as long as it lives
    os.register_at_fork(after_in_child=_abandon_all)
