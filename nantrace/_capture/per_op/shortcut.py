"""The hot path. Most ops read calm CPU tensors and make one, and need none of an Invocation's bookkeeping.

Whatever is not that simple is declined, and takes the general path in `follow.py`, whose results this must match.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._measure import Reading
from ..._torch import private
from ..._torch.bounds import SAFE
from ..._torch.opinfo import OpInfo
from ..._torch.tensors import PLAIN, covers_storage
from ..state import Spot
from .invocation import Operand
from .values import Flag, Value

if TYPE_CHECKING:
    from .follow import OpFollower

_WIDE_FLOATS = frozenset({torch.float32, torch.bfloat16, torch.float64})
_INDICES = frozenset({torch.int64, torch.int32, torch.bool})
_Parameter = torch.nn.Parameter


def make_shortcut(follower: OpFollower) -> Callable[[OpInfo, Any, dict[str, Any]], Tensor | None]:
    context, values, aliases, window = follower.context, follower.table, follower.aliases, follower.window
    position, floor, take, nodes = context.position, min(context.floor, SAFE), context.meter.take, context.log.flow
    following = context.guard("follow an op")

    def plan(op: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        flags, bounded = 0, op.bound is not None
        peaks: list[float] = []
        flows: list[int] = []
        first = None
        for at, arg in enumerate(args[0] if op.joins else args):
            kind = type(arg)
            if kind is Tensor or kind is _Parameter:
                storage = arg.untyped_storage()
                value = values.get(id(storage))
                if value is None or value() is not storage or (aliases and id(arg) in aliases):
                    return None
                dtype = arg.dtype
                if dtype in _WIDE_FLOATS:
                    if value.flags & Flag.UNKNOWN and arg.is_cpu and not arg.is_nested and covers_storage(arg):
                        follower.read(Operand(arg, value))
                    peaks.append(value.peak)
                elif dtype in _INDICES:
                    bounded = False
                else:
                    return None
                flags |= value.flags
                if value.flow is not None and value.flow not in flows:
                    flows.append(value.flow)
                if first is None:
                    first = value
            elif kind is float or kind is int:
                if at in op.numbers:
                    if arg and not 1 / SAFE < abs(arg) < floor:
                        return None
                    peaks.append(abs(arg))
            elif kind is list:
                if arg and type(arg[0]) is not int:
                    return None
            elif arg is not None and isinstance(arg, (Tensor, complex)):
                return None
        for name, arg in kwargs.items():
            if name == "alpha" or name == "value":
                if not abs(arg) < floor:
                    return None
                peaks.append(abs(arg))
            elif name != "memory_format":
                return None
        if first is None or flags & (Flag.UNKNOWN | Flag.DIRTY | Flag.TESTED) or (first.rounding and op.keeps_zero):
            return None
        phase = "forward" if position.call is not None else position.phase()
        if phase == "forward":
            if flags & Flag.LARGE:
                return None
            flags, limit = op.width or flags & Flag.WIDTH, floor
        elif phase == "backward":
            flags, limit = flags & (Flag.SCALED | Flag.FLUSHED), SAFE
        elif position.optimizers:
            flags, limit = first.flags & Flag.WIDTH if op.writes else 0, SAFE
        else:
            return None
        peak = op.bound(args, peaks) if bounded else inf  # type: ignore[misc]
        if op.writes and not (peak < limit and args[0].dtype in _WIDE_FLOATS and covers_storage(args[0])):
            return None
        return phase, flags, peak, limit, first, flows

    def shortcut(op: OpInfo, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        try:
            planned = None if window.active or private.mode_count() else plan(op, args, kwargs)
        except (RuntimeError, AttributeError, IndexError, TypeError):  # no storage, or an overload of another form
            return None
        if planned is None:
            return None
        result = op.call(*args, **kwargs)
        with following:
            if not record(op, result, *planned):
                follower.follow_late(op, args, kwargs, result)
        return result

    def record(
        op: OpInfo, result: Tensor, phase: str, flags: int, peak: float, limit: float, first: Value, flows: list[int]
    ) -> bool:
        reading: Reading | None = None
        if result.dtype not in _WIDE_FLOATS or type(result) not in PLAIN or result.is_nested:
            return False
        try:
            storage = result.untyped_storage()
        except RuntimeError:  # it is sparse
            return False
        if not op.writes and first() is storage:
            return True
        if not peak < limit:
            if not result.is_cpu or result.nbytes != storage.nbytes():
                return False
            reading = take(result)
            peak = reading.peak
            if reading.counts or not peak < limit:
                return False
        value = values[id(storage)] = Value(storage)
        value.flags, value.peak, value.reading, value.flow = flags, peak, reading, None
        value.writer = tuple.__new__(Spot, (phase, position.order, position.call, None, None, None))
        if op.writes:
            value.labels = first.labels
        if flows and phase == "forward":
            if len(flows) > 1:
                nodes.append((None, tuple(flows)))
            value.flow = flows[0] if len(flows) == 1 else len(nodes) - 1
        if op.base == "relu" and (before := first.reading) is not None and before.size == result.numel():
            value.reading = Reading(max(before.low, 0.0), max(before.high, 0.0), before.size, result.dtype)
        return True

    return shortcut
