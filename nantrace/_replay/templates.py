"""Turns a call's arguments into a template: the same containers and objects, with each tensor replaced.

No code of the user's classes is run, either to make a template or to fill it in. The cost follows the size of the
batch: a large container that holds no tensors, such as a data set's index, is kept as it is.
"""

import enum
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import lru_cache
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch.containers import ATOMS
from .._torch.objects import attributes_of, built, can_be_built

_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format)
CONSTANTS = frozenset({*ATOMS, complex, slice, range, type(...), *_TORCH_CONSTANTS})
_CLOSED = (type, ModuleType, FunctionType, MethodType, nn.Module, enum.Enum, torch.optim.Optimizer)
_CONTAINERS = (OrderedDict, dict, list, tuple)
_MAX_DEPTH = 24
_LONG = 256  # items of a container. A longer one is opened only if it is a batch of tensors, outside any object.
_MAX_ITEMS = 4096  # looked at in one object. A larger one is no batch, but something like a trainer.
_MAX_NUMBERS = 1 << 16  # in a list that is copied, as `torch.tensor` may be given


class _Object(NamedTuple):
    """An instance of a class other than the plain containers."""

    kind: type
    items: Any  # a plain container, if the class is derived from one
    attributes: dict[str, Any]


class _Unopened(NamedTuple):
    """A container that is not opened, because it is too long, is nested too deeply, or contains itself."""

    value: Any


class _TooLarge(Exception):
    pass


class _Opener:
    __slots__ = ("replace", "items_left", "within")

    def __init__(self, replace: Callable[[Any], Any]) -> None:
        self.replace = replace
        self.items_left: int | None = None  # inside an object, how many more items it may have
        self.within: list[int] = []  # the ids of the containers around the value

    def open(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in CONSTANTS:
            return value
        if issubclass(kind, Tensor):
            return self.replace(value)
        if len(self.within) > _MAX_DEPTH or id(value) in self.within:
            return _Unopened(value)
        if kind is tuple or kind is list or kind is dict:
            return self._open_container(value, kind)
        if not _can_be_rebuilt(kind) or _length_of(value) > _MAX_ITEMS:
            return self.replace(value)
        if self.items_left is not None:
            return self._open_object(value, kind)
        depth, self.items_left = len(self.within), _MAX_ITEMS
        try:
            # Even one with no tensor is opened, since a cache that the unit fills begins empty.
            return self._open_object(value, kind)
        except _TooLarge:
            _too_large.add(kind)
            return self.replace(value)
        finally:
            del self.within[depth:]
            self.items_left = None

    def _open_object(self, value: Any, kind: type) -> Any:
        if kind in _too_large:
            return self.replace(value)
        self.within.append(id(value))
        template = _Object(kind, self.open(_items_of(value)), self._open_container(attributes_of(value), dict))
        self.within.pop()
        return template

    def _open_container(self, value: Any, kind: type) -> Any:
        if len(value) > _LONG and (self.items_left is not None or not _begins_with_tensors(value)):
            is_copied = self.items_left is None and kind is not dict and len(value) <= _MAX_NUMBERS
            return _Unopened(value[:] if is_copied else value)
        if self.items_left is not None:
            self.items_left -= len(value)
            if self.items_left < 0:
                raise _TooLarge
        self.within.append(id(value))
        template: Any
        if kind is dict:
            template = {key: item if type(item) in CONSTANTS else self.open(item) for key, item in value.items()}
        else:
            template = kind([item if type(item) in CONSTANTS else self.open(item) for item in value])
        self.within.pop()
        return template


_too_large: set[type] = set()  # classes of which an instance has been found to be no batch


def template_of(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Returns the value's template. `replace` is called on each tensor, and on each object that is not opened."""
    kind = type(value)
    if kind is Tensor:
        return replace(value)
    if kind in CONSTANTS:
        return value
    if (kind is tuple or kind is dict) and len(value) <= _LONG:  # most are sizes or options
        if CONSTANTS.issuperset(map(type, value.values() if kind is dict else value)):
            return kind(value)
    return _Opener(replace).open(value)


def filled(template: Any, resolve: Callable[[Any], Any]) -> Any:
    """Builds a value from a template. `resolve` undoes what `replace` did."""
    kind = type(template)
    if kind in CONSTANTS:
        return template
    if kind is tuple or kind is list:
        return kind([filled(item, resolve) for item in template])
    if kind is dict:
        return {key: filled(item, resolve) for key, item in template.items()}
    if kind is _Object:
        return built(template.kind, filled(template.items, resolve), filled(template.attributes, resolve))
    return template.value if kind is _Unopened else resolve(template)


def leaves_of(template: Any) -> list[Any]:
    """Returns everything that `replace` returned, in order, and the containers that were not opened."""
    kind = type(template)
    if kind in CONSTANTS:
        return []
    if kind is _Unopened:
        return [template.value]
    if kind is _Object:
        return leaves_of((template.items, template.attributes))
    if kind is tuple or kind is list or kind is dict:
        return [leaf for item in (template.values() if kind is dict else template) for leaf in leaves_of(item)]
    return [template]


def tensors_within(value: Any) -> list[Tensor]:
    """Returns the tensors, in an order that depends only on the structure. It skips anything too large for a batch."""
    if issubclass(type(value), Tensor):
        return [value]
    if type(value) is tuple and all(type(item) is Tensor for item in value):
        return list(value)
    found, pending, seen = [], [value], set()
    limit = _MAX_ITEMS
    for each in pending:
        kind: Any = type(each)
        if kind in CONSTANTS:
            continue
        if issubclass(kind, Tensor):
            found.append(each)
        elif id(each) not in seen and _is_walked(kind) and len(pending) < limit:
            seen.add(id(each))
            if (length := _length_of(each)) and (length <= _LONG or _begins_with_tensors(each)):
                items = each if kind in (dict, list, tuple) else _items_of(each)
                pending += items.values() if type(items) is dict else items
                limit += length if each is value else 0
            if kind not in _CONTAINERS:
                pending += attributes_of(each).values()
    return found


def _length_of(value: Any) -> int:
    base = _container_base(value)
    return 0 if base is None else int(base.__len__(value))


def _begins_with_tensors(container: Any) -> bool:
    base = _container_base(container)
    return bool(tensors_within(next(iter(base.values(container)) if base is dict else base.__iter__(container))))


def _items_of(value: Any) -> Any:
    base = _container_base(value)
    if base is dict:
        return dict((OrderedDict if isinstance(value, OrderedDict) else dict).items(value))
    return None if base is None else list(base.__iter__(value))


def _container_base(value: Any) -> Any:
    for base in (dict, list, tuple):
        if issubclass(type(value), base):
            return base
    return None


@lru_cache(maxsize=1024)
def _is_walked(kind: Any) -> bool:
    return not issubclass(kind, _CLOSED)


@lru_cache(maxsize=1024)
def _can_be_rebuilt(kind: Any) -> bool:
    return can_be_built(kind) and not issubclass(kind, (*_CLOSED, deque, set, frozenset))
