"""Brings figures to the host, each only after the stream that computes it has done so."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import private
from .._torch.devices import current_stream, widest_float


class Streams:
    """The streams on which the step has run since the last fetch."""

    def __init__(self) -> None:
        self._used: set[Any] = set()

    def record(self, device: torch.device) -> None:
        self._used.add(current_stream(device))

    def wait(self) -> None:
        """Waits for the other streams. The current one needs no wait, because the measuring and the fetch run on it."""
        used, self._used = self._used, set()
        for stream in used:
            if stream is not None and stream != current_stream(stream.device):
                stream.synchronize()


class FetchQueue:
    """Gathers the figures of one step, so that they share one sync."""

    def __init__(self) -> None:
        self._tickets: list[tuple[list[Tensor], list[float]]] = []

    def add(self, tensors: list[Tensor]) -> list[float]:
        """Returns a list that has all their values once `fetch` has run. Each tensor has at most one dimension."""
        values: list[float] = []
        if tensors and tensors[0].is_cpu and tensors[-1].is_cpu:  # there is no sync to share
            for tensor in tensors:
                values += private.to_list(tensor) if tensor.dim() else [private.to_list(tensor)]
        elif tensors:
            self._tickets.append((tensors, values))
        return values

    def fetch(self) -> None:
        if not self._tickets:
            return
        fetched = iter(to_host([tensor for tensors, _ in self._tickets for tensor in tensors]))
        for tensors, values in self._tickets:
            for _ in tensors:
                values += next(fetched)


def to_host(tensors: Sequence[Tensor]) -> list[list[float]]:
    """Returns the values of many tensors of at most one dimension, with one sync for each device."""
    groups: dict[torch.device, dict[tuple[torch.dtype, int], list[int]]] = {}
    found: list[list[float]] = [[]] * len(tensors)
    for index, tensor in enumerate(tensors):
        groups.setdefault(tensor.device, {}).setdefault((tensor.dtype, tensor.dim()), []).append(index)
    for device, alike in groups.items():
        wide = widest_float(device)
        indices = [index for group in alike.values() for index in group]
        try:
            joined = (
                (torch.cat if dim else torch.stack)([tensors[i] for i in some]) for (_, dim), some in alike.items()
            )
            values = torch.cat([part.to(wide) for part in joined]).tolist()
        except torch.OutOfMemoryError:
            values = [float(value) for index in indices for value in tensors[index].reshape(-1).tolist()]
        start = 0
        for index in indices:
            found[index] = values[start : (start := start + tensors[index].numel())]
    return found
