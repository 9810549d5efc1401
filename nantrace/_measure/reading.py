"""Defines a reading: one tensor's range, and its counts of each kind of non-finite value."""

from collections.abc import Callable
from math import inf

import torch
from torch import Tensor

from .._data.formats import format_of
from .._data.kinds import KINDS, kinds_among, kinds_present
from .._data.record import Stats
from .._torch.tensors import dtype_name

Refetch = Callable[[], Tensor | None]  # gives a tensor again, or None once it has been overwritten


class Reading:
    """One tensor's statistics, set when they reach the host. Until then, or if no value is finite, `low` > `high`."""

    __slots__ = ("low", "high", "size", "dtype", "counts", "__dict__")
    exact = True  # or else the counts only show which kinds the two ends were
    # Only on a device, until the figures have arrived.
    tensor: Tensor | None = None
    source: Refetch | None = None
    wanted = True

    def __init__(self, low: float, high: float, size: int, dtype: torch.dtype) -> None:
        self.low, self.high, self.size, self.dtype = low, high, size, dtype
        self.counts: tuple[int, ...] | None = None  # None if all is finite

    @property
    def missing(self) -> bool:
        return self.low > self.high and not self.counts and self.size > 0

    @property
    def peak(self) -> float:
        return -self.low if -self.low > self.high else self.high if self.high > 0 else 0.0

    @property
    def kinds(self) -> int:
        return kinds_present(self.counts) if self.counts else 0

    def set_ends(self, ends: list[float]) -> None:
        finite = [end for end in ends if abs(end) < inf]
        self.low, self.high = min(finite, default=inf), max(finite, default=-inf)
        if len(finite) < len(ends):
            kinds = kinds_among(ends)
            self.counts, self.exact = tuple(int(bool(kinds & kind)) for kind in KINDS), False

    def set_census(self, figures: list[float]) -> None:
        """Sets the reading from five numbers for each piece of the tensor, as `kernels.census` returns them."""
        counts = (int(sum(figures[2::5])), int(sum(figures[3::5])), int(sum(figures[4::5])))
        self.low, self.high, self.exact = min(figures[::5]), max(figures[1::5]), True
        self.counts = counts if any(counts) else None

    def freeze(self) -> Stats:
        low, high = (self.low, self.high) if self.low <= self.high else (None, None)
        return Stats(low, high, *(self.counts or (0, 0, 0)), self.size, dtype_name(self.dtype))  # type: ignore[call-arg,arg-type]


def merge(readings: list[Reading]) -> Stats:
    """Merges the readings. If they have several dtypes, the result has the narrowest, which overflows first."""
    if len(readings) == 1:
        return readings[0].freeze()
    low, high, size, counts, dtype = inf, -inf, 0, [0, 0, 0], readings[0].dtype
    for reading in readings:
        low, high, size = min(low, reading.low), max(high, reading.high), size + reading.size
        if reading.counts:
            counts = [total + count for total, count in zip(counts, reading.counts)]
        if reading.dtype is not dtype:
            dtype = min(dtype, reading.dtype, key=lambda d: format_of(dtype_name(d)).largest)
    some = low <= high
    return Stats(low if some else None, high if some else None, *counts, size, dtype_name(dtype))  # type: ignore[call-arg,arg-type]
