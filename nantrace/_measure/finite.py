"""Tests many tensors at once for non-finite values, as cheaply as possible."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from .._torch import private
from .._torch.deepspeed import own_part
from .._torch.tensors import PLAIN, REDUCIBLE, is_readable, local, local_float, real

_SMALL = 1 << 14  # elements. On a CPU, copying these together costs less than a kernel for each.
_CALL, _HOST_RATE, _DEVICE_RATE = 2e-6, 1e10, 5e11  # seconds for each tensor, and bytes in a second
_BATCH = 48  # small tensors copied at a time, so that the copy stays small too


def probe(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    """Returns a few 0-dim tensors that are finite only if all the values are. It does not sync."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN or tensor.layout is not torch.strided or tensor.dtype not in REDUCIBLE:
            if (tensor := local_float(tensor)) is None:
                continue
            tensor = real(tensor) if tensor.element_size() > 1 else _peak_of_fp8(tensor)
        groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return [_reduce(group) for group in groups.values() if not group[0].is_meta]


def _peak_of_fp8(tensor: Tensor) -> Tensor:
    """Returns an fp8 tensor's extremes. No reduction takes fp8, so each tensor is cast alone to save memory."""
    return torch.stack(torch.aminmax(real(tensor))) if tensor.numel() else real(tensor)


def is_finite(tensors: Iterable[Tensor | None]) -> bool:
    """Syncs with the host."""
    return all(math.isfinite(one.item()) for one in probe(tensors))


def non_finite(tensors: list[Tensor]) -> list[Tensor]:
    """Returns the tensors that contain an inf or NaN. It syncs."""
    with private.Quiet():
        every = ((tensor, local(own_part(tensor))) for tensor in tensors)
        parts = [(tensor, part) for tensor, part in every if part is not None and is_readable(part)]
        if is_finite(part for _, part in parts):
            return []
        return [tensor for tensor, part in parts if not is_finite([part])]


def seconds_to_read(tensors: Iterable[Tensor]) -> float:
    """Estimates the time to read the tensors. Timing work on an accelerator would need a sync."""
    return sum(
        _CALL + each.numel() * each.element_size() / (_HOST_RATE if each.is_cpu else _DEVICE_RATE) for each in tensors
    )


def _reduce(tensors: list[Tensor]) -> Tensor:
    if not tensors[0].is_cpu and not tensors[0].is_cuda:  # its maximum may not be one that keeps a NaN
        return torch.where(torch.stack([tensor.isfinite().all() for tensor in tensors]).all(), 0.0, torch.nan)
    if tensors[0].is_cuda:
        filled = [tensor for tensor in tensors if tensor.numel()] or [tensors[0].sum()]
        return get_total_norm(filled, torch.inf, foreach=True)  # or each Parameter would take a kernel of its own
    # A sum is the cheapest pass, but in half precision it can overflow by itself.
    if tensors[0].element_size() > 2:
        sums = [part.sum() for part in _parts(tensors)]
        total = torch.stack(sums).sum() if len(sums) > 1 else sums[0]
        if math.isfinite(total.item()):
            return total
    ends = [end for part in _parts(tensors) if part.numel() for end in torch.aminmax(part)]
    return torch.stack(ends or [tensors[0].sum()]).abs().amax()


def _parts(tensors: list[Tensor]) -> Iterator[Tensor]:
    small = []
    for tensor in tensors:
        if tensor.numel() > _SMALL:
            yield tensor
        else:
            small.append(tensor)
    for start in range(0, len(small), _BATCH):
        yield private.flatten(small[start : start + _BATCH])
