"""Tensor statistics: read at once on a CPU, where that is free, and fetched in batches from any other device."""

from __future__ import annotations

import math
from collections.abc import Iterable
from math import inf
from typing import Any

import torch
from torch import Tensor

from .._formats import format_of
from .._record import Stats
from .tensors import REDUCIBLE, dtype_name, in_storage_order, is_readable, real

# Tests turn this on to run an accelerator's code path without one.
DEFER_ON_CPU = False
_UNIT = format_of("float16").subnormal
_TALLY_SAMPLE = 1 << 16


class Reading:
    """One tensor's statistics, filled in when they reach the host. With no finite value, `low` > `high`."""

    __slots__ = ("low", "high", "size", "dtype", "counts")

    def __init__(self, low: float, high: float, size: int, dtype: torch.dtype) -> None:
        self.low, self.high, self.size, self.dtype = low, high, size, dtype
        self.counts: tuple[int, int, int] | None = None  # NaN, +inf, -inf; None if all is finite

    @property
    def peak(self) -> float:
        return -self.low if -self.low > self.high else self.high if self.high > 0 else 0.0

    def freeze(self) -> Stats:
        return merge([self])


def merge(readings: list[Reading]) -> Stats:
    """Of several dtypes, the result names the narrowest, since that one overflows first."""
    if len(readings) == 1 and not (only := readings[0]).counts and only.low <= only.high:
        return Stats(only.low, only.high, 0, 0, 0, only.size, dtype_name(only.dtype))
    low, high, size, nans, positive, negative = inf, -inf, 0, 0, 0, 0
    dtype = readings[0].dtype
    for reading in readings:
        low, high, size = min(low, reading.low), max(high, reading.high), size + reading.size
        if reading.counts:
            nans, positive, negative = map(sum, zip(reading.counts, (nans, positive, negative)))
        if reading.dtype is not dtype:
            dtype = min(dtype, reading.dtype, key=lambda d: format_of(dtype_name(d)).largest)
    some = low <= high
    return Stats(low if some else None, high if some else None, nans, positive, negative, size, dtype_name(dtype))


class Held:
    """A tensor kept for a second look. Just before it is overwritten, it is swapped for a copy or for None."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor | None) -> None:
        self.tensor = tensor

    def get(self) -> Tensor | None:
        tensor = self.tensor
        return tensor if tensor is not None and (is_readable(tensor) or not tensor.numel()) else None


def to_host(scalars: Iterable[Tensor]) -> list[float]:
    """Many 0-dim tensors, with one sync for each device."""
    groups: dict[torch.device, dict[torch.dtype, list[tuple[int, Tensor]]]] = {}
    count = 0
    for count, scalar in enumerate(scalars, 1):
        groups.setdefault(scalar.device, {}).setdefault(scalar.dtype, []).append((count - 1, scalar))
    values = [0.0] * count
    for device, by_dtype in groups.items():
        wide = torch.float32 if device.type == "mps" else torch.float64
        stacked = torch.cat([torch.stack([scalar for _, scalar in group]).to(wide) for group in by_dtype.values()])
        for (index, _), value in zip((entry for group in by_dtype.values() for entry in group), stacked.tolist()):
            values[index] = value
    return values


def _census(tensor: Tensor) -> list[Tensor]:
    counts = [torch.count_nonzero(mask) for mask in (tensor != tensor, tensor == inf, tensor == -inf)]
    ends = tensor.nan_to_num(inf, inf, inf).amin(), tensor.nan_to_num(-inf, -inf, -inf).amax()
    return [*ends, *counts]


def _fill(reading: Reading, census: list[float]) -> None:
    reading.low, reading.high = census[:2]
    reading.counts = (int(census[2]), int(census[3]), int(census[4]))


class Meter:
    """Callers pass local float tensors, and keep these ops out of sight of autograd and modes."""

    def __init__(self) -> None:
        self.defer_all = DEFER_ON_CPU
        self.blind = False  # a tensor had no values to read
        self._pending: list[tuple[Reading, Tensor, Tensor, Held | None]] = []
        self._tallies: list[tuple[list[Any], tuple[Any, ...], list[Tensor]]] = []

    def take(self, tensor: Tensor, held: Held | None = None, now: bool = False) -> Reading:
        """A deferred reading of a non-finite tensor has exact counts and range only if `held` still has it."""
        size, dtype, on_cpu = tensor.numel(), tensor.dtype, tensor.is_cpu
        if not size or (not on_cpu and tensor.is_meta):
            self.blind |= size > 0
            return Reading(inf, -inf, size, dtype)
        if dtype not in REDUCIBLE:
            tensor = real(tensor)
        low, high = torch.aminmax(tensor if tensor.is_contiguous() else in_storage_order(tensor))
        if not now and (self.defer_all or not on_cpu):
            reading = Reading(inf, -inf, size, dtype)
            self._pending.append((reading, low, high, held))
            return reading
        reading = Reading(low.item(), high.item(), size, dtype)
        if not (-inf < reading.low and reading.high < inf):
            _fill(reading, to_host(_census(tensor)))
        return reading

    def tally(self, tensor: Tensor, into: list[Any], *notes: Any) -> None:
        """Append the size, the sample's size, its counts of 0, 1 and 2 to 8 times fp16's smallest, and the notes."""
        size = tensor.numel()
        if tensor.dtype not in REDUCIBLE or size < 2 or tensor.is_meta:
            return
        step = size // _TALLY_SAMPLE | 1
        while math.gcd(step, size) > 1:  # or the sample would miss whole columns
            step += 2
        sample = in_storage_order(tensor).reshape(-1)[::step].abs().float()
        counts = [torch.count_nonzero(sample <= units * _UNIT) for units in (0, 1.5, 8.5)]
        self._tallies.append((into, (size, sample.numel(), *notes), counts))

    def fetch(self) -> None:
        """One sync for all that is pending, and one more if any of it was not finite."""
        pending, self._pending = self._pending, []
        tallies, self._tallies = self._tallies, []
        wanted = [end for entry in pending for end in entry[1:3]] + [count for entry in tallies for count in entry[2]]
        values = iter(to_host(wanted))
        suspects = []
        for reading, _, _, held in pending:
            low, high = next(values), next(values)
            if -inf < low and high < inf:
                reading.low, reading.high = low, high
            elif held is not None and (tensor := held.get()) is not None:
                suspects.append((reading, _census(real(tensor))))
            else:
                reading.counts = (int(math.isnan(low)), int(high == inf), int(low == -inf))
                ends = [end for end in (low, high) if math.isfinite(end)]
                reading.low, reading.high = min(ends, default=inf), max(ends, default=-inf)
        for into, (size, sampled, *notes), _ in tallies:
            zeros, up_to_one, up_to_eight = (int(next(values)) for _ in range(3))
            into.append((size, sampled, zeros, up_to_one - zeros, up_to_eight - up_to_one, *notes))
        figures = to_host(figure for _, census in suspects for figure in census)
        for index, (reading, _) in enumerate(suspects):
            _fill(reading, figures[5 * index : 5 * index + 5])
