"""Detects an uninitialized tensor by two marks that are written into it when it is allocated.

Its values alone cannot show this: fresh memory is often all zeros, and a write through `.data` or NumPy leaves no other
trace.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from . import private
from .tensors import is_readable, local, plain_storage

_MARKS = [3 * 2.0**-24, -5 * 2.0**-24]  # all but 0, and exact in every float format, so that a cast keeps them


def _ends_of(tensor: Tensor) -> Tensor | None:
    """Returns a view of the first and last values. A write through it does not raise the tensor's version."""
    inner = local(tensor)
    if inner is None or plain_storage(inner) is None or inner.numel() < 2 or not is_readable(inner):
        return None
    last = sum((size - 1) * stride for size, stride in zip(inner.shape, inner.stride()))
    return inner.data.as_strided((2,), (last,)) if last else None


def mark_as_unwritten(tensor: Tensor) -> None:
    """Writes the marks. Call it only on memory that has just been allocated, whose values are arbitrary."""
    with private.Quiet():
        if (ends := _ends_of(tensor)) is not None:
            ends[0], ends[1] = _MARKS


def take_unwritten(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Returns those that still have both marks, and sets the marks to 0. It syncs once for each device."""
    by_device: dict[torch.device, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    found = []
    with private.Quiet():
        for tensor in tensors:
            if (ends := _ends_of(tensor)) is not None:
                by_device[ends.device].append((tensor, ends))
        for group in by_device.values():
            values = torch.stack([ends for _, ends in group]).tolist()
            found += [each for each, pair in zip(group, values) if pair == _MARKS]
        for _, ends in found:
            ends.zero_()
    return [tensor for tensor, _ in found]


def has_zeros_at_its_ends(tensor: Tensor) -> bool:
    """Returns whether the tensor is still as `take_unwritten` left it."""
    with private.Quiet():
        return (ends := _ends_of(tensor)) is not None and not ends.any()
