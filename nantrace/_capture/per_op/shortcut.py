"""The hot path. Most ops read plain tensors and make one, and need none of an Invocation's bookkeeping.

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
from ..._torch.tensors import REDUCIBLE, covers_storage
from ..state import Spot
from .invocation import Deferred
from .values import Flag, Value, pass_on

if TYPE_CHECKING:
    from .follow import OpFollower

_WIDE_FLOATS = frozenset({torch.float32, torch.bfloat16, torch.float64})
_INDICES = frozenset({torch.int64, torch.int32, torch.bool})
_NEEDS_A_LOOK = Flag.UNKNOWN | Flag.TESTED | Flag.FROM_FLOAT
_Parameter = torch.nn.Parameter

# The operands' values, their flags together, and the peaks of the floats and numbers if those bound the result.
Gathered = tuple[list[Value], int, list[float] | None]


def make_shortcut(follower: OpFollower) -> Callable[[OpInfo, Any, dict[str, Any]], Tensor | None]:
    """A closure, since locals are faster than attributes. It returns None if it did not run the op."""
    context, table, aliases, window = follower.context, follower.table, follower.aliases, follower.window
    position, meter, log, floor = context.position, context.meter, context.log, min(context.floor, SAFE)
    current, following, new_tuple = position.current, context.guard("follow an op"), tuple.__new__

    def gather(op: OpInfo, args: Any, kwargs: dict[str, Any], floats: frozenset[torch.dtype]) -> Gathered | None:
        values, flags, peaks, bounded = [], 0, [], op.bound is not None
        for at, arg in enumerate(args[0] if op.joins else args):
            kind = type(arg)
            if kind is Tensor or kind is _Parameter:
                storage = arg.untyped_storage()
                value = table.get(id(storage))
                if value is None or value() is not storage or (aliases and id(arg) in aliases):
                    return None
                if arg.dtype in floats:
                    if value.flags & Flag.UNKNOWN and arg.is_cpu and not arg.is_nested and covers_storage(arg):
                        follower.read_whole(arg, value)
                    peaks.append(value.peak)
                elif arg.dtype in _INDICES:
                    bounded = False
                else:
                    return None
                flags |= value.flags
                values.append(value)
            elif kind is float or kind is int:
                if at in op.numbers:
                    if arg and not op.tiny < abs(arg) < floor:
                        return None
                    peaks.append(abs(arg))
            elif kind is list:
                if arg and type(arg[0]) is not int:
                    return None
            elif arg is not None and isinstance(arg, (Tensor, complex)):
                return None
        for name, arg in kwargs.items() if kwargs else ():
            if name == "alpha" or name == "value":
                if not abs(arg) < floor:
                    return None
                peaks.append(abs(arg))
            elif isinstance(arg, Tensor) or (name == "device" and arg != args[0].device):
                return None
        return (values, flags, peaks if bounded else None) if values and not flags & _NEEDS_A_LOOK else None

    def shortcut(op: OpInfo, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if private.mode_count():
            return None
        deferring = window.active
        try:
            gathered = gather(op, args, kwargs, REDUCIBLE if deferring else _WIDE_FLOATS)
            if gathered is None:
                return None
            values, flags, peaks = gathered
            peak = inf if peaks is None or deferring else op.bound(args, peaks)  # type: ignore[misc]
        except (RuntimeError, AttributeError, IndexError, TypeError):  # no storage, or an overload of another form
            return None
        if current.call is not None or (phase := position.phase()) == "forward":
            phase, limit, kept, watched = "forward", floor, op.width or flags & Flag.WIDTH, Flag.LARGE
        elif phase == "backward":
            limit, kept, watched = SAFE, flags & (Flag.SCALED | Flag.FLUSHED), 0
        elif position.optimizers:
            limit, kept, watched = SAFE, values[0].flags & Flag.WIDTH if op.writes else 0, 0
        else:
            return None
        if deferring:
            if op.writes:
                return None
        elif (
            (flags & (Flag.DIRTY | watched) and not flags & Flag.SPREAD)
            or (op.keeps_zero and values[0].rounding)
            or op.positive
            or (op.writes and not ((peak < limit or flags & Flag.SPREAD) and covers_storage(args[0])))
        ):
            return None
        result = op.call(*args, **kwargs) if kwargs else op.call(*args)
        with following:
            value = new_value(op, result, values, phase, kept, REDUCIBLE if deferring else _WIDE_FLOATS)
            if value is None:
                follower.follow_late(op, args, kwargs, result)
            elif deferring:
                defer(op, args, kwargs, result, values, value)
            elif peak < limit:
                table[id(value())], value.peak = value, peak
                if op.base == "relu" and (before := values[0].reading) is not None and before.size == result.numel():
                    value.reading = Reading(max(before.low, 0.0), max(before.high, 0.0), before.size, result.dtype)
            elif not (result.is_cpu and measure(result, values, flags, value, limit)):
                follower.follow_late(op, args, kwargs, result)
        return result

    def new_value(
        op: OpInfo, result: Tensor, values: list[Value], phase: str, flags: int, floats: frozenset[torch.dtype]
    ) -> Value | None:
        """None unless the result is a plain float tensor that fills a storage of its own."""
        if result.dtype not in floats or result.is_nested or result.layout is not torch.strided:
            return None
        storage = result.untyped_storage()
        if not op.writes and (
            values[0]() is storage or type(result) is not Tensor or result.nbytes != storage.nbytes()
        ):
            return None
        value = Value(storage)
        value.flags, value.peak, value.reading, value.flow = flags, inf, None, None
        value.writer = new_tuple(Spot, (phase, position.order, current.call, op.name, None, None))
        if op.writes:
            value.labels = values[0].labels
        if phase != "backward":
            flow = values[0].flow
            for other in values:
                if other.flow != flow:
                    flow = log.flow.join([each.flow for each in values])
                    break
            value.flow = flow
        return value

    def measure(result: Tensor, values: list[Value], flags: int, value: Value, limit: float) -> bool:
        """Whether the result is calm, or only passes on a NaN that has spread."""
        value.reading = reading = meter.take(result, None, False)
        if reading.counts is None:
            value.peak = reading.peak
            if not value.peak < limit or flags & Flag.SPREAD:
                return False
        elif flags & Flag.SPREAD and reading.kinds & NAN:
            pass_on(values, value)
        else:
            return False
        table[id(value())] = value
        return True

    def defer(op: OpInfo, args: Any, kwargs: Any, result: Tensor, values: list[Value], value: Value) -> None:
        table[id(value())], value.writer = value, position.spot(op)
        if (
            op.cast
            and args[0].dtype is not result.dtype
            and args[0].is_floating_point()
            and value.writer[0] == "forward"
        ):
            value.flags = Flag.NARROW if result.element_size() <= 2 else Flag.WIDE
        with private.Quiet():
            # Autograd takes a gradient over, rather than copy it, only if nothing else refers to that very tensor.
            held = result.detach() if value.writer[0] == "backward" else result
            value.reading = meter.queue(held, partial(value.recover, held), False)
            if value.flags & Flag.SCALED and held.dtype is torch.float16 and not op.copies:
                log.passes[-1].narrow_gradients.append(value.reading)
            window.ops.append(Deferred(op, args, kwargs, values, held, value, len(log.passes) - 1))
            window.bytes += held.nbytes
            window.close_if_full()

    return shortcut
