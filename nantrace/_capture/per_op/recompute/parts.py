"""Runs a check on the bad slices of an op that is too large to run again whole.

It does that on the host if the device is full, or has no fp64.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ...._measure import Asking, Meter
from ...._torch.devices import widest_float
from ...._torch.tensors import is_float, real
from ..invocation import Invocation, Operand

T = TypeVar("T")
_BYTES_PER_ELEMENT = 32  # an fp64 copy, and the masks and temporaries beside it
_LEAST = 1 << 14  # elements. Smaller slices would cost more syncs than the host does.
_MOST_PARTS = 8


class OpPart(NamedTuple):
    """An op on a slice of its output, or on all of it."""

    invocation: Invocation
    output: Operand
    twins: dict[Operand, Operand]  # each operand of the whole op, and what stands for it here
    cut: tuple[int, int, int] | None = None  # dimension, start and length in the whole output


def in_parts(
    meter: Meter, invocation: Invocation, output: Operand, check: Callable[[OpPart], Asking[T]], guide: Operand | None
) -> Asking[list[T]]:
    """Runs the check on the slices in which `guide` is not finite, or with no guide on the first slice."""
    spare_bytes = meter.spare_bytes
    size = output.view.numel() + sum(operand.view.numel() for operand in invocation.inputs if operand.floating)
    parts = _cut(invocation, output, math.ceil(size / max(spare_bytes // _BYTES_PER_ELEMENT, _LEAST)))
    if len(parts) > 1:
        parts = (yield from _non_finite_parts(parts, guide)) if guide else parts[:1]
    need = min(size * _BYTES_PER_ELEMENT, spare_bytes)
    while meter.scratch and meter.scratch + need > spare_bytes:  # other checks hold temporaries until the next fetch
        yield ()
    meter.scratch += need
    answers = []
    try:
        for part in parts:
            if widest_float(output.view.device) is torch.float64:
                with suppress(torch.OutOfMemoryError):
                    answers.append((yield from check(part)))
                    continue
            answers.append((yield from check(_changed(part, lambda operand, tensor: tensor.cpu(), part.cut))))
    finally:
        meter.scratch -= need
    return answers


def _cut(invocation: Invocation, output: Operand, count: int) -> list[OpPart]:
    whole = OpPart(invocation, output, {operand: operand for operand in (*invocation.operands, *invocation.outputs)})
    if count < 2 or not invocation.is_rerunnable or not invocation.op.sliceable:
        return [whole]
    axes, shape = invocation.axes(output), output.view.shape
    through = {operand: axes(operand.key or 0, operand.view.shape) for operand in invocation.operands}
    through |= {each: list(range(len(shape))) for each in invocation.outputs if each.view.shape == shape}
    dims = {dim for operand in invocation.inputs for dim in through[operand] if dim is not None}
    if not dims:
        return [whole]
    dim = max(dims, key=shape.__getitem__)
    step = math.ceil(shape[dim] / count)

    def part(start: int) -> OpPart:
        length = min(step, shape[dim] - start)

        def narrow(operand: Operand, tensor: Tensor) -> Tensor:
            own = through.get(operand, [])
            return tensor.narrow(own.index(dim), start, length) if dim in own else tensor

        return _changed(whole, narrow, (dim, start, length))

    return [part(start) for start in range(0, shape[dim], step)]


def _changed(part: OpPart, change: Callable[[Operand, Tensor], Tensor], cut: tuple[int, int, int] | None) -> OpPart:
    invocation, twins = part.invocation.changed(change)
    return OpPart(invocation, twins[part.output], {whole: twins[own] for whole, own in part.twins.items()}, cut)


def _non_finite_parts(parts: list[OpPart], guide: Operand) -> Asking[list[OpPart]]:
    """Returns the non-finite parts. Those with infinities come first, because a NaN hides the size of an overflow."""
    tensors = [part.twins[guide].get() for part in parts]
    if any(tensor is None or not is_float(tensor) or tensor.element_size() == 1 for tensor in tensors):
        return parts[:_MOST_PARTS]
    try:
        asked = [end for tensor in tensors if tensor is not None for end in (real(tensor).amin(), real(tensor).amax())]
    except torch.OutOfMemoryError:
        asked = [end for tensor in tensors if tensor is not None for end in torch.aminmax(real(tensor.cpu()))]
    ends = yield asked
    spans = [(high - low, part) for low, high, part in zip(ends[::2], ends[1::2], parts)]
    infinite, with_nans = [p for span, p in spans if span == math.inf], [p for span, p in spans if span != span]
    return [*infinite[: _MOST_PARTS - bool(with_nans)], *with_nans][:_MOST_PARTS]
