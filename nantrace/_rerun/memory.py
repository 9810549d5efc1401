"""What a replay needs of one call: its arguments, and the buffers, modes and random state that it began with."""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import private
from .._torch.containers import map_tensors
from .._torch.model import ModelIndex
from .._torch.tensors import PLAIN
from .isolation import SMALL, Rerun, drawing_from
from .randomness import RandomState, devices_of, global_sources

_training = operator.attrgetter("training")


class Buffer(NamedTuple):
    table: Any
    name: str
    tensor: Tensor
    before: Tensor


def copy_of(tensor: Tensor) -> Tensor:
    """A loader may reuse its memory, and a model may change its input in place."""
    if isinstance(tensor, torch.nn.Parameter):
        return tensor
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def current_autocast() -> dict[str, torch.dtype]:
    return {
        kind: torch.get_autocast_dtype(kind) for kind in filter(torch.is_autocast_enabled, private.AUTOCAST_DEVICES)
    }


@contextmanager
def autocast_as(dtypes: dict[str, torch.dtype]) -> Iterator[None]:
    with private.no_autocast(), ExitStack() as stack:
        for device, dtype in dtypes.items():
            stack.enter_context(torch.autocast(device, dtype))
        yield


class Memory:
    def __init__(self, index: ModelIndex) -> None:
        self.modules = dict(index.modules)
        self.sources = global_sources(devices_of(index))
        self._tables = list(map(private.buffers_of, index.modules.values()))
        self._large: dict[tuple[int, str], tuple[int, Buffer]] = {}

    def buffers(self, step_begins: bool) -> list[Buffer]:
        """A copy of each. A large one is copied once for a step, and only if it has changed.

        Batch norm writes without raising the version, but its buffers are small.
        """
        small, large = [], []
        for table in filter(len, self._tables):
            for name, buffer in table.items():
                if type(buffer) not in PLAIN:
                    continue
                if buffer.numel() <= SMALL and buffer.layout == torch.strided:
                    small.append(Buffer(table, name, buffer, torch.empty_like(buffer)))
                    continue
                known, version = self._large.get((id(table), name)), private.version_of(buffer)
                if known is None or step_begins and (known[1].tensor is not buffer or known[0] != version):
                    known = self._large[id(table), name] = (
                        version,
                        Buffer(table, name, buffer, buffer.detach().clone()),
                    )
                large.append(known[1])
        if small:
            with torch.no_grad():
                private.copy_all([each.before for each in small], [each.tensor for each in small])
        return small + large


class Remembered:
    def __init__(self, memory: Memory, args: Any, kwargs: Any, step_begins: bool) -> None:
        self.arguments = map_tensors((args, kwargs), copy_of, copy_all=True)
        self.random = RandomState(memory.sources)
        self.buffers = memory.buffers(step_begins)
        self.modules, self.training = memory.modules, list(map(_training, memory.modules.values()))
        self.autocast = current_autocast()
        self.leftovers: list[Tensor] = []  # a probe of the gradients as backward began, after a bad step
        self.loss: Tensor | None = None
        self.gradient: Tensor | None = None  # what backward passed to the loss: its scale and its weight
        self.graph: Callable[[], Any] = lambda: None  # gives None once no backward pass can reach the loss

    def restore_buffers(self, rerun: Rerun | None = None) -> None:
        """For good, or until the end of that rerun."""
        for table, name, tensor, before in self.buffers:
            if name in table and table[name] is not tensor:
                rerun.put(table, name, tensor) if rerun else table.__setitem__(name, tensor)
            if (tensor.shape, tensor.dtype, tensor.device) != (before.shape, before.dtype, before.device):
                tensor.data = before.clone()
            elif tensor.layout == torch.strided and not tensor.is_meta and not torch.equal(tensor, before):
                if rerun:
                    rerun.keep(tensor)
                tensor.data.copy_(before)

    def prepare(self, function: Callable[..., Any]) -> Callable[[], Any]:
        """The call, ready to be made again inside a Rerun. Its arguments are copied now, before any tracing starts."""
        args, kwargs = map_tensors(self.arguments, copy_of, copy_all=True)

        def again() -> Any:
            for module, training in zip(self.modules.values(), self.training):
                if module.training != training:
                    module.training = training
            with drawing_from(self.random), autocast_as(self.autocast):
                return function(*args, **kwargs)

        return again
