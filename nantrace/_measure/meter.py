"""Takes readings: at once on a CPU, where that is free; on any other device in batches, with few kernels and syncs."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from .._data.kinds import NAN
from .._torch import private
from .._torch.tensors import REDUCIBLE, in_storage_order, is_readable, real
from . import kernels
from .reading import Reading, Refetch
from .transfer import Streams, to_host

# Tests turn this on to run an accelerator's code path without one.
DEFER_ON_CPU = False
MAX_SPARE_BYTES = 4 << 30
_SHARE = 4  # we take at most one part in this many of a device's free memory
_HOST_SPARE_BYTES = 64 << 20
_SMALL = 4 << 20  # bytes. Copying such tensors side by side costs less than a kernel for each.
_BATCH = 64 << 20
_NANS_COUNTED_UNASKED = 64  # in one fetch. The first few are near a birth; the rest only passed it on.
_TYPE_CODES = {torch.float32: "f", torch.float64: "d"}

Pairs = list[tuple[Reading, Tensor]]


class Meter:
    """Measures tensors. Callers pass local float tensors, and hide these ops from autograd and modes."""

    def __init__(self) -> None:
        self.defer_all = DEFER_ON_CPU
        self.devices: set[torch.device] = set()
        self.streams = Streams()
        self.spare_bytes = MAX_SPARE_BYTES  # bytes that we may use on a device
        self.scratch = 0  # bytes of it that checks hold while they wait for a fetch
        self.blind = False  # a tensor had no values to read
        self.missed = 0  # readings whose figures have not arrived
        self._queued: list[Reading] = []
        self._pending: list[tuple[Sequence[Tensor], Callable[[list[float]], None]]] = []
        self._ends: dict[torch.dtype, Any] = {}  # where a CPU tensor's are written, which saves two allocations

    def defers(self, tensor: Tensor) -> bool:
        return self.defer_all or not tensor.is_cpu

    def may_measure_late(self, tensor: Tensor) -> bool:
        return self.defers(tensor) and tensor.nbytes <= _SMALL

    def notice(self, device: torch.device) -> None:
        """Records that the step has just run something on this device's current stream."""
        if device not in self.devices:
            self.devices.add(device)
            self.survey()
        self.streams.record(device)

    def survey(self) -> None:
        self.spare_bytes = min([MAX_SPARE_BYTES, *(private.free_memory(device) // _SHARE for device in self.devices)])

    def take(self, tensor: Tensor, source: Refetch | None = None, wanted: bool = True) -> Reading:
        """Measures the tensor as it is now.

        If it is not finite, its counts and range are exact only if they are `wanted`, and on a device only if `source`
        still has it at the fetch.
        """
        if self.defer_all or not tensor.is_cpu:
            reading = self.queue(tensor, source, wanted)
            self.launch([reading])
            return reading
        size, dtype = tensor.numel(), tensor.dtype
        if not size:
            return Reading(inf, -inf, size, dtype)
        if dtype in REDUCIBLE and (tensor.is_contiguous() or (tensor := in_storage_order(tensor)).is_contiguous()):
            ends, read = self._ends.get(dtype) or self._make_ends(tensor)
            torch.aminmax(tensor, out=ends)
            low, high = read()
            reading = Reading(low, high, size, dtype)
            if -inf < low and high < inf:
                return reading
            reading.set_ends([low, high])
        else:
            reading = Reading(inf, -inf, size, dtype)
            reading.set_ends([end.item() for end in kernels.ends(tensor, _HOST_SPARE_BYTES)])
        if wanted and not reading.exact:
            reading.set_census(kernels.census_on_host(tensor, _HOST_SPARE_BYTES))
        return reading

    def take_census(self, tensor: Tensor) -> Reading:
        """Measures a CPU tensor that is expected not to be finite."""
        reading = Reading(inf, -inf, tensor.numel(), tensor.dtype)
        if reading.size:
            reading.set_census(kernels.census_on_host(tensor, _HOST_SPARE_BYTES))
        return reading

    def _make_ends(self, like: Tensor) -> Any:
        """Returns two output tensors and a function that reads them. Python reads its own float formats from memory."""
        with torch.inference_mode(False):
            if like.dtype in _TYPE_CODES:
                numbers = array(_TYPE_CODES[like.dtype], (0, 0))
                both, read = torch.frombuffer(numbers, dtype=like.dtype), numbers.tolist
            else:
                read = partial(private.to_list, both := like.new_empty(2))
        return self._ends.setdefault(like.dtype, (both.unbind(), read))

    def queue(self, tensor: Tensor, source: Refetch | None = None, wanted: bool = True) -> Reading:
        """Queues a reading that shares its kernels with others. Call `launch` before the tensor is overwritten."""
        if tensor.is_cpu and not self.defer_all:
            return self.take(tensor, source, wanted)
        reading = Reading(inf, -inf, tensor.numel(), tensor.dtype)
        if tensor.is_meta:
            self.blind |= reading.size > 0
        elif reading.size:
            self.notice(tensor.device)
            self.missed += 1
            reading.tensor, reading.source, reading.wanted = tensor, source, wanted
            self._queued.append(reading)
            if reading.size * tensor.element_size() > _SMALL:  # while it is in the cache, and the host is ahead
                self.launch([reading])
        return reading

    def launch(self, readings: Iterable[Reading] | None = None) -> None:
        """Starts the kernels of these queued readings, or of all, on the current stream."""
        pairs = []
        for reading in self._queued if readings is None else readings:
            tensor, reading.tensor = reading.tensor, None
            if tensor is not None and is_readable(tensor):
                pairs.append((reading, tensor))
        self._start(pairs, counts=False)

    def count(self, pairs: Pairs) -> bool:
        """Makes these readings exact, and returns whether that needs a fetch."""
        self._start([pair for pair in pairs if self.defers(pair[1])], counts=True)
        for reading, tensor in pairs:
            if not self.defers(tensor):
                reading.set_census(kernels.census_on_host(tensor, _HOST_SPARE_BYTES))
        return any(self.defers(tensor) for _, tensor in pairs)

    def _start(self, pairs: Pairs, counts: bool) -> None:
        for batch in self.batches(pairs):
            readings, first = [reading for reading, _ in batch], batch[0][1]
            self.streams.record(first.device)
            try:
                if len(batch) > 1:
                    rows = torch.stack([tensor for _, tensor in batch]).reshape(len(batch), -1)
                    figures = kernels.census(rows, 1) if counts else list(torch.aminmax(rows, dim=1))
                    del rows
                elif counts:
                    figures = [
                        f for piece in kernels.pieces(first, self.spare_bytes) for f in kernels.census(real(piece))
                    ]
                else:
                    figures = kernels.ends(first, self.spare_bytes)
                self._pending.append((figures, partial(self._deliver, readings, counts)))
            except torch.OutOfMemoryError:
                for reading, tensor in batch:
                    with suppress(torch.OutOfMemoryError):  # then it stays missed
                        reading.set_census(kernels.census_on_host(tensor, _HOST_SPARE_BYTES))
                        self.missed -= not counts

    def batches(self, pairs: list[tuple[Any, Tensor]]) -> Iterator[list[tuple[Any, Tensor]]]:
        """Yields batches of small tensors that can be stacked together, and each other tensor alone."""
        alike: dict[Any, list[tuple[Any, Tensor]]] = {}
        for note, tensor in pairs:
            dense = tensor if tensor.is_contiguous() else in_storage_order(tensor)
            if dense.dtype in REDUCIBLE and dense.nbytes <= _SMALL:
                alike.setdefault((dense.device, dense.dtype, dense.shape), []).append((note, dense))
            else:
                yield [(note, tensor)]
        for group in alike.values():
            count = max(1, min(_BATCH, self.spare_bytes // 4) // group[0][1].nbytes)
            yield from (group[start : start + count] for start in range(0, len(group), count))

    def _deliver(self, readings: list[Reading], counts: bool, figures: list[float]) -> None:
        self.missed -= 0 if counts else len(readings)
        for at, reading in enumerate(readings):
            (reading.set_census if counts else reading.set_ends)(figures[at :: len(readings)])

    def ask(self, figures: Sequence[Tensor], deliver: Callable[[list[float]], None]) -> None:
        """Passes the tensors' values to `deliver`, in one flat list, at the next fetch."""
        self._pending.append((figures, deliver))

    def fetch(self) -> None:
        """Fetches all pending values in one sync. A second sync counts the values of any tensor that is not finite."""
        self.streams.wait()
        self.launch()
        pending, self._pending = self._pending, []
        values = iter(to_host([figure for figures, _ in pending for figure in figures]))
        for figures, deliver in pending:
            deliver([value for _ in figures for value in next(values)])
        queued, self._queued, unasked, pairs = self._queued, [], _NANS_COUNTED_UNASKED, []
        for reading in queued:
            source, reading.source = reading.source, None
            if source and not reading.exact:
                unasked -= bool(reading.kinds & NAN)
                if (reading.wanted or unasked > 0 or not reading.kinds & NAN) and (tensor := source()) is not None:
                    pairs.append((reading, tensor))
        if self.count(pairs):
            self.fetch()

    def abandon(self) -> None:
        """Releases every tensor, measured or not."""
        for reading in self._queued:
            reading.tensor = reading.source = None
        self._queued, self._pending = [], []
