"""Finds where a model keeps its state. This is cached, because walking the modules costs more than a step's check."""

import time
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._rerun import SMALL
from .._torch import private
from .._torch.containers import ATOMS
from .._torch.frames import runs_foreign_code
from .._torch.randomness import source_of
from .._torch.tensors import PLAIN, is_packed, is_readable

CONTAINERS = (list, dict, deque, set)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_PLAIN_VALUES = frozenset({*ATOMS, tuple})
_SEGMENTS_KEPT = 4  # without being used
_LEAST_AGE, _LONGER = 64, 200  # It is worked out again after so many uses, and so many times as long as that took.
# So much state is copied at every step without asking whether the step writes to it.
_FREE_TENSORS, _FREE_ELEMENTS = 512, 1 << 18
_no_generators: set[type] = set()


class Place(NamedTuple):
    """The location of a buffer, or of a frozen parameter. Some libraries keep running statistics in the latter."""

    table: Any
    name: str
    is_in_state_dict: bool

    @property
    def tensor(self) -> Any:
        """Returns the tensor that is there now. A TorchScript module's tables have no `get`."""
        return self.table[self.name] if self.name in self.table else None

    @property
    def key(self) -> tuple[int, str]:
        return id(self.table), self.name


class Layout:
    def __init__(self, root: nn.Module) -> None:
        start = time.monotonic()
        self.root, self.has_changed = root, False
        self.modules: dict[int, nn.Module] = {}
        self.parameter_tables: list[dict[str, Any]] = []
        # By the id of its module and its name, the table of each that holds a tensor, a container or a generator.
        self.attributes: dict[tuple[int, str], dict[str, Any]] = {}
        self._surveys: dict[int, tuple[int, bool]] = {}
        buffers: list[Place] = []
        frozen: list[Place] = []
        pending = [root]
        for module in pending:
            if module is not None and id(module) not in self.modules:
                self.modules[id(module)] = module
                pending += private.children_of(module).values()
                self._add(module, buffers, frozen)
        # A library that shards parameters swaps them as it goes, and must not be given back an earlier one.
        sharding = (*private.sharded_types(), *private.engine_types())
        is_sharded = bool(frozen and sharding) and any(isinstance(each, sharding) for each in pending)
        self.small, self.large = _by_cost(buffers if is_sharded else buffers + frozen)
        self.uses = self.segments_unused = 0
        self._expires = start + _LONGER * (time.monotonic() - start)

    def _add(self, module: nn.Module, buffers: list[Place], frozen: list[Place]) -> None:
        if weights := private.parameters_of(module):
            self.parameter_tables.append(weights)
            frozen += [Place(weights, name, True) for name, weight in weights.items() if _is_frozen(weight)]
        if table := private.buffers_of(module):
            unsaved = private.unsaved_buffers_of(module)
            buffers += [Place(table, name, name not in unsaved) for name in table.keys()]
        attributes = vars(module)
        for name in attributes.keys() - _OF_EVERY_MODULE:
            if holds_state(attributes[name]):
                self.attributes[id(module), name] = attributes

    @property
    def is_current(self) -> bool:
        """Returns whether the layout is still valid. It also expires, because direct changes to tables fire no hook."""
        return not self.has_changed and (self.uses < _LEAST_AGE or time.monotonic() < self._expires)

    def survey(self, module: nn.Module) -> tuple[int, bool]:
        """Returns how many modules a call of this one may call, and whether any of them has code from outside torch."""
        if (known := self._surveys.get(id(module))) is None:
            found = [module]
            for each in found:
                found += filter(_is_a_module, private.children_of(each).values())
            known = self._surveys[id(module)] = (len(found), any(map(runs_foreign_code, found)))
        return known


def _is_a_module(child: nn.Module | None) -> bool:
    return child is not None


def holds_state(value: Any) -> bool:
    kind = type(value)
    if kind is Tensor or kind in CONTAINERS:
        return True
    if kind in _PLAIN_VALUES or kind in _no_generators:
        return False
    if source_of(value) is None:
        _no_generators.add(kind)
    return kind not in _no_generators


def can_be_copied(tensor: Any) -> bool:
    is_plain = type(tensor) in PLAIN and tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and not (tensor.is_meta or tensor.is_quantized or is_packed(tensor.dtype))


def _is_frozen(weight: Tensor | None) -> bool:
    return (
        type(weight) is nn.Parameter
        and not weight.requires_grad
        and weight.is_floating_point()
        and can_be_copied(weight)
    )


def _by_cost(places: list[Place]) -> tuple[list[Place], list[Place]]:
    """Splits them into those that are cheap to copy at every step, and the others."""
    small: list[Place] = []
    large, spare_elements = [], _FREE_ELEMENTS
    for place in sorted(places, key=_size_at):
        size = _size_at(place)
        if size <= min(spare_elements, SMALL) and len(small) < _FREE_TENSORS:
            small.append(place)
            spare_elements -= size
        elif can_be_copied(tensor := place.table[place.name]) and tensor.is_floating_point() and is_readable(tensor):
            large.append(place)  # a large tensor of integers is a mask or a quantised weight
    return small, large


def _size_at(place: Place) -> int:
    tensor = place.table[place.name]
    return tensor.numel() if type(tensor) in PLAIN else 0


class Layouts:
    """Holds the models of the last few segments."""

    def __init__(self) -> None:
        self._by_root: dict[int, Layout] = {}
        self.large_state: dict[int, Any] = {}  # by root: what has been learnt of its large tensors

    def of(self, root: nn.Module) -> Layout:
        layout = self._by_root.get(id(root))
        if layout is None or not layout.is_current:
            layout = self._by_root[id(root)] = Layout(root)
        layout.uses, layout.segments_unused = layout.uses + 1, 0
        return layout

    def expire_around(self, module: nn.Module) -> None:
        for layout in list(self._by_root.values()):
            layout.has_changed |= id(module) in layout.modules

    def before_setting(self, module: nn.Module, name: str, value: Any) -> None:
        """Adds an attribute to the layouts when it is about to hold state for the first time."""
        if holds_state(value) and not holds_state(vars(module).get(name)):
            for layout in list(self._by_root.values()):
                if id(module) in layout.modules and name not in private.buffers_of(module):
                    layout.attributes[id(module), name] = vars(module)

    def after_a_segment(self) -> None:
        for key, layout in list(self._by_root.items()):
            layout.segments_unused += 1
            if layout.segments_unused > _SEGMENTS_KEPT:
                del self._by_root[key]
                self.large_state.pop(key, None)

    def clear(self) -> None:
        self._by_root.clear()
        self.large_state.clear()
