"""Tracks 64 fixed values of a few parameters: their updates, any change between updates, and their gradients."""

import math
import statistics
import struct
import zlib
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._data.metrics import StepMetrics
from .._measure import FetchQueue
from .._torch.tensors import REDUCIBLE, is_readable

_PARAMETERS, _VALUES = 16, 64
WITHOUT_GRADIENT = 8  # steps in a row get a warning. That is looked for when the count of steps is a power of two.


def choose_among(weights: list[Tensor]) -> list[Tensor]:
    """Returns a few weights to sample, spread evenly over the model."""
    trained: list[Tensor] = [weight for weight in weights if weight.requires_grad and type(weight) is nn.Parameter]
    matrices = [weight for weight in trained if weight.dim() > 1]  # a bias may begin at 0
    candidates = matrices or trained
    stride = max(math.ceil(len(candidates) / _PARAMETERS), 1)
    return candidates[::stride]


def readable_among(weights: list[Tensor]) -> list[Tensor]:
    """Returns the weights that can be read at any time, which excludes sharded and offloaded ones."""
    readable = list(filter(_can_be_sampled, weights))
    return [weight for weight in readable if weight.device == readable[0].device]


def _can_be_sampled(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.dtype not in REDUCIBLE or not tensor.numel():
        return False
    return is_readable(tensor) and 0 not in tensor.stride()


def sample(tensors: list[Tensor]) -> Tensor:
    """Returns the tensors' samples, concatenated. A tensor with too few values repeats its first value."""
    return torch.cat([each.as_strided((_VALUES,), (each.numel() // _VALUES,)) for each in tensors])


def sample_gradients(weights: list[Tensor]) -> Tensor | None:
    """Returns a sample of the gradients, or None if there are none. A missing or sparse gradient counts as zeros."""
    gradients = list(map(_readable_gradient, weights))
    found = [gradient for gradient in gradients if gradient is not None]
    if not found:
        return None
    if len(found) == len(gradients):
        return sample(found)
    zeros = found[0].new_zeros(1)
    return sample([zeros if gradient is None else gradient for gradient in gradients])


def _readable_gradient(weight: Tensor) -> Tensor | None:
    gradient = weight.grad
    return (
        gradient
        if type(gradient) is Tensor and _can_be_sampled(gradient) and gradient.device == weight.device
        else None
    )


def _checksum_of(values: list[float]) -> int | None:
    return zlib.crc32(struct.pack(f"<{len(values)}d", *values)) if any(values) else None


class _Fetched(NamedTuple):
    """The samples of one step. Each list has the values of all the weights, one after another."""

    ids: list[int]
    is_half: bool
    weights: list[float]
    gradients: list[float]
    after_last: list[float]  # the weights as the last update left them


class WeightSamples:
    """Samples the weights of one optimizer. It holds no parameter between steps, only copies of their values.

    The values go to the host unprocessed, because kernels on so few values would cost more than Python does.
    """

    def __init__(self) -> None:
        self._last = _Fetched([], False, [], [], [])
        self._queued = self._last
        self._after: Tensor | None = None  # the last update

    def before_update(self, weights: list[Tensor], queue: FetchQueue, count: int) -> None:
        """Queues the samples before an update. `count` is the number of steps that the optimizer has made."""
        ids, after, self._after = list(map(id, weights)), self._after, None
        is_half = bool(weights) and weights[0].element_size() == 2
        is_just_before_a_power_of_two = (1 << count.bit_length()) - count <= WITHOUT_GRADIENT
        gradients = sample_gradients(weights) if is_half or is_just_before_a_power_of_two else None
        self._queued = _Fetched(
            ids,
            is_half,
            weights=queue.add([sample(weights)] if weights else []),
            gradients=queue.add([] if gradients is None else [gradients]),
            after_last=queue.add([] if after is None or ids != self._last.ids else [after]),
        )

    def describe(self, now: StepMetrics, last: StepMetrics | None) -> None:
        """Fills in the figures of this step, and those of the last update. The queue has been fetched."""
        earlier, new = self._last, self._queued
        self._last = new
        now.checksum = _checksum_of(new.weights)
        now.has_gradient = any(new.gradients) or not new.gradients
        if not new.after_last:
            return
        updates = []
        for weight, start in zip(new.ids, range(0, len(new.weights), _VALUES)):
            before, after = earlier.weights[start : start + _VALUES], new.after_last[start : start + _VALUES]
            size, moved = math.hypot(*before), math.dist(before, after)
            changed = math.dist(after, new.weights[start : start + _VALUES])
            share = changed / (size + moved) if size + moved else 0.0
            now.sizes[weight], now.replaced[weight] = size / _VALUES**0.5, share if math.isfinite(share) else 0.0
            if size or moved:
                updates.append(moved / size if size else math.inf)
        if last is None:
            return
        last.update = statistics.median_low([each for each in updates if not math.isnan(each)] or [math.nan])
        if earlier.gradients and new.is_half:
            moves = [abs(after - before) for before, after in zip(earlier.weights, new.after_last)]
            with_a_gradient = [move for move, gradient in zip(moves, earlier.gradients) if gradient]
            last.largest_move = max(moves)
            last.stuck = with_a_gradient.count(0.0) / len(with_a_gradient) if with_a_gradient else math.nan

    def checksum_after_the_update(self) -> int | None:
        """Returns a checksum of the updated samples. On a device, this syncs."""
        return None if self._after is None else _checksum_of(self._after.tolist())

    def after_update(self, weights: list[Tensor]) -> None:
        if weights and list(map(id, weights)) == self._last.ids:
            self._after = sample(weights)
