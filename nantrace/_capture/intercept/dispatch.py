"""The dispatch mode: runs each op exactly as it would have run, and shows it to a follower."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from ..._torch import private
from ..._torch.containers import tensors_in
from ..._torch.opinfo import KNOWN, OpInfo, info_for, written_by
from ..._torch.randomness import source_of
from ..._torch.tensors import autograd_nodes
from ..state import Context, Spot
from .exits import ExitInterceptor

MAX_OPS = 1_000_000
_sequence_nr = private.sequence_nr
_NOTHING = nullcontext()
# Their backward formulas take another path while any mode is active, with other bits or even NaNs.
_MODE_SENSITIVE_NODES = frozenset(
    {"ProdBackward0", "ProdBackward1", "CumprodBackward0", "MaskedFillBackward1"}
    | {"MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0"}
)


class Supervisor(Protocol):
    """Oversees a rerun, which unlike a traced step must leave nothing changed. It refuses by raising."""

    def before_op(self, op: OpInfo, older: list[Tensor], generator: Any) -> None:
        """Is shown each collective, write and random op, with those of its targets that are older than the block."""

    def before_foreign_module(self, module: nn.Module) -> None: ...


class Observer(Protocol):
    def observe(
        self, op: OpInfo, args: Any, kwargs: dict[str, Any], run: Callable[..., Any], spot: Callable[[OpInfo], Spot]
    ) -> Any:
        """Stands around every op, and returns `run(args, kwargs)`. After that, `spot(op)` tells where it ran."""


class Follower(Protocol):
    aliases: dict[int, Any]
    shortcut: Callable[[OpInfo, Any, Any], Any]  # None if it did not run the op

    def before(self, op: OpInfo, args: Any, kwargs: dict[str, Any]) -> list[Any]: ...

    def after(self, invocations: list[Any], result: Any) -> None: ...

    def may_kill_the_device(self, op: OpInfo, args: Any) -> bool: ...

    def is_older(self, tensor: Tensor) -> bool: ...

    def has_content(self, tensor: Tensor, loaded: bool, partly_stored: bool) -> bool: ...

    def note_blank(self, tensor: Tensor) -> None: ...

    def holds_much(self) -> bool: ...

    def release(self) -> None: ...

    def follow_view(self, base: Any, result: Any) -> None: ...

    def follow_whole_node(self, gradients: Any, results: Any) -> None: ...


class OpInterceptor(private.Mode):
    observer: Any = None

    def __init__(
        self, context: Context, follower: Follower, exits: ExitInterceptor, supervisor: Supervisor | None
    ) -> None:
        super().__init__()
        self.context, self.follower, self.supervisor = context, follower, supervisor
        self.position, self.log, self.meter = context.position, context.log, context.meter
        self.exits, self.saw_sensitive_op = exits, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = KNOWN.get(id(func)) or info_for(func)
        if has_torch_function(args[0] if op.joins else args) and op.aten:
            with private.NoTorchFunction():  # it would not have been shown this op, so it must not see our call
                return OpInterceptor.__torch_dispatch__(self, func, types, args, kwargs)
        position = self.position
        if (number := _sequence_nr()) != position.marks.latest and not self.log.stopped:
            position.mark(number, op)
        if types and all(map(private.is_wrapper_subclass, types)):
            return NotImplemented  # a DTensor or its like goes first, and its local ops come back here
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
                return self._on_a_device(op, args, kwargs or {})
            if op.simple and not self.log.stopped and not (self.supervisor and (op.writes or op.random)):
                if (result := self.follower.shortcut(op, args, kwargs)) is not None:
                    return result
            return self._in_general(op, args, kwargs or {})
        except Exception as error:
            self.exits.op_failed(op, args, kwargs or {}, error)
            raise

    def _before_rebinding(self, op: OpInfo, args: Any, kwargs: dict[str, Any]) -> None:
        if self.supervisor:
            self.show_supervisor(self.supervisor, op, args, kwargs)
        if op.reshapes_in_place and self.meter.devices:
            self._release(f"follow {op.name}")  # the window holds the very tensor that is about to change

    def _on_a_device(self, op: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        """If the op runs out of memory while we hold some, we let go of it and the op is tried again."""
        if self.context.stands_aside():  # older releases refuse to give a generator's state while a graph is captured
            return self._follow(op, args, kwargs)
        if op.writes and not op.aten:  # it could not be tried again, since it may have written half
            if self.follower.holds_much():
                self._release("make room")
            return self._follow(op, args, kwargs)
        generator = (kwargs.get("generator") or private.default_generator(args, kwargs)) if op.random else None
        source = source_of(generator) if generator else None
        with private.Quiet() if source else _NOTHING:
            state = source.get() if source else None
        try:
            return self._follow(op, args, kwargs)
        except torch.OutOfMemoryError:
            if self.log.stopped:
                raise
        self._release("make room")
        if source:
            with private.Quiet():
                source.set(state)
        return self._follow(op, args, kwargs)

    def _release(self, why: str) -> None:
        if not self.context.stands_aside():
            with self.context.guard(why), private.Quiet():
                self.follower.release()

    def _follow(self, op: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        quick = op.simple and not (self.log.stopped or op.random or (self.supervisor and op.writes))
        result = self.follower.shortcut(op, args, kwargs) if quick else None
        return self._in_general(op, args, kwargs) if result is None else result

    def show_supervisor(self, supervisor: Supervisor, op: OpInfo, args: Any, kwargs: dict[str, Any]) -> None:
        with private.Quiet():
            older = list(filter(self.follower.is_older, written_by(op, args, kwargs)))
        supervisor.before_op(op, older, dict(zip(op.argument_names, args), **kwargs).get("generator"))

    def _in_general(self, op: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        follower, supervisor = self.follower, self.supervisor
        if supervisor and (op.collective or op.writes or op.undeclared_writes or op.random):
            self.show_supervisor(supervisor, op, args, kwargs)
        if self.meter.devices and not self.log.stopped and follower.may_kill_the_device(op, args):
            # The statistics are fetched first. A rerun need not go through with it.
            if self.exits.before_assert(args) and supervisor and op.asserts:
                raise RuntimeError(f"{op.name} was given a NaN")
        if self.log.stopped or op.silent:
            result = _run(op, args, kwargs)
            for tensor in tensors_in(args) if op.reads else ():
                self.exits.read(tensor, result, tensor.numel() == 1)
            return result
        invocations = []
        with self.context.guard(f"read the operands of {op.name}"), private.Quiet():
            invocations = follower.before(op, args, kwargs)
        result = _run(op, args, kwargs)
        with self.context.guard(f"follow {op.name}"), private.Quiet():
            follower.after(invocations, result)
        return result

    def step_aside_where_needed(self, roots: Any) -> None:
        """Have the mode-sensitive nodes of this backward pass run without the mode."""
        for node in autograd_nodes(list(roots)) if self.saw_sensitive_op else ():
            mark = self.position.marks.find(node) if node.name() == private.COPY_SLICES else None
            if node.name() in _MODE_SENSITIVE_NODES or (mark and mark[0].func is torch.ops.aten.masked_fill_.Tensor):
                self._step_aside(node)

    def follow_unseen(self, operands: Any, results: Any) -> None:
        """What ran without the mode counts as one op."""
        with self.context.guard("follow what ran out of sight"), private.Quiet():
            self.follower.follow_whole_node(operands, results)

    def _step_aside(self, node: Any) -> None:
        popped = []

        def before(gradients: Any) -> None:
            popped.append(private.pop_mode(self))

        def after(results: Any, gradients: Any) -> None:
            if popped and popped.pop():
                self.follow_unseen(gradients, results)
                private.push_mode(self)

        self.context.hooks += [node.register_prehook(before), node.register_hook(after)]


def _run(op: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
    if op.autocast_by or op.complex_inside or any(tensor.is_complex() for tensor in tensors_in(args)):
        return private.call_as_if_untraced(op.func, args, kwargs, op.autocast_by)
    return op.call(*args, **kwargs)
