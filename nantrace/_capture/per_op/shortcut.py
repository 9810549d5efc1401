"""Implements the hot path for ops that read plain tensors and make new ones, and so need no Invocation.

Any other op takes the general path in `follow.py`, whose results this must match.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, Protocol

import torch
from torch import Tensor

from ..._data.kinds import NAN
from ..._data.signals import reraise_if_from_a_handler
from ..._measure import Reading
from ..._torch import private
from ..._torch.bounds import SAFE
from ..._torch.opinfo import OpInfo
from ..._torch.tensors import REDUCIBLE, covers_storage, span_of
from ..state import Context, Location
from .invocation import Deferred
from .pending import PendingOps
from .rows import rows_after
from .values import Flag, Value, ValueTable, pass_on

_WIDE_FLOATS = frozenset({torch.float32, torch.bfloat16, torch.float64})
_INDICES = frozenset({torch.int64, torch.int32, torch.bool})
_NEEDS_A_LOOK = Flag.UNKNOWN | Flag.TESTED | Flag.FROM_FLOAT
_UNKNOWN, _MAY_BE_BAD, _SPREAD, _WIDTH = Flag.UNKNOWN, Flag.MAY_BE_BAD, Flag.SPREAD, Flag.WIDTH
_FROM_OUTPUTS, _SCALED = Flag.FROM_OUTPUTS, Flag.SCALED
_NOT_CALM, _OF_GRADIENTS = Flag.MAY_BE_BAD | Flag.LARGE, Flag.SCALED | Flag.FLUSHED
_HAS_INDICES = 1 << 20  # beside the operands' own flags
_Parameter, _STRIDED = torch.nn.Parameter, torch.strided
_storage_of, _mode_count = Tensor.untyped_storage, private.mode_count
ValueList = list[Value]


# Finishes an output's Value, and says whether that is all the output needs.
Settle = Callable[[OpInfo, Any, Any, ValueList, Tensor, Value], bool]

# The operands' flags, the output's, a bound on it, and how it is settled unless that bound is enough.
OutputPlan = tuple[int, int, float, Settle | None]


class _GeneralPath(Protocol):
    """The general path, which takes over where the shortcut cannot continue."""

    context: Context
    table: ValueTable
    aliases: dict[int, Any]
    pending: PendingOps

    def follow_late(self, op: OpInfo, args: Any, kwargs: Any, result: Any) -> Any: ...

    def read_whole(self, tensor: Tensor, value: Value) -> Any: ...


class Shortcut:
    """Traces simple ops quickly. It has few, long methods because every call and attribute shows in the benchmark."""

    def __init__(self, follower: _GeneralPath) -> None:
        context = follower.context
        self.follower, self.table, self.aliases, self.pending = (
            follower,
            follower.table,
            follower.aliases,
            follower.pending,
        )
        self.position, self.meter, self.log = context.position, context.meter, context.log
        self.current, self.guard = context.position.current, context.guard("trace an op")
        self.floor = min(context.floor, SAFE)

    def run(self, op: OpInfo, args: Any, kwargs: Any) -> Any:
        """Runs a simple op and returns its result. For any other op it returns None without running it."""
        values: ValueList = []
        peaks: list[float] = []
        flags = self._read_operands(op, args, values, peaks)
        if flags & _NEEDS_A_LOOK or not values or _mode_count():
            return None
        if kwargs and not _are_plain(kwargs, args[0], peaks, self.floor):
            return None
        if self.aliases and not self.aliases.keys().isdisjoint(map(id, args[op.operands])):
            return None
        call = self.current.call
        writer: Location = call.location if call else self.position.rough_location(op)  # type: ignore[assignment]
        if (plan := self._plan(op, args, values[0], flags, peaks, writer.phase)) is None:
            return None
        result = op.call(*args, **kwargs) if kwargs else op.call(*args)
        try:
            for tensor in result if op.several else (result,):
                if tensor is not None and not self._record_output(op, args, kwargs, values, tensor, writer, plan):
                    return self.follower.follow_late(op, args, kwargs, result)
        except Exception as error:
            self.guard.caught(error)
        return result

    def _read_operands(self, op: OpInfo, args: Any, values: ValueList, peaks: list[float]) -> int:
        """Fills in the two lists, and returns the flags of them all: UNKNOWN if one is out of the ordinary."""
        table, flags = self.table, 0
        floats = REDUCIBLE if self.pending.active else _WIDE_FLOATS
        for arg in args[op.operands]:
            kind = type(arg)
            if kind is Tensor or kind is _Parameter:
                try:
                    value = table[id(storage := _storage_of(arg))]
                except KeyError:  # it is new to us
                    return _UNKNOWN
                except RuntimeError as error:  # it has no storage
                    reraise_if_from_a_handler(error)
                    return _UNKNOWN
                if value() is not storage:
                    return _UNKNOWN
                if arg.dtype in floats:
                    if value.flags & _UNKNOWN:
                        self._read_first(arg, value)
                    peaks.append(value.peak)
                elif arg.dtype in _INDICES:
                    flags |= _HAS_INDICES
                else:
                    return _UNKNOWN
                flags |= value.flags
                values.append(value)
            elif kind is float or kind is int:
                if arg and not op.tiny < abs(arg) < self.floor:
                    return _UNKNOWN
                peaks.append(abs(arg))
            elif arg is not None and not _is_an_option(arg):
                return _UNKNOWN
        return flags

    def _read_first(self, tensor: Tensor, value: Value) -> None:
        if tensor.is_cpu and not value.is_arriving and not tensor.is_nested and covers_storage(tensor):
            self.follower.read_whole(tensor, value)

    def _plan(
        self, op: OpInfo, args: Any, first: Value, flags: int, peaks: list[float], phase: str
    ) -> OutputPlan | None:
        """Returns how to record the op's output, or None if the op has to take the general path."""
        if phase == "forward":
            limit, notable = self.floor, flags & _NOT_CALM
            inherited = (op.width or flags & _WIDTH) | flags & _FROM_OUTPUTS | op.sums | first.flags & op.keeps_sum
        elif phase == "backward":
            limit, notable, inherited = SAFE, flags & _MAY_BE_BAD, flags & _OF_GRADIENTS
        elif self.position.optimizers:
            limit, notable, inherited = SAFE, flags & _MAY_BE_BAD, first.flags & _WIDTH if op.writes else 0
        else:
            return None
        if self.pending.active:
            return None if op.several or op.writes else (flags, inherited, inf, self._defer)
        if op.writes and not covers_storage(args[0]):
            return None
        if notable:
            return (flags, inherited, inf, self._spread) if flags & _SPREAD else None
        if op.positive or (op.keeps_zero and first.rounding):
            return None
        if op.bound and not flags & _HAS_INDICES:
            try:
                if (peak := op.bound(args, peaks)) < limit:
                    return flags, inherited, peak, None
            except (AttributeError, IndexError, TypeError):  # an overload of another form
                return None
        return None if op.writes else (flags, inherited, inf, self._measure)

    def _record_output(
        self, op: OpInfo, args: Any, kwargs: Any, values: ValueList, out: Tensor, writer: Location, plan: OutputPlan
    ) -> bool:
        """Records the output. Returns False if the op needs the general path after all."""
        (flags, inherited, peak, settle), first = plan, values[0]
        if out.dtype not in (REDUCIBLE if self.pending.active else _WIDE_FLOATS):
            return False
        if settle and (out.is_nested or out.layout is not _STRIDED):
            return False
        storage = _storage_of(out)
        if first() is storage and not op.writes:
            return True
        value = Value(storage)
        value.flags, value.peak, value.reading, value.writer = inherited, peak, None, writer
        if flags & _SCALED and writer.phase == "backward":  # a gradient has no place in the dataflow
            value.flow = value.rows = None
        else:
            self._record_dataflow(op, args, kwargs, values, out, value)
        if op.writes:
            value.labels = first.labels
        elif op.cast:
            _record_cast(args[0], first, out, value, writer.phase)
        if settle is None:
            if op.base == "relu":
                value.reading = _after_relu(first.reading, out)
        elif out.nbytes != storage.nbytes() or not settle(op, args, kwargs, values, out, value):
            return False
        self.table[id(storage)] = value
        return True

    def _record_dataflow(
        self, op: OpInfo, args: Any, kwargs: Any, values: ValueList, out: Tensor, value: Value
    ) -> None:
        flow, from_batch = None, None
        in_backward = value.writer.phase == "backward"  # type: ignore[union-attr]
        for operand in values:
            from_batch = from_batch or operand.rows
            if operand.flow is not None and operand.flow != flow and not in_backward:
                flow = operand.flow if flow is None else self.log.flow.join_two(flow, operand.flow)
        value.flow, value.rows = flow, from_batch and rows_after(op, args, kwargs, values, out)

    # The three ways to settle an output that no bound shows to be small

    def _measure(self, op: OpInfo, args: Any, kwargs: Any, values: ValueList, out: Tensor, value: Value) -> bool:
        if not out.is_cpu:
            return False
        value.reading = reading = self.meter.take(out, None, False)
        value.peak = -reading.low if -reading.low > reading.high else reading.high
        limit = self.floor if value.writer.phase == "forward" else SAFE  # type: ignore[union-attr]
        return not reading.counts and 0 <= value.peak < limit

    def _spread(self, op: OpInfo, args: Any, kwargs: Any, values: ValueList, out: Tensor, value: Value) -> bool:
        """Passes on a NaN that has spread far enough, using only flags."""
        if not out.is_cpu:
            return False
        if not _keeps_a_nan(op, args, values, out) and not self.meter.take(out, None, False).kinds & NAN:
            return False
        pass_on(values, value)
        return True

    def _defer(self, op: OpInfo, args: Any, kwargs: Any, values: ValueList, out: Tensor, value: Value) -> bool:
        """Queues the output's reading on a device, where it arrives later with many others."""
        if not self.meter.defers(out):
            return False
        pending, passes = self.pending, self.log.passes
        with self.guard, private.Quiet():
            self.table[id(_storage_of(out))] = value
            value.writer = location = self.position.location(op)
            # Autograd takes a gradient over, rather than copy it, only if nothing else refers to that very tensor.
            held = out.detach() if location.phase == "backward" else out
            value.reading = self.meter.queue(held, partial(value.recover, held), False)
            if value.flags & _SCALED and held.dtype is torch.float16 and not op.copies:
                passes[-1].narrow_gradients.append(value.reading)
            pending.ops.append(Deferred(op, args, kwargs or {}, values, held, value, len(passes) - 1))
            pending.bytes += held.nbytes
            pending.close_if_full()
        return True


def _is_an_option(arg: Any) -> bool:
    """Returns whether the argument is a flag, a name, or a list of sizes."""
    return type(arg) in (bool, str) or (type(arg) is list and bool(arg) and type(arg[0]) is int)


def _after_relu(before: Reading | None, out: Tensor) -> Reading | None:
    if before is None or before.size != out.numel():
        return None
    return Reading(max(before.low, 0.0), max(before.high, 0.0), before.size, out.dtype)


def _keeps_a_nan(op: OpInfo, args: Any, values: ValueList, result: Tensor) -> bool:
    if not op.keeps_nan or not result.numel():
        return False
    for arg, value in zip(args, values):
        if type(arg) is not Tensor and type(arg) is not _Parameter:
            break
        if value.flags & _SPREAD and arg.nbytes >= value().nbytes():  # type: ignore[union-attr]
            return True
    return False


def _record_cast(source: Tensor, before: Value, result: Tensor, value: Value, phase: str) -> None:
    if before.labels:
        value.cast_from = before.label(span_of(source))
    if phase == "forward" and source.dtype is not result.dtype and source.is_floating_point():
        value.flags = value.flags & ~_WIDTH | (Flag.NARROW if result.element_size() <= 2 else Flag.WIDE)


def _are_plain(kwargs: dict[str, Any], first: Any, peaks: list[float], floor: float) -> bool:
    for name, arg in kwargs.items():
        if name in ("alpha", "value"):
            peaks.append(abs(arg))
            if not peaks[-1] < floor:
                return False
        elif isinstance(arg, Tensor) or (name == "device" and arg != getattr(first, "device", None)):
            return False
    return True
