"""Saves and restores the random state, and reseeds it when a fix is tried with other random numbers."""

import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from . import private
from .model import ModelIndex


class RandomSource(NamedTuple):
    """A random generator, of any library."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]

    def has_left(self, state: Any) -> bool:
        now = self.get()
        return not torch.equal(now, state) if isinstance(now, torch.Tensor) else _bytes(now) != _bytes(state)


def _bytes(state: Any) -> bytes:
    return pickle.dumps(state)  # NumPy's states hold arrays, which do not compare


def source_of(value: Any) -> RandomSource | None:
    """Returns a RandomSource if the value is a generator whose state can be read."""
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if issubclass(kind, torch.Generator):
        return _behind(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return RandomSource(value.getstate, value.setstate, value.seed)
    if numpy and issubclass(kind, numpy.RandomState):
        return RandomSource(value.get_state, value.set_state, value.seed)
    if numpy and issubclass(kind, (numpy.Generator, numpy.BitGenerator)):
        bits = getattr(value, "bit_generator", value)

        def put(state: Any) -> None:
            bits.state = state

        return RandomSource(lambda: bits.state, put, lambda seed: put(type(bits)(seed).state))
    return None


def global_sources(devices: list[torch.device]) -> dict[str, RandomSource]:
    """Returns the global generators: torch's on the CPU and on these devices, Python's and NumPy's."""
    cpu = torch.default_generator
    found = {"cpu": RandomSource(cpu.get_state, cpu.set_state, cpu.manual_seed)}
    found["python"] = RandomSource(random.getstate, random.setstate, random.seed)
    if numpy := sys.modules.get("numpy.random"):
        found["numpy"] = RandomSource(numpy.get_state, numpy.set_state, numpy.seed)
    return found | {str(device): _on(device) for device in devices}


def _on(device: torch.device) -> RandomSource:
    module = torch.get_device_module(device)
    if generators := getattr(module, "default_generators", ()):
        return _behind(generators[device.index])
    get, put = partial(module.get_rng_state, device), partial(module.set_rng_state, device=device)
    return RandomSource(get, put, module.manual_seed)


def _behind(generator: torch.Generator) -> RandomSource:
    return RandomSource(
        generator.get_state,
        lambda state: _second_handle(generator).set_state(state),
        lambda seed: _second_handle(generator).manual_seed(seed),
    )


def _second_handle(generator: torch.Generator) -> torch.Generator:
    """Returns a second handle on the generator's state.

    Setting a CUDA generator itself makes cuDNN's recurrent layers reseed, with one more draw.
    """
    with suppress(NotImplementedError, AttributeError):  # only CUDA's has such a thing
        return generator.graphsafe_get_state()
    return generator


def reseed_recurrent_layers(devices: list[torch.device]) -> None:
    """Makes cuDNN seed its own dropout at its next use, as it does after the script has set a seed."""
    for device in devices:
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index]
            generator.set_state(generator.get_state())


class RandomState:
    def __init__(self, sources: dict[str, RandomSource]) -> None:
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


@contextmanager
def undrawn(devices: Iterable[torch.device]) -> Iterator[None]:
    """Restores the random state of torch, Python and NumPy after the block."""
    with private.Quiet():
        state = RandomState(global_sources(list(devices)))
    try:
        yield
    finally:
        with private.Quiet():
            state.restore()


class RandomSources:
    """Saves the random state. That happens often, so it looks for the generators only from time to time."""

    def __init__(self) -> None:
        self._found_with: tuple[bool, bool] | None = None
        self._of_torch: dict[str, RandomSource] = {}
        self._all: dict[str, RandomSource] = {}
        self._python: Any = None

    def save(self, generator: Any = None, of_python: bool = False) -> RandomState:
        """Saves the state of that generator, or else of torch's own. With `of_python`, it adds Python's and NumPy's."""
        if (source := source_of(generator) if generator is not None else None) is not None:
            return RandomState({"own": source})
        if self._found_with != (
            in_use := (torch.cuda.is_initialized() or torch.xpu.is_initialized(), "numpy.random" in sys.modules)
        ):
            self._found_with, self._all = in_use, global_sources(_accelerators())
            self._of_torch = {name: each for name, each in self._all.items() if name not in ("python", "numpy")}
        with private.unobserved():
            state = RandomState(self._all if of_python else self._of_torch)
        if of_python:  # Python's takes 20 kB, and seldom changes
            if state.states["python"] != self._python:
                self._python = state.states["python"]
            state.states["python"] = self._python
        return state


def _accelerators() -> list[torch.device]:
    for kind, module in (("cuda", torch.cuda), ("xpu", torch.xpu)):
        if module.is_initialized():
            return [torch.device(kind, number) for number in range(module.device_count())]
    return [torch.device("mps", 0)] if torch.backends.mps.is_available() else []


def devices_of(index: ModelIndex) -> list[torch.device]:
    """Returns the weights' devices and any other that holds memory, because offloaded weights move between calls."""
    devices = {p.device for _, _, p in index.parameters() if p.device.type not in ("cpu", "meta")}
    if torch.cuda.is_initialized():
        # Not the current device as such: a script may never have used it, and to wait for it would take memory there.
        in_use = (number for number in range(torch.cuda.device_count()) if torch.cuda.max_memory_allocated(number))
        devices.update(torch.device("cuda", number) for number in in_use)
    return sorted(devices, key=str)
