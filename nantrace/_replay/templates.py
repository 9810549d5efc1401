"""A call's arguments as a template: the same containers and objects, with something else in place of each tensor.

No code of the user's classes is run, either to make a template or to fill it in.
"""

import enum
from collections import OrderedDict, deque
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch.containers import ATOMS
from .._torch.objects import attributes_of, built, can_be_built

_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format)
_CONSTANTS = frozenset({*ATOMS, complex, slice, range, type(...), *_TORCH_CONSTANTS})
_CLOSED = (type, ModuleType, FunctionType, MethodType, nn.Module, enum.Enum, torch.optim.Optimizer)
_CONTAINERS = (OrderedDict, dict, list, tuple)
_MAX_DEPTH = 24
_MAX_ITEMS = 4096  # looked at in one object. A larger one is no batch, but something like a trainer.


class _Object(NamedTuple):
    """An instance of a class other than the plain containers."""

    kind: type
    items: Any  # a plain container, if the class is derived from one
    attributes: dict[str, Any]


class _Kept(NamedTuple):
    """A container that lies too deep to be opened, or within itself."""

    value: Any


def template_of(value: Any, replace: Callable[[Any], Any], within: tuple[int, ...] = ()) -> Any:
    """`replace` is given each tensor, and each object that is not opened. `within` are the containers around it."""
    kind = type(value)
    if kind in _CONSTANTS:
        return value
    if issubclass(kind, Tensor):
        return replace(value)
    if len(within) > _MAX_DEPTH or id(value) in within:
        return _Kept(value)
    if kind is tuple or kind is list:
        if _CONSTANTS.issuperset(map(type, value)):
            return value[:]
        return kind([template_of(item, replace, (*within, id(value))) for item in value])
    if kind is dict:
        return {key: template_of(item, replace, (*within, id(value))) for key, item in value.items()}
    # Even one with no tensor is opened, since a cache that the unit fills begins empty.
    if not _can_be_rebuilt(kind) or _walk(value) is None:
        return replace(value)
    items, attributes = template_of((_items_of(value), attributes_of(value)), replace, (*within, id(value)))
    return _Object(kind, items, attributes)


def filled(template: Any, resolve: Callable[[Any], Any]) -> Any:
    """`resolve` undoes what `replace` did."""
    kind = type(template)
    if kind in _CONSTANTS:
        return template
    if kind is tuple or kind is list:
        return kind([filled(item, resolve) for item in template])
    if kind is dict:
        return {key: filled(item, resolve) for key, item in template.items()}
    if kind is _Object:
        return built(template.kind, filled(template.items, resolve), filled(template.attributes, resolve))
    return template.value if kind is _Kept else resolve(template)


def tensors_within(value: Any) -> list[Tensor]:
    """In an order that depends only on the structure. None are found in an object that is too large to be a batch."""
    if issubclass(type(value), Tensor):
        return [value]
    return _walk(value) or []


def _walk(value: Any) -> list[Tensor] | None:
    found, pending, seen = [], [value], set()
    for each in pending:
        kind = type(each)
        if issubclass(kind, Tensor):
            found.append(each)
        elif kind not in _CONSTANTS and not issubclass(kind, _CLOSED) and id(each) not in seen:
            seen.add(id(each))
            if issubclass(kind, _CONTAINERS):
                items = _items_of(each)
                pending += items.values() if type(items) is dict else items
            if kind not in _CONTAINERS:
                pending += attributes_of(each).values()
            if len(pending) > _MAX_ITEMS and type(value) not in (tuple, list):
                return None
    return found


def _items_of(value: Any) -> Any:
    kind = type(value)
    if issubclass(kind, dict):
        return dict((OrderedDict if issubclass(kind, OrderedDict) else dict).items(value))
    if issubclass(kind, (list, tuple)):
        return list((list if issubclass(kind, list) else tuple).__iter__(value))
    return None


def _can_be_rebuilt(kind: type) -> bool:
    return can_be_built(kind) and not issubclass(kind, (*_CLOSED, deque, set, frozenset))
