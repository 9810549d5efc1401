"""What a replay needs of one call: its arguments, and the random, buffer and autocast state that it began with."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .._torch import private
from .._torch.containers import map_tensors
from .._torch.model import ModelIndex
from .._torch.tensors import PLAIN
from .isolation import RandomState, devices_of

_ALWAYS_COPIED = 1 << 16  # elements. Batch norm writes without raising the version, but its buffers are small.
Buffers = list[tuple[dict[str, Any], str, Tensor]]


def _copy(tensor: Tensor) -> Tensor:
    """A loader may reuse its memory, and a model may change its input in place."""
    if isinstance(tensor, torch.nn.Parameter):
        return tensor
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


class Memory:
    def __init__(self, index: ModelIndex) -> None:
        self.index = index
        self.devices = devices_of(index)
        self._tables = [table for table in map(private.buffers_of, index.modules.values()) if len(table)]
        self._large: dict[tuple[int, str], tuple[Tensor, int, Tensor]] = {}

    def buffers(self) -> Buffers:
        """A copy of each; of a large one, such as a mask, only when it has changed."""
        small: Buffers = []
        large: Buffers = []
        for table in self._tables:
            for name, buffer in table.items():
                if type(buffer) not in PLAIN:
                    continue
                if buffer.numel() <= _ALWAYS_COPIED and buffer.layout == torch.strided:
                    small.append((table, name, buffer))
                    continue
                known, version = self._large.get((id(table), name)), private.version_of(buffer)
                if known is None or known[0] is not buffer or known[1] != version:
                    known = self._large[id(table), name] = (buffer, version, buffer.detach().clone())
                large.append((table, name, known[2]))
        copies = [torch.empty_like(buffer) for _, _, buffer in small]
        if small:
            with torch.no_grad():
                private.copy_all(copies, [buffer for _, _, buffer in small])
        return [(table, name, copy) for (table, name, _), copy in zip(small, copies)] + large


class Remembered:
    def __init__(self, memory: Memory, args: Any, kwargs: Any) -> None:
        self.arguments = map_tensors((args, kwargs), _copy, copy_all=True)
        self.random = RandomState(memory.devices)
        self.buffers = memory.buffers()
        enabled = filter(torch.is_autocast_enabled, private.AUTOCAST_DEVICES)
        self.autocast = {device: torch.get_autocast_dtype(device) for device in enabled}
        self.leftovers: list[Tensor] = []  # a probe of the gradients as backward began, after a bad step
        self.loss: Tensor | None = None
        self.gradient: Tensor | None = None  # what backward passed to the loss: its scale and its weight

    def note_gradient(self, gradient: Tensor) -> None:
        self.gradient = gradient.detach()

    def restore_buffers(self) -> None:
        """Only inside a Rerun, which takes it all back."""
        for table, name, buffer in self.buffers:
            table[name] = buffer.clone()

    def prepare(self, function: Callable[..., Any]) -> Callable[[], Any]:
        """The call, ready to be made again. Its arguments are copied now, before any tracing starts."""
        args, kwargs = map_tensors(self.arguments, _copy, copy_all=True)

        def again() -> Any:
            self.random.restore()
            with private.no_autocast(), ExitStack() as stack:
                for device, dtype in self.autocast.items():
                    stack.enter_context(torch.autocast(device, dtype))
                return function(*args, **kwargs)

        return again
