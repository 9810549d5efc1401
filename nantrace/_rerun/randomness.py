"""The random state: saved, put back, and reseeded when a remedy is tried under another draw."""

import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._torch.model import ModelIndex


class Source(NamedTuple):
    """A random generator, of any library."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]

    def has_left(self, state: Any) -> bool:
        now = self.get()
        return not torch.equal(now, state) if isinstance(now, torch.Tensor) else _bytes(now) != _bytes(state)


def _bytes(state: Any) -> bytes:
    return pickle.dumps(state)  # NumPy's states hold arrays, which do not compare


def source_of(value: Any) -> Source | None:
    """If it is a generator whose state can be had."""
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if issubclass(kind, torch.Generator):
        return Source(value.get_state, value.set_state, value.manual_seed)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return Source(value.getstate, value.setstate, value.seed)
    if numpy and issubclass(kind, numpy.RandomState):
        return Source(value.get_state, value.set_state, value.seed)
    if numpy and issubclass(kind, (numpy.Generator, numpy.BitGenerator)):
        bits = getattr(value, "bit_generator", value)

        def put(state: Any) -> None:
            bits.state = state

        return Source(lambda: bits.state, put, lambda seed: put(type(bits)(seed).state))
    return None


def global_sources(devices: list[torch.device]) -> dict[str, Source]:
    """Torch's, on the CPU and on these devices, Python's and NumPy's."""
    cpu = torch.default_generator
    found = {"cpu": Source(cpu.get_state, cpu.set_state, cpu.manual_seed)}
    found["python"] = Source(random.getstate, random.setstate, random.seed)
    if numpy := sys.modules.get("numpy.random"):
        found["numpy"] = Source(numpy.get_state, numpy.set_state, numpy.seed)
    return found | {str(device): _on(device) for device in devices}


def _on(device: torch.device) -> Source:
    module = torch.get_device_module(device)

    def seed(number: int) -> None:
        (module.default_generators[device.index] if hasattr(module, "default_generators") else module).manual_seed(
            number
        )

    return Source(lambda: module.get_rng_state(device), lambda state: module.set_rng_state(state, device), seed)


class RandomState:
    def __init__(self, sources: dict[str, Source]) -> None:
        self.sources = sources
        self.states = {name: source.get() for name, source in sources.items()}

    def restore(self) -> None:
        for name, state in self.states.items():
            self.sources[name].set(state)

    def has_moved(self) -> bool:
        return any(self.sources[name].has_left(state) for name, state in self.states.items())

    def reseed(self, draw: int) -> None:
        for at, source in enumerate(self.sources.values()):
            source.seed(draw << 16 | at)


def devices_of(index: ModelIndex) -> list[torch.device]:
    """Those of the weights, and any other that holds memory, since offloaded weights are elsewhere between calls."""
    devices = {p.device for _, _, p in index.parameters() if p.device.type not in ("cpu", "meta")}
    if torch.cuda.is_initialized():
        in_use = (number for number in range(torch.cuda.device_count()) if torch.cuda.max_memory_allocated(number))
        devices.update(torch.device("cuda", number) for number in (torch.cuda.current_device(), *in_use))
    return sorted(devices, key=str)
