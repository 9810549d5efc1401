"""Takes the user's objects apart and builds them again, without running any code of their classes."""

from collections import OrderedDict, deque
from contextlib import suppress
from functools import lru_cache
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

BUILT_IN_BASES: tuple[Any, ...] = (OrderedDict, dict, list, tuple, deque, set, frozenset, SimpleNamespace)
_DEFINED_IN_PYTHON = 1 << 9  # among a type's flags


def attributes_of(value: Any) -> dict[str, Any]:
    """Returns the object's `__dict__` and slots."""
    found = {}
    with suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    kind: Any = type(value)
    for name, slot in _slots_of(kind).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


@lru_cache(maxsize=1024)
def _slots_of(kind: Any) -> dict[str, Any]:
    tables = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return {name: item for table in tables for name, item in table.items() if isinstance(item, MemberDescriptorType)}


def can_be_built(kind: type) -> bool:
    """Returns whether an instance can be built without running the class's code. A `__del__` would run."""
    if hasattr(kind, "__del__"):
        return False
    if issubclass(kind, BUILT_IN_BASES):
        return True
    is_plain = all(base.__flags__ & _DEFINED_IN_PYTHON for base in kind.__mro__[:-1])
    return is_plain and kind is not object and kind.__new__ is object.__new__


def built(kind: Any, items: Any, attributes: dict[str, Any]) -> Any:
    """Builds an instance. `items` is a plain container, if the class is derived from one."""
    base: Any = next((base for base in BUILT_IN_BASES if issubclass(kind, base)), object)
    if base is tuple and isinstance(kind.__new__, BuiltinFunctionType) and "n_fields" in vars(kind):
        return kind.__new__(kind, items)  # as `torch.max` returns
    made = base.__new__(kind, items) if base in (tuple, frozenset) else base.__new__(kind)
    if issubclass(base, dict):
        for key, item in items.items():
            base.__setitem__(made, key, item)
    elif base in (list, deque, set):
        base.__init__(made, items)
    slots = _slots_of(kind)
    for name, item in attributes.items():
        if name in slots:
            slots[name].__set__(made, item)
        else:
            object.__getattribute__(made, "__dict__")[name] = item
    return made
