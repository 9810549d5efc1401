"""Gives a saved batch its classes back, without running any code of theirs. A file may come from anyone."""

import dataclasses
import enum
import sys
from collections import Counter, UserDict, UserList, defaultdict
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._data.formats import is_library
from .._torch.containers import ATOMS
from .._torch.objects import BUILT_IN_BASES, built, can_be_built
from .packing import TypeForm

_STANDARD = (*BUILT_IN_BASES, UserDict, UserList, Counter, defaultdict)
_TO_ALLOW = " unless it is given to torch.serialization.add_safe_globals"


class Unpacker:
    def __init__(self, device: torch.device, ran_on_host: bool) -> None:
        self.device, self.ran_on_host = device, ran_on_host
        self.lacking: set[str] = set()
        self._classes: dict[tuple[str, str], type | None] = {}

    def unpack(self, value: Any, form: TypeForm) -> Any:
        """Restores a value's types from its form. The first release saved no forms."""
        shape = form["is"] if form else None
        if isinstance(value, Tensor):
            if shape == "array":
                return value.numpy()[()]
            stays = form and form["on_host"] and not self.ran_on_host
            return (value if stays else value.to(self.device)).requires_grad_(bool(form and form["grad"]))
        if form and shape == "dropped":
            self.lacking.add(f"a {form['class']}, which could not be saved")
        if form and shape == "enum" and isinstance(kind := self._class_named_in(form), enum.EnumMeta):
            return kind.__members__[value]
        if type(value) not in (dict, list, tuple):
            return value
        inner = form["items"] if form else [None] * len(value)
        items = [self.unpack(*pair) for pair in zip(value.values() if type(value) is dict else value, inner)]
        plain = dict(zip(value, items)) if type(value) is dict else type(value)(items)
        return self._in_its_class(plain, form) if form else plain

    def _in_its_class(self, plain: Any, form: dict[str, Any]) -> Any:
        kind = self._class_named_in(form)
        if form["is"] == "object":
            is_an_object = kind is not None and not issubclass(kind, BUILT_IN_BASES)
            return built(kind if is_an_object else SimpleNamespace, None, plain)
        if kind is None or (issubclass(kind, (set, frozenset)) and not set(map(type, plain)) <= set(ATOMS)):
            return plain  # a set would call its items' `__hash__`
        attributes = self.unpack(*form["attributes"]) if "attributes" in form else {}
        if issubclass(kind, (UserDict, UserList)):
            attributes["data"] = plain
        elif dataclasses.is_dataclass(kind) and not attributes and type(plain) is dict:
            attributes = plain
        return built(kind, plain, attributes) if attributes or issubclass(kind, BUILT_IN_BASES) else plain

    def _class_named_in(self, form: dict[str, Any]) -> Any:
        """Finds the form's class among the loaded classes.

        It may have moved, as from `__main__` to a module, or be local to a function.
        """
        key = module, name = form["module"], form["class"]
        if key not in self._classes:
            named = [kind for kind in _loaded_classes() if kind.__qualname__ == name]
            allowed = list(filter(_holds_only_data, named))
            self._classes[key] = max(reversed(allowed), key=lambda kind: kind.__module__ == module, default=None)
            if named and not allowed:
                remedy = _TO_ALLOW if any(map(can_be_built, named)) else ""
                self.lacking.add(f"the class {module}.{name}, which a file may not build{remedy}")
            elif not named and form["is"] != "mapping":
                self.lacking.add(f"the class {module}.{name}, which is not imported")
        return self._classes[key]


def _holds_only_data(kind: type) -> bool:
    """Returns whether the class only holds data.

    The replayed function will call its methods, so it must be a class that such a function expects.
    """
    if kind in _STANDARD or issubclass(kind, enum.Enum):
        return True
    if not can_be_built(kind):
        return False
    if kind in torch.serialization.get_safe_globals() or dataclasses.is_dataclass(kind) or _is_a_record(kind):
        return True
    package = kind.__module__.partition(".")[0]
    if package in sys.stdlib_module_names or package in ("torch", "nantrace"):
        return False
    file = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("__file__") or ""
    return not is_library(file) or issubclass(kind, (dict, list, tuple, UserDict, UserList))


def _is_a_record(kind: type) -> bool:
    return issubclass(kind, tuple) and (hasattr(kind, "_fields") or hasattr(kind, "n_fields"))


def _loaded_classes() -> list[type]:
    found, seen = list[type]([object]), set[int]()
    for kind in found:
        children: list[type] = type.__subclasses__(kind)
        for child in children:
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found
