"""Takes readings: at once on a CPU, where that is free, and in batches on any other device."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from .._data.formats import FP16
from .._torch.tensors import REDUCIBLE, in_storage_order, real
from .reading import Reading, kind_masks

# Tests turn this on to run an accelerator's code path without one.
DEFER_ON_CPU = False
_UNIT = FP16.subnormal
_TALLY_SAMPLE = 1 << 16

Source = Callable[[], Tensor | None]  # gives a tensor again, or None once it has been overwritten


def to_host(tensors: Sequence[Tensor]) -> list[float]:
    """The values of many tensors of at most one dimension, in order, with one sync for each device."""
    groups: dict[torch.device, dict[tuple[torch.dtype, int], list[int]]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault(tensor.device, {}).setdefault((tensor.dtype, tensor.dim()), []).append(index)
    found: list[list[float]] = [[]] * len(tensors)
    for device, alike in groups.items():
        wide = torch.float32 if device.type == "mps" else torch.float64
        parts = [(torch.cat if dim else torch.stack)([tensors[i] for i in group]) for (_, dim), group in alike.items()]
        values = iter(torch.cat([part.to(wide) for part in parts]).tolist())
        for index in (index for group in alike.values() for index in group):
            found[index] = [next(values) for _ in range(tensors[index].numel())]
    return [value for values in found for value in values]


def _census(tensor: Tensor) -> list[Tensor]:
    ends = tensor.nan_to_num(inf, inf, inf).amin(), tensor.nan_to_num(-inf, -inf, -inf).amax()
    return [*ends, *map(torch.count_nonzero, kind_masks(tensor))]


class Meter:
    """Callers pass local float tensors, and keep these ops out of sight of autograd and modes."""

    def __init__(self) -> None:
        self.defer_all = DEFER_ON_CPU
        self.blind = False  # a tensor had no values to read
        self.pending: list[tuple[Sequence[Tensor], Callable[..., None]]] = []

    def defers(self, tensor: Tensor) -> bool:
        return self.defer_all or not tensor.is_cpu

    def take(self, tensor: Tensor, source: Source | None = None) -> Reading:
        """A deferred reading of a non-finite tensor has exact counts and range only if `source` still has it."""
        reading, on_cpu = Reading(inf, -inf, tensor.numel(), tensor.dtype), tensor.is_cpu
        if not reading.size or (not on_cpu and tensor.is_meta):
            self.blind |= reading.size > 0
            return reading
        if reading.dtype not in REDUCIBLE:
            tensor = real(tensor)
        low, high = ends = torch.aminmax(tensor if tensor.is_contiguous() else in_storage_order(tensor))
        if self.defer_all or not on_cpu:
            self.pending.append((ends, partial(self._take_ends, reading, source)))
            return reading
        reading.low, reading.high = low.item(), high.item()
        if not (-inf < reading.low and reading.high < inf):
            reading.set_census(*(figure.item() for figure in _census(tensor)))
        return reading

    def _take_ends(self, reading: Reading, source: Source | None, low: float, high: float) -> None:
        reading.set_ends(low, high)
        if reading.counts and source and (tensor := source()) is not None:
            self.pending.append((_census(real(tensor)), reading.set_census))

    def tally(self, tensor: Tensor, into: list[Any], *notes: Any) -> None:
        """Append the size, the sample's size, its counts of 0, 1 and 2 to 8 times fp16's smallest, and the notes."""
        size = tensor.numel()
        if tensor.dtype not in REDUCIBLE or size < 2 or tensor.is_meta:
            return
        step = size // _TALLY_SAMPLE | 1
        while math.gcd(step, size) > 1:  # or the sample would miss whole columns
            step += 2
        sample = in_storage_order(tensor).reshape(-1)[::step].abs().float()
        sampled = sample.numel()

        def append(zeros: float, up_to_one: float, up_to_eight: float) -> None:
            into.append((size, sampled, int(zeros), int(up_to_one - zeros), int(up_to_eight - up_to_one), *notes))

        self.pending.append(([torch.count_nonzero(sample <= units * _UNIT) for units in (0, 1.5, 8.5)], append))

    def fetch(self, questions: Sequence[Sequence[Tensor]] = ()) -> list[list[float]]:
        """The answers, and all that is pending: in one sync, and one more if a reading was not finite."""
        pending, self.pending = self.pending, []
        asked = [*questions, *(tensors for tensors, _ in pending)]
        values = iter(to_host([tensor for tensors in asked for tensor in tensors]))
        answers = [[next(values) for tensor in tensors for _ in range(tensor.numel())] for tensors in asked]
        for (_, deliver), answer in zip(pending, answers[len(questions) :]):
            deliver(*answer)
        if self.pending:
            self.fetch()
        return answers[: len(questions)]
