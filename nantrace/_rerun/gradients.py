"""Frees device memory for a rerun's gradients, when they do not fit beside the step's own."""

from collections import Counter
from contextlib import ExitStack

import torch
from torch import Tensor

from .._torch import private
from .._torch.tensors import covers_storage, is_readable, local


def offload_gradients(undo: ExitStack, gradients: list[Tensor | None]) -> list[Tensor | None]:
    """Keeps the step's gradients on the host until `undo` closes, if device memory is short.

    A gradient that owns its memory releases it. One that is a view of a persistent buffer, as DDP's can be, is zeroed,
    and the rerun adds to it. Returns that view for each gradient, or else None.
    """
    with private.Quiet():
        parts = {id(each): part for each in gradients if (part := _part_on_a_device(each)) is not None}
        needed: Counter[torch.device] = Counter()
        for part in parts.values():
            needed[part.device] += part.nbytes
        short = {device for device, size in needed.items() if _is_short_of_memory(device, size)}
        views = set()
        for key, part in parts.items():
            if part.device in short and not _move_to_the_host(undo, part):
                views.add(key)
    return [gradient if id(gradient) in views and type(gradient) is Tensor else None for gradient in gradients]


def _part_on_a_device(gradient: Tensor | None) -> Tensor | None:
    part = None if gradient is None or gradient.layout is not torch.strided else local(gradient)
    return part if part is not None and not part.is_cpu and is_readable(part) else None


def _is_short_of_memory(device: torch.device, gradient_bytes: int) -> bool:
    """Returns whether a rerun may run out of memory. The factor allows for fragmentation and for a trial in fp32."""
    return private.free_memory(device) < 2 * (gradient_bytes + private.memory_beyond_now(device))


def _move_to_the_host(undo: ExitStack, gradient: Tensor) -> bool:
    """Returns whether its memory was freed."""
    saved, device, is_freed = gradient.to("cpu", copy=True), gradient.device, covers_storage(gradient)

    def move_back() -> None:
        with private.Quiet():
            if is_freed:
                gradient.data = saved.to(device)
            else:
                gradient.data.copy_(saved)

    undo.callback(move_back)
    if is_freed:
        gradient.data = gradient.new_empty(0)
    else:
        gradient.data.zero_()
    return is_freed
