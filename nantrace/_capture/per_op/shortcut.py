"""The hot path. Most ops read plain tensors and make new ones, and need none of an Invocation's bookkeeping.

Whatever is not that simple takes the general path in `follow.py`, whose results this must match.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._data.kinds import NAN
from ..._measure import Reading
from ..._torch import private
from ..._torch.bounds import SAFE
from ..._torch.opinfo import OpInfo
from ..._torch.tensors import REDUCIBLE, covers_storage, span_of
from ..state import Spot
from .invocation import Deferred
from .rows import rows_after
from .values import Flag, Value, pass_on

if TYPE_CHECKING:
    from .follow import OpFollower

_WIDE_FLOATS = frozenset({torch.float32, torch.bfloat16, torch.float64})
_INDICES = frozenset({torch.int64, torch.int32, torch.bool})
_NEEDS_A_LOOK = Flag.UNKNOWN | Flag.TESTED | Flag.FROM_FLOAT
_UNKNOWN, _DIRTY, _SPREAD, _WIDTH = Flag.UNKNOWN, Flag.DIRTY, Flag.SPREAD, Flag.WIDTH
_FROM_OUTPUTS, _SCALED = Flag.FROM_OUTPUTS, Flag.SCALED
_NOT_CALM, _OF_GRADIENTS = Flag.DIRTY | Flag.LARGE, Flag.SCALED | Flag.FLUSHED
_Parameter, _STRIDED = torch.nn.Parameter, torch.strided
_storage_of, _mode_count = Tensor.untyped_storage, private.mode_count
Values = list[Value]


def make_shortcut(follower: OpFollower) -> Callable[[OpInfo, Any, Any], Any]:
    """It returns None if it did not run the op. These are closures because every call and attribute counts here."""
    context, table, aliases, window = follower.context, follower.table, follower.aliases, follower.window
    position, meter, log, floor = context.position, context.meter, context.log, min(context.floor, SAFE)
    current, take, following = position.current, meter.take, context.guard("follow an op")

    def shortcut(op: OpInfo, args: Any, kwargs: Any) -> Any:
        floats, bound = REDUCIBLE if window.active else _WIDE_FLOATS, op.bound
        values, peaks, flags = [], [], 0
        try:
            # The operands: all must be known, and no number may be out of the ordinary.
            for arg in args[op.operands]:
                if type(arg) is Tensor or type(arg) is _Parameter:
                    value = table[id(storage := _storage_of(arg))]
                    if value() is not storage:
                        return None
                    if arg.dtype in floats:
                        if value.flags & _UNKNOWN:
                            read_first(arg, value)
                        peaks.append(value.peak)
                    elif arg.dtype in _INDICES:
                        bound = None
                    else:
                        return None
                    flags |= value.flags
                    values.append(value)
                elif type(arg) is float or type(arg) is int:
                    if arg and not op.tiny < abs(arg) < floor:
                        return None
                    peaks.append(abs(arg))
                elif arg is not None and not (type(arg) in (bool, str) or (type(arg) is list and type(arg[0]) is int)):
                    return None
            if flags & _NEEDS_A_LOOK or _mode_count() or (kwargs and not _are_plain(kwargs, args[0], peaks, floor)):
                return None
            if aliases and not aliases.keys().isdisjoint(map(id, args[op.operands])):
                return None

            # What the output inherits.
            first, call, flow, from_batch = values[0], current.call, None, None
            writer: Spot = call.spot if call else position.rough_spot(op)  # type: ignore[assignment]
            if (phase := writer.phase) == "backward":
                limit, inherited, notable = SAFE, flags & _OF_GRADIENTS, _DIRTY
            elif phase == "forward":
                limit, inherited, notable = floor, (op.width or flags & _WIDTH) | flags & _FROM_OUTPUTS, _NOT_CALM
                inherited |= op.sums | first.flags & op.keeps_sum
            elif position.optimizers:
                limit, inherited, notable = SAFE, first.flags & _WIDTH if op.writes else 0, _DIRTY
            else:
                return None
            if not flags & _SCALED or phase == "forward":
                for value in values:
                    from_batch = from_batch or value.rows
            if phase != "backward":
                for value in values:
                    if value.flow is not None and value.flow != flow:
                        flow = value.flow if flow is None else log.flow.join_two(flow, value.flow)

            # How its values will be known: by the bound alone, or by `defer`, `spread` or `measure`.
            if window.active:
                peak, settle = inf, defer
                if op.several or op.writes:
                    return None
            elif flags & notable:
                peak, settle = inf, spread
                if not flags & _SPREAD:
                    return None
            elif op.positive or (op.keeps_zero and first.rounding):
                return None
            else:
                peak = inf if bound is None else bound(args, peaks)
                settle = None if peak < limit else measure  # type: ignore[assignment]
            if op.writes and (settle is measure or not covers_storage(args[0])):
                return None
        except (KeyError, RuntimeError, AttributeError, IndexError, TypeError):  # unknown, or of another form
            return None

        run = op.call
        result = run(*args, **kwargs) if kwargs else run(*args)
        try:
            for tensor in result if op.several else (result,):
                if tensor is None:
                    continue
                if tensor.dtype not in floats or (
                    bound is None and (tensor.is_nested or tensor.layout is not _STRIDED)
                ):
                    return follower.follow_late(op, args, kwargs, result)
                storage = _storage_of(tensor)
                if first() is storage and not op.writes:
                    continue
                value = Value(storage)
                value.flags, value.peak, value.reading = inherited, peak, None
                value.flow, value.writer = flow, writer
                value.rows = from_batch and rows_after(op, args, kwargs, values, tensor)
                if op.writes:
                    value.labels = first.labels
                elif op.cast:
                    _note_cast(args[0], first, tensor, value, phase)
                if settle is None:
                    if op.base == "relu" and (before := first.reading) is not None and before.size == tensor.numel():
                        value.reading = Reading(max(before.low, 0.0), max(before.high, 0.0), before.size, tensor.dtype)
                elif tensor.nbytes != storage.nbytes() or not settle(op, args, kwargs, values, tensor, value, limit):
                    return follower.follow_late(op, args, kwargs, result)
                table[id(storage)] = value
        except Exception as error:
            following.caught(error)
        return result

    def read_first(tensor: Tensor, value: Value) -> None:
        if tensor.is_cpu and not value.is_arriving and not tensor.is_nested and covers_storage(tensor):
            follower.read_whole(tensor, value)

    # Each says whether that is all the output needs.

    def measure(op: OpInfo, args: Any, kwargs: Any, values: Values, out: Tensor, value: Value, limit: float) -> bool:
        if not out.is_cpu:
            return False
        value.reading = reading = take(out, None, False)
        value.peak = -reading.low if -reading.low > reading.high else reading.high
        return not reading.counts and 0 <= value.peak < limit

    def spread(op: OpInfo, args: Any, kwargs: Any, values: Values, out: Tensor, value: Value, limit: float) -> bool:
        if not out.is_cpu or not (_keeps_a_nan(op, args, values, out) or take(out, None, False).kinds & NAN):
            return False
        pass_on(values, value)
        return True

    def defer(op: OpInfo, args: Any, kwargs: Any, values: Values, out: Tensor, value: Value, limit: float) -> bool:
        if not meter.defers(out):
            return False
        with following, private.Quiet():
            table[id(_storage_of(out))] = value
            value.writer = spot = position.spot(op)
            # Autograd takes a gradient over, rather than copy it, only if nothing else refers to that very tensor.
            held = out.detach() if spot.phase == "backward" else out
            value.reading = meter.queue(held, partial(value.recover, held), False)
            if value.flags & Flag.SCALED and held.dtype is torch.float16 and not op.copies:
                log.passes[-1].narrow_gradients.append(value.reading)
            window.ops.append(Deferred(op, args, kwargs or {}, values, held, value, len(log.passes) - 1))
            window.bytes += held.nbytes
            window.close_if_full()
        return True

    return shortcut


def _keeps_a_nan(op: OpInfo, args: Any, values: Values, result: Tensor) -> bool:
    for arg, value in zip(args, values) if op.keeps_nan and result.numel() else ():
        if type(arg) is not Tensor and type(arg) is not _Parameter:
            break
        if value.flags & _SPREAD and arg.nbytes >= value().nbytes():  # type: ignore[union-attr]
            return True
    return False


def _note_cast(source: Tensor, before: Value, result: Tensor, value: Value, phase: str) -> None:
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
        elif isinstance(arg, Tensor) or (name == "device" and arg != first.device):
            return False
    return True
