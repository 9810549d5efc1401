"""Turns a batch into what `torch.load(weights_only=True)` accepts. Its types go beside it, as a "form"."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._torch.containers import ATOMS, MAX_DEPTH, opened
from .._torch.objects import attributes_of
from .._torch.tensors import PLAIN, covers_storage, local

_NESTED_OBJECTS = 3
TypeForm = dict[str, Any] | None


class Packer:
    def __init__(self) -> None:
        self.dropped: set[str] = set()  # the classes of what could not be saved

    def pack(self, value: Any, depth: int = MAX_DEPTH, objects: int = _NESTED_OBJECTS) -> tuple[Any, TypeForm]:
        kind = type(value)
        form: dict[str, Any] = {"module": kind.__module__, "class": kind.__qualname__}
        if isinstance(value, Tensor):
            return _plain_tensor(value), {"is": "tensor", "on_host": value.is_cpu, "grad": value.requires_grad}
        if kind in (*ATOMS, torch.dtype, torch.device, torch.Size):
            return value, None
        if isinstance(value, enum.Enum):
            return value.name, form | {"is": "enum"}
        if hasattr(kind, "__array_interface__"):
            with suppress(TypeError, ValueError, RuntimeError):
                return torch.tensor(value.copy()), {"is": "array"}
        shape, items = _opened(value, objects > 0) if depth else (None, [])
        if shape is None:
            self.dropped.add(kind.__name__)
            return f"<{kind.__name__}, not saved>", form | {"is": "dropped"}
        packed = [self.pack(item, depth - 1, objects - (shape == "object")) for _, item in items]
        form |= {"is": shape, "items": [inner for _, inner in packed]}
        if shape != "object" and objects > 0 and (attributes := attributes_of(value)):
            form["attributes"] = self.pack(attributes, depth - 1, objects - 1)
        if shape == "sequence":
            return (tuple if isinstance(value, tuple) else list)(item for item, _ in packed), form
        return {_plain_key(key): item for (key, _), (item, _) in zip(items, packed)}, form


def _plain_tensor(value: Tensor) -> Tensor | None:
    tensor = value if type(value) in PLAIN else local(value)
    if tensor is not None and type(tensor) not in PLAIN:
        tensor = tensor.as_subclass(Tensor)
    if tensor is None:
        return None
    tensor = tensor.detach() if tensor.is_meta else tensor.detach().cpu()
    # `torch.save` writes the whole storage behind a view, which may be the whole data set.
    is_a_view = tensor.layout is torch.strided and not tensor.is_nested and not covers_storage(tensor)
    return tensor.clone() if is_a_view else tensor


def _plain_key(key: Any) -> Any:
    return tuple(map(_plain_key, key)) if type(key) is tuple else key if type(key) in ATOMS else repr(key)


def _opened(value: Any, any_object: bool) -> tuple[str | None, list[tuple[Any, Any]]]:
    if isinstance(value, Mapping):
        return "mapping", list(value.items())
    if isinstance(value, (set, frozenset)) or (isinstance(value, Sequence) and opened(value)):
        return "sequence", list(enumerate(value))
    if isinstance(value, (type, ModuleType)) or not (dataclasses.is_dataclass(value) or any_object):
        return None, []
    attributes = (
        {} if callable(value) and not hasattr(value, "to") or hasattr(value, "forward") else attributes_of(value)
    )
    return "object" if attributes else None, list(attributes.items())
