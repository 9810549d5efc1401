"""One tensor's range, and its counts of each kind of non-finite value."""

from math import inf

import torch
from torch import Tensor

from .._data.formats import format_of
from .._data.kinds import KINDS, kinds_among, kinds_present
from .._data.record import Stats
from .._torch.tensors import dtype_name


class Reading:
    """Filled in when its figures reach the host. With no finite value, `low` > `high`."""

    __slots__ = ("low", "high", "size", "dtype", "counts")

    def __init__(self, low: float, high: float, size: int, dtype: torch.dtype) -> None:
        self.low, self.high, self.size, self.dtype = low, high, size, dtype
        self.counts: tuple[int, ...] | None = None  # None if all is finite

    @property
    def peak(self) -> float:
        return -self.low if -self.low > self.high else self.high if self.high > 0 else 0.0

    @property
    def kinds(self) -> int:
        return kinds_present(self.counts) if self.counts else 0

    def set_ends(self, low: float, high: float) -> None:
        """From the minimum and the maximum alone, which show kinds but not how many of each."""
        self.low, self.high = low, high
        if not (-inf < low and high < inf):
            self.counts = tuple(int(bool(kinds_among((low, high)) & kind)) for kind in KINDS)
            ends = [end for end in (low, high) if abs(end) < inf]
            self.low, self.high = min(ends, default=inf), max(ends, default=-inf)

    def set_census(self, low: float, high: float, *counts: float) -> None:
        self.low, self.high, self.counts = low, high, tuple(map(int, counts)) if any(counts) else None

    def freeze(self) -> Stats:
        return merge([self])


def merge(readings: list[Reading]) -> Stats:
    """Of several dtypes, the result names the narrowest, since that one overflows first."""
    low, high, size, counts, dtype = inf, -inf, 0, [0, 0, 0], readings[0].dtype
    for reading in readings:
        low, high, size = min(low, reading.low), max(high, reading.high), size + reading.size
        if reading.counts:
            counts = [total + count for total, count in zip(counts, reading.counts)]
        if reading.dtype is not dtype:
            dtype = min(dtype, reading.dtype, key=lambda d: format_of(dtype_name(d)).largest)
    some = low <= high
    return Stats(low if some else None, high if some else None, *counts, size, dtype_name(dtype))  # type: ignore[call-arg,arg-type]


def kind_masks(tensor: Tensor) -> Tensor:
    """Where each of KINDS is, along a new first dimension."""
    if tensor.is_complex():
        return kind_masks(tensor.real) | kind_masks(tensor.imag)
    return torch.stack([tensor != tensor, tensor == inf, tensor == -inf])
