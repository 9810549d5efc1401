"""Defines the dispatch mode, which runs each op unchanged and passes it to a follower.

Other features of a capture attach to it as hooks: a Supervisor, an Observer, or CompiledCode.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from ..._torch import private
from ..._torch.containers import tensors_in
from ..._torch.devices import default_generator
from ..._torch.distributed import Ranks, ranks_of_collective
from ..._torch.opinfo import KNOWN, OpInfo, info_for, written_by
from ..._torch.randomness import source_of
from ..state import Context, Location
from .exits import ExitInterceptor

MAX_OPS = 1_000_000
_SENT = ("input", "inputs", "input_tensor", "input_tensors")  # c10d's names for what a collective only reads

_sequence_nr = private.sequence_nr


class Supervisor(Protocol):
    """Oversees a rerun, which unlike a traced step must leave nothing changed. It refuses by raising."""

    def before_op(self, op: OpInfo, older: list[Tensor], generator: Any) -> None:
        """Called before each write and random op, with those of its targets that are older than the block."""

    def before_collective(self, name: str, ranks: Ranks) -> None: ...

    def before_module(self) -> None: ...

    def before_foreign_module(self, module: nn.Module) -> None: ...


class Observer(Protocol):
    def observe(
        self,
        op: OpInfo,
        args: Any,
        kwargs: dict[str, Any],
        run: Callable[..., Any],
        location: Callable[[OpInfo], Location],
    ) -> Any:
        """Stands around every op, and returns `run(args, kwargs)`. After that, `location(op)` tells where it ran."""


class CompiledCode(Protocol):
    def in_its_module(self, run: Callable[..., Any], *args: Any) -> Any:
        """Returns `run(*args)`, which counts as made by the module that the compiled code stands for."""


class OpHandler(Protocol):
    """The interface through which the mode passes an op to `per_op/follow.py`."""

    aliases: dict[int, Any]
    shortcut: Callable[[OpInfo, Any, Any], Any]  # None if it did not run the op

    def before(self, op: OpInfo, args: Any, kwargs: dict[str, Any]) -> list[Any]: ...

    def after(self, invocations: list[Any], result: Any) -> None: ...

    def may_kill_the_device(self, op: OpInfo, args: Any) -> bool: ...

    def is_older(self, tensor: Tensor) -> bool: ...

    def has_content(self, tensor: Tensor, loaded: bool, partly_stored: bool) -> bool: ...

    def record_blank(self, tensor: Tensor) -> None: ...

    def holds_much(self) -> bool: ...

    def release(self) -> None: ...

    def follow_view(self, base: Any, result: Any) -> None: ...

    def follow_whole_node(self, gradients: Any, results: Any) -> None: ...


class OpMode(private.DispatchMode):
    def __init__(
        self,
        context: Context,
        follower: OpHandler,
        exits: ExitInterceptor,
        supervisor: Supervisor | None,
        observer: Observer | None,
        keeps_compiled: bool,
    ) -> None:
        super().__init__()
        self.context, self.follower, self.exits = context, follower, exits
        self.position, self.log, self.meter = context.position, context.log, context.meter
        self.supervisor, self.observer, self._keeps_compiled = supervisor, observer, keeps_compiled
        self.compiled_code: CompiledCode | None = None  # once some has run
        self.before_collective: Callable[[str, Ranks], None] | None = (
            supervisor.before_collective if supervisor else None
        )
        self.before_sending: Callable[[list[Tensor]], None] | None = None  # gradients to other ranks
        self.saw_sensitive_op = False

    def ignore_compile_internals(self) -> bool:  # type: ignore[override]
        """Returns whether compiled code stays compiled. The mode then sees the library calls in it."""
        return self._keeps_compiled

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.compiled_code and private.is_being_traced():
            return func(*args, **(kwargs or {}))
        op = KNOWN.get(id(func)) or info_for(func)
        if has_torch_function(args[0] if op.joins else args) and op.aten:
            with private.NoTorchFunction():  # it would not have been shown this op, so it must not see our call
                return self.__torch_dispatch__(func, types, args, kwargs)
        if types and all(map(private.is_wrapper_subclass, types)):
            self.record_new_node(op)
            return NotImplemented  # a DTensor or its like goes first, and its local ops come back here
        if self.observer:
            return self.observer.observe(op, args, kwargs or {}, partial(self._run, op), self.position.location)
        if self.compiled_code:
            return self.compiled_code.in_its_module(self._run, op, args, kwargs)
        return self._run(op, args, kwargs)

    def record_new_node(self, op: OpInfo) -> None:
        """Records the autograd node that this op has just made, so that a backward kernel can be traced to the op."""
        if (number := _sequence_nr()) != self.position.marks.latest and not self.log.stopped:
            self.position.mark(number, op)

    def _run(self, op: OpInfo, args: Any, kwargs: Any) -> Any:
        position = self.position
        # `record_new_node`, written out since every op comes this way.
        if (number := _sequence_nr()) != position.marks.latest and not self.log.stopped:
            position.mark(number, op)
        position.order += 1
        if op.view:
            if op.rebinds:
                self._before_rebinding(op, args, kwargs or {})
            result = op.call(*args, **kwargs) if kwargs else op.call(*args)
            if self.follower.aliases:
                self.follower.follow_view(args[0], result)
            return result
        if op.mode_sensitive:
            self.saw_sensitive_op = True
        if position.order > MAX_OPS:
            self.log.stop(f"{MAX_OPS:,} ops")
        try:
            if self.meter.devices:
                return self._follow_on_a_device(op, args, kwargs or {})
            return self._follow(op, args, kwargs)
        except Exception as error:
            self.exits.op_failed(op, args, kwargs or {}, error)
            raise

    def _follow(self, op: OpInfo, args: Any, kwargs: Any) -> Any:
        needs_care = (op.writes and self.supervisor) or (op.random and (self.supervisor or self.meter.devices))
        if op.simple and not needs_care and not self.log.stopped:
            if (result := self.follower.shortcut(op, args, kwargs)) is not None:
                return result
        return self._follow_in_full(op, args, kwargs or {})

    def _follow_on_a_device(self, op: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an op on a device. If it runs out of memory, nantrace releases what it holds and tries the op again."""
        if self.context.stands_aside():  # older releases refuse to give a generator's state while a graph is captured
            return self._follow(op, args, kwargs)
        if op.writes and not op.aten:  # it could not be tried again, since it may have written half
            if self.follower.holds_much():
                self._release("free memory")
            return self._follow(op, args, kwargs)
        rewind = _rewinder(args, kwargs) if op.random else None
        try:
            return self._follow(op, args, kwargs)
        except torch.OutOfMemoryError:
            if self.log.stopped:
                raise
        self._release("free memory")
        if rewind:
            rewind()
        return self._follow(op, args, kwargs)

    def _follow_in_full(self, op: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.collective or op.writes or op.undeclared_writes or op.random:
            self.show_supervisor(op, args, kwargs)
        if op.collective and self.before_sending and not self.log.stopped and self.position.phase() == "backward":
            with self.context.guard("read a gradient"), private.Quiet():
                self.before_sending(tensors_in([arg for name, arg in zip(op.argument_names, args) if name in _SENT]))
        if self.meter.devices and not self.log.stopped and self.follower.may_kill_the_device(op, args):
            is_given_a_nan = self.exits.before_assert(args)
            if is_given_a_nan and op.asserts and self.supervisor:  # a rerun need not go through with it
                raise RuntimeError(f"{op.name} was given a NaN")
        if self.log.stopped or op.silent:
            result = _call(op, args, kwargs)
            if op.reads:
                for tensor in tensors_in(args):
                    self.exits.read(tensor, result, tensor.numel() == 1)
            return result
        invocations = []
        with self.context.guard(f"read the operands of {op.name}"), private.Quiet():
            invocations = self.follower.before(op, args, kwargs)
        result = _call(op, args, kwargs)
        with self.context.guard(f"follow {op.name}"), private.Quiet():
            self.follower.after(invocations, result)
        return result

    def _before_rebinding(self, op: OpInfo, args: Any, kwargs: dict[str, Any]) -> None:
        self.show_supervisor(op, args, kwargs)
        if op.reshapes_in_place and self.meter.devices:
            self._release(f"follow {op.name}")  # the pending ops hold the very tensor that is about to change

    def _release(self, why: str) -> None:
        if not self.context.stands_aside():
            with self.context.guard(why), private.Quiet():
                self.follower.release()

    def show_supervisor(self, op: OpInfo, args: Any, kwargs: dict[str, Any]) -> None:
        if op.collective and self.before_collective and (ranks := ranks_of_collective(args)):
            self.before_collective(op.name, ranks)
        if self.supervisor:
            with private.Quiet():
                older = list(filter(self.follower.is_older, written_by(op, args, kwargs)))
            self.supervisor.before_op(op, older, dict(zip(op.argument_names, args), **kwargs).get("generator"))

    def follow_unseen(self, operands: Any, results: Any) -> None:
        """Records code that ran without the mode as one op."""
        with self.context.guard("track code that ran outside the trace"), private.Quiet():
            self.follower.follow_whole_node(operands, results)


def _rewinder(args: Any, kwargs: dict[str, Any]) -> Callable[[], None] | None:
    """Returns a function that restores the generator's state from before a random op."""
    if (source := source_of(kwargs.get("generator") or default_generator(args, kwargs))) is None:
        return None
    with private.Quiet():
        state = source.get()

    def rewind() -> None:
        with private.Quiet():
            source.set(state)

    return rewind


def _call(op: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
    if op.autocast_by or op.complex_inside or any(tensor.is_complex() for tensor in tensors_in(args)):
        return private.call_as_if_untraced(op.func, args, kwargs, op.autocast_by)
    return op.call(*args, **kwargs)
