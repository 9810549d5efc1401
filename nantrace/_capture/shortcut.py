"""The hot path. Most ops read calm CPU tensors and make one, and need none of a Step's bookkeeping.

Whatever is not that simple is declined, and takes the general path in `ops.py`, whose results this must match.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor

from .._record import Site
from . import private
from .meter import Held, Reading
from .opinfo import OpInfo
from .ops import OpTracker
from .tensors import covers_storage
from .values import DIRTY, FLUSHED, LARGE, SCALED, TESTED, UNKNOWN, WIDTH, Value

DECLINED: Any = object()
_SAFE = 1e37
_WIDE_FLOATS = frozenset({torch.float32, torch.bfloat16, torch.float64})
_INDICES = frozenset({torch.int64, torch.int32, torch.bool})
_Parameter = torch.nn.Parameter


def make_shortcut(tracker: OpTracker) -> Callable[[OpInfo, Any, dict[str, Any]], Any]:
    state, values, aliases, window = tracker.state, tracker.table.values, tracker.aliases, tracker.window
    floor, phase_now, take, nodes = min(state.floor, _SAFE), tracker.locator.phase, state.meter.take, state.flow.nodes

    def plan(op: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        flags, bounded = 0, op.bound is not None
        peaks: list[float] = []
        flows: list[int] = []
        first = None
        for position, arg in enumerate(args[0] if op.joins else args):
            kind = type(arg)
            if kind is Tensor or kind is _Parameter:
                storage = arg.untyped_storage()
                value = values.get(id(storage))
                if value is None or value() is not storage or (aliases and id(arg) in aliases):
                    return DECLINED
                dtype = arg.dtype
                if dtype in _WIDE_FLOATS:
                    if value.flags & UNKNOWN and arg.is_cpu and not arg.is_nested and covers_storage(arg):
                        tracker.read(Held(arg), value, None)
                    peaks.append(value.peak)
                elif dtype in _INDICES:
                    bounded = False
                else:
                    return DECLINED
                flags |= value.flags
                if value.flow is not None and value.flow not in flows:
                    flows.append(value.flow)
                if first is None:
                    first = value
            elif kind is float or kind is int:
                if position in op.numbers:
                    if arg and not 1e-37 < abs(arg) < floor:
                        return DECLINED
                    peaks.append(abs(arg))
            elif kind is list:
                if arg and type(arg[0]) is not int:
                    return DECLINED
            elif arg is not None and isinstance(arg, (Tensor, complex)):
                return DECLINED
        for name, arg in kwargs.items():
            if name == "alpha" or name == "value":
                if not abs(arg) < floor:
                    return DECLINED
                peaks.append(abs(arg))
            elif name != "memory_format":
                return DECLINED
        if first is None or flags & (UNKNOWN | DIRTY | TESTED) or (first.rounding and op.keeps_zero):
            return DECLINED
        phase = "forward" if state.call is not None else phase_now()
        if phase == "forward":
            if flags & LARGE:
                return DECLINED
            flags, limit = op.width or flags & WIDTH, floor
        elif phase == "backward":
            flags, limit = flags & (SCALED | FLUSHED), _SAFE
        elif state.in_optimizer:
            flags, limit = first.flags & WIDTH if op.writes else 0, _SAFE
        else:
            return DECLINED
        peak = op.bound(args, peaks) if bounded else inf  # type: ignore[misc]
        if op.writes and not (peak < limit and args[0].dtype in _WIDE_FLOATS and covers_storage(args[0])):
            return DECLINED
        return phase, flags, peak, limit, first, flows

    def shortcut(op: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            planned = DECLINED if window.active or private.mode_count() else plan(op, args, kwargs)
        except Exception:  # a tensor with no storage, or an overload of another form
            return DECLINED
        if planned is DECLINED:
            return DECLINED
        phase, flags, peak, limit, first, flows = planned
        result = op.call(*args, **kwargs)
        try:
            reading: Reading | None = None
            if result.dtype not in _WIDE_FLOATS or type(result) not in (Tensor, _Parameter) or result.is_nested:
                return tracker.catch_up(op, args, kwargs, result)
            storage = result.untyped_storage()
            if not op.writes and first() is storage:
                return result
            if not peak < limit:
                reading = take(result)
                peak = reading.peak
                if reading.counts or not (peak < limit and result.is_cpu and result.nbytes == storage.nbytes()):
                    return tracker.catch_up(op, args, kwargs, result)
            value = values[id(storage)] = Value(storage)
            value.flags, value.peak, value.reading = flags, peak, reading
            value.writer = (phase, state.call.site if state.call else Site, state.order)
            if op.writes:
                value.labels = first.labels
            if flows and phase == "forward":
                if len(flows) > 1:
                    nodes.append((None, tuple(flows)))
                value.flow = flows[0] if len(flows) == 1 else len(nodes) - 1
            if op.base == "relu" and (before := first.reading) is not None and before.size == result.numel():
                value.reading = Reading(max(before.low, 0.0), max(before.high, 0.0), before.size, result.dtype)
        except Exception:
            return tracker.catch_up(op, args, kwargs, result)
        return result

    return shortcut
