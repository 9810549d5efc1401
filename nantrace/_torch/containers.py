"""Finds and replaces the tensors in the user's containers: torch's pytree, extended in `opened`."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from . import private
from .objects import attributes_of

MAX_DEPTH = 12
ATOMS = (type(None), bool, int, float, str, bytes)


def opened(value: Any) -> tuple[list[tuple[Any, Any]], Callable[[list[Any]], Any]] | None:
    """Returns a container's children with their pytree keys, and a function that builds the same kind of container.

    Beyond what is registered with pytree, it opens any mapping, list, tuple or dataclass.
    """
    if (registered := private.pytree_node(value)) is not None:
        return registered
    if isinstance(value, Mapping):
        children = [(private.MappingKey(key), item) for key, item in value.items()]
    elif isinstance(value, (tuple, list)):
        children = [(private.MappingKey(index), item) for index, item in enumerate(value)]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = [(private.GetAttrKey(f.name), getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    else:
        return None
    return children, partial(_rebuilt, value, [key for key, _ in children])


def _rebuilt(like: Any, keys: list[Any], children: list[Any]) -> Any:
    if isinstance(like, tuple):
        return type(like)(children)
    duplicate = dict(like) if isinstance(like, Mapping) and not isinstance(like, MutableMapping) else copy.copy(like)
    for key, child in zip(keys, children):
        if isinstance(key, private.GetAttrKey):
            object.__setattr__(duplicate, key.name, child)  # it may be frozen
        else:
            duplicate[key.key] = child
    return duplicate


def named_tensors(value: Any, path: str = "", depth: int = MAX_DEPTH) -> Iterator[tuple[str, Tensor]]:
    """Yields every tensor in `value`, with the expression that reaches it."""
    if isinstance(value, Tensor):
        yield path, value
    elif depth and not isinstance(value, ATOMS) and (container := opened(value)):
        for key, child in container[0]:
            yield from named_tensors(child, f"{path}{key}", depth - 1)


def tensors_in(value: Any) -> list[Tensor]:
    if type(value) in (tuple, list):  # the common case, which needs no keys
        return [tensor for item in value if not isinstance(item, ATOMS) for tensor in _tensors_in_item(item)]
    return _tensors_in_item(value)


def _tensors_in_item(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [tensor for _, tensor in named_tensors(value)]


def map_tensors(value: Any, change: Callable[[Tensor], Tensor], copy_all: bool = False, depth: int = MAX_DEPTH) -> Any:
    """Returns the same structure around changed tensors. An unchanged container is copied only on request."""
    if isinstance(value, Tensor):
        return change(value)
    if not depth or isinstance(value, ATOMS) or (container := opened(value)) is None:
        return value
    children, rebuild = container
    mapped = [map_tensors(child, change, copy_all, depth - 1) for _, child in children]
    unchanged = all(new is old for new, (_, old) in zip(mapped, children))
    return value if unchanged and (isinstance(value, tuple) or not copy_all) else rebuild(mapped)


def tensors_in_objects(value: Any, depth: int = 4) -> Iterator[Tensor]:
    """Yields the tensors in containers and in the attributes of any other object, except modules."""
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, (*ATOMS, nn.Module, ModuleType)) and not callable(value):
        children = container[0] if (container := opened(value)) else attributes_of(value).items()
        for _, child in children:
            yield from tensors_in_objects(child, depth - 1)
