"""Counts the values of an fp16 gradient that lie at the very bottom of its range."""

import math
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._data.formats import FP16
from .._torch.tensors import REDUCIBLE, in_storage_order
from .kernels import count_true
from .meter import Meter

_SAMPLE = 1 << 16
_BOUNDS = (0, 1.5, 8.5)  # in units of fp16's smallest value
_MOST_KEPT = 8 << 20  # bytes of samples that wait to share their kernels


class Tallier:
    def __init__(self, meter: Meter) -> None:
        self.meter, self._bytes = meter, 0
        self._samples: list[tuple[Any, Tensor]] = []

    def add(self, tensor: Tensor, into: list[Any], *notes: Any) -> None:
        """Appends the size, the sample's size, its counts of 0, 1 and 2 to 8 times fp16's smallest, and the notes."""
        size = tensor.numel()
        if tensor.dtype not in REDUCIBLE or size < 2 or tensor.is_meta:
            return
        step = size // _SAMPLE | 1
        while math.gcd(step, size) > 1:  # or the sample would miss whole columns
            step += 2
        ordered = in_storage_order(tensor.detach())
        with suppress(torch.OutOfMemoryError):  # it serves only an estimate
            if step == 1 and ordered.untyped_storage().nbytes() <= 2 * ordered.nbytes:
                sample = ordered.reshape(-1)  # kept as it is, which costs no kernel
            elif ordered.is_contiguous():
                sample = ordered.reshape(-1)[::step].clone()
            else:
                sample = ordered.take(torch.arange(0, size, step, device=tensor.device))
            self._samples.append(((into, (size, sample.numel()), notes), sample))
            self._bytes += sample.nbytes
        if not self.meter.defers(tensor) or self._bytes > min(_MOST_KEPT, self.meter.spare_bytes // 16):
            self.launch()

    def launch(self) -> None:
        samples, self._samples, self._bytes = self._samples, [], 0
        self.meter.streams.wait()
        for batch in self.meter.batches(samples):
            with suppress(torch.OutOfMemoryError):
                rows = torch.stack([sample for _, sample in batch]).abs_().float()
                counts = [count_true(rows <= units * FP16.subnormal, 1) for units in _BOUNDS]
                self.meter.ask(counts, partial(_deliver, [entry for entry, _ in batch]))


def _deliver(entries: list[Any], counts: list[float]) -> None:
    for at, (into, sizes, notes) in enumerate(entries):
        zeros, up_to_one, up_to_eight = map(int, counts[at :: len(entries)])
        into.append((*sizes, zeros, up_to_one - zeros, up_to_eight - up_to_one, *notes))
