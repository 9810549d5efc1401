"""Turns a batch into what `torch.load(weights_only=True)` accepts, and back. Its types go beside it, as a "form"."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._torch.containers import ATOMS, MAX_DEPTH, attributes_of, opened
from .._torch.tensors import PLAIN, local

_NESTED_OBJECTS = 3
Form = dict[str, Any] | None


class Packer:
    def __init__(self) -> None:
        self.dropped: set[str] = set()  # the classes of what could not be saved

    def pack(self, value: Any, depth: int = MAX_DEPTH, objects: int = _NESTED_OBJECTS) -> tuple[Any, Form]:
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
        if shape == "sequence":
            return (tuple if isinstance(value, tuple) else list)(item for item, _ in packed), form
        return {_plain_key(key): item for (key, _), (item, _) in zip(items, packed)}, form


def _plain_tensor(value: Tensor) -> Tensor | None:
    tensor = value if type(value) in PLAIN else local(value)
    if tensor is not None and type(tensor) not in PLAIN:
        tensor = tensor.as_subclass(Tensor)
    return None if tensor is None else tensor.detach().cpu()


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


class Unpacker:
    """It builds only classes that are already loaded, and imports nothing that a file names."""

    def __init__(self, device: torch.device, ran_on_host: bool) -> None:
        self.device, self.ran_on_host = device, ran_on_host
        self.lacking: set[str] = set()
        self._classes: dict[tuple[str, str], type | None] = {}

    def unpack(self, value: Any, form: Form) -> Any:
        """The first release saved no forms."""
        shape = form["is"] if form else None
        if isinstance(value, Tensor):
            if shape == "array":
                return value.numpy()[()]
            stays = form and form["on_host"] and not self.ran_on_host
            return (value if stays else value.to(self.device)).requires_grad_(bool(form and form["grad"]))
        if form and shape == "dropped":
            self.lacking.add(f"a {form['class']}, which could not be saved")
        if form and shape == "enum" and (members := self._class(form, enum.Enum)):
            return members[value]
        if type(value) not in (dict, list, tuple):
            return value
        inner = form["items"] if form else [None] * len(value)
        items = [self.unpack(*pair) for pair in zip(value.values() if type(value) is dict else value, inner)]
        plain = dict(zip(value, items)) if type(value) is dict else type(value)(items)
        return self._build(plain, form) if form else plain

    def _build(self, plain: Any, form: dict[str, Any]) -> Any:
        if form["is"] == "object":
            kind = self._class(form, object) or SimpleNamespace
            built = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
            for name, item in plain.items():
                object.__setattr__(built, name, item)
            return built
        kind = self._class(form, Mapping if form["is"] == "mapping" else (Sequence, set, frozenset))
        with suppress(TypeError):
            if kind and dataclasses.is_dataclass(kind):
                return kind(**plain)  # type: ignore[operator]
            return plain if kind is None else kind._make(plain) if hasattr(kind, "_make") else kind(plain)
        return plain

    def _class(self, form: dict[str, Any], base: Any) -> Any:
        """It may have moved, as from a script's `__main__` to a module, or be local to a function."""
        key = module, name = form["module"], form["class"]
        if key not in self._classes:
            named = [kind for kind in _loaded_classes() if kind.__qualname__ == name and issubclass(kind, base)]
            self._classes[key] = max(reversed(named), key=lambda kind: kind.__module__ == module, default=None)
        if self._classes[key] is None and form["is"] != "mapping":
            self.lacking.add(f"the class {module}.{name}, which is not imported")
        return self._classes[key]


def _loaded_classes() -> list[type]:
    found, seen = list[type]([object]), set[int]()
    for kind in found:
        children: list[type] = type.__subclasses__(kind)
        for child in children:
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found
