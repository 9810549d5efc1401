"""Saves the Python state that a function can reach, so that a rerun's changes to it can be undone."""

import ast
import copy
import functools
import io
import itertools
import operator
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .._data.formats import is_library
from .._torch.containers import ATOMS
from .._torch.deepspeed import own_part
from .._torch.objects import attributes_of
from .._torch.randomness import RandomSource, source_of

MAX_DEPTH = 8  # references, from a root or from the nearest module
MAX_OBJECTS = 200_000
MAX_ENTERED, MAX_COPIED = 10_000, 1_000_000  # items of one container
MAX_ARRAY_BYTES = 256 << 20  # in all
_ABSENT: Any = object()
_SHARED = (type(threading.Lock()), type(threading.RLock()), threading.Thread, threading.Condition)
# What these keep is shared with other threads or ranks, or is a cache that looks after itself.
_LEFT_ALONE = tuple(
    """threading. queue. _queue. multiprocessing. concurrent. asyncio. logging. nantrace. torch.distributed.
    torch._dynamo. torch._inductor. torch._ops. torch.utils.data.dataloader. deepspeed. triton.""".split()
)
_NOT_ENTERED = (io.IOBase, ModuleType, torch.utils.data.DataLoader, torch.jit.ScriptFunction, *_SHARED)
_ITERATORS = (type(iter([0])), type(iter((0,))), type(iter(range(0))), itertools.count)


class SavedContents:
    """The saved contents of a container. They are accessed through `base`, because a subclass may override methods."""

    def __init__(self, container: Any, base: Any) -> None:
        self.container, self.base = container, base
        self.items = self._flat()  # of a dict, its keys and values in turn

    def _flat(self) -> list[Any]:
        if issubclass(self.base, dict):
            return list(itertools.chain.from_iterable(self.base.items(self.container)))
        return list(self.base.__iter__(self.container))

    def restore(self) -> None:
        container, base, before, now = self.container, self.base, self.items, self._flat()
        if _are_the_same(now, before):
            return
        if not issubclass(base, dict):
            base.clear(container)
            (base.update if base is set else base.extend)(container, before)
            return
        if not _are_the_same(now[::2], before[::2]):
            base.clear(container)
        for key, item in zip(before[::2], before[1::2]):
            base.__setitem__(container, key, item)


def _are_the_same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


class PythonState:
    def __init__(self, roots: Iterable[Any], skipped: Iterable[Any] = ()) -> None:
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.generators: list[RandomSource] = []
        self._restorers: list[Callable[[], None]] = []
        self._stand_ins: dict[int, Any] = {}
        self._array_bytes = 0
        self._seen = {id(value): value for value in (*skipped, *_used_by_other_threads())}
        self._names: set[tuple[int, str]] = set()
        pending = deque((root, MAX_DEPTH) for root in roots)
        while pending and len(self._seen) < MAX_OBJECTS:
            value, depth = pending.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                depth = MAX_DEPTH if issubclass(type(value), nn.Module) else depth
                children = self._save(value)
                pending.extend((child, depth - 1) for child in children if depth and type(child) not in ATOMS)

    def restore(self) -> None:
        while self._restorers:
            self._restorers.pop()()

    def _save(self, value: Any) -> list[Any]:
        """Saves a value's state and returns its children.

        It uses only `type`, as `isinstance` would run a proxy's code.
        """
        kind = type(value)
        if kind is FunctionType:
            return [*(value.__closure__ or ()), value.__defaults__, vars(value), *self._save_globals(value)]
        if kind is CellType:
            return self._save_name(value, "cell_contents", _contents(value))
        if kind in (MethodType, type([].append), staticmethod, classmethod):
            return [getattr(value, "__self__", None), getattr(value, "__func__", None)]
        if issubclass(kind, functools.partial):
            return [value.func, value.args, value.keywords]
        if issubclass(kind, type):
            return self._save_class(value)
        if issubclass(kind, Tensor):
            return self._save_tensor(value)
        if (source := source_of(value)) is not None:
            self.generators.append(source)
            return []
        if (numpy := sys.modules.get("numpy")) and kind is numpy.ndarray:
            return self._save_array(value)
        if issubclass(kind, _NOT_ENTERED) or _is_left_alone(kind) and not issubclass(kind, nn.Module):
            return []
        return self._save_object(value, kind)

    def _save_class(self, kind: type) -> list[Any]:
        children: list[Any] = list(kind.__bases__)
        if _is_users(kind):
            for name, item in list(vars(kind).items()):
                children += self._save_name(kind, name, item)
        return children

    def _save_tensor(self, tensor: Tensor) -> list[Any]:
        self.tensors.append(tensor)
        return self._save_items(vars(tensor), dict) if _has_notes(tensor) else []

    def _save_object(self, value: Any, kind: type) -> list[Any]:
        if kind in (dict, OrderedDict, list, tuple, set, deque) and not (kind is OrderedDict and vars(value)):
            return self._save_items(value, kind)
        attributes = attributes_of(value)
        if issubclass(kind, nn.Module):
            self.modules.append(value)
            if issubclass(kind, nn.modules.lazy.LazyModuleMixin) and value.has_uninitialized_params():
                return []  # its first call changes its class, which is not taken back
        elif any(issubclass(type(item), _SHARED) for item in attributes.values()):
            return []
        children, table = [kind], _table_of(value)
        children += [] if table is None else self._save_items(table, dict)
        for name in attributes.keys() - (table or {}).keys():
            children += self._save_name(value, name, attributes[name])
        return children + self._save_items(value, kind)

    def _save_items(self, container: Any, kind: type) -> list[Any]:
        base: Any = next(
            (b for b in (OrderedDict, dict, list, deque, set, bytearray, tuple) if issubclass(kind, b)), None
        )
        if base is None or base.__len__(container) > MAX_COPIED:
            return []
        contents = SavedContents(container, base)
        before = contents.items
        if base is not tuple:
            self._restorers.append(contents.restore)
        if base.__len__(container) > MAX_ENTERED:
            return []
        if issubclass(base, dict):
            for key, item in zip(before[::2], before[1::2]):
                if type(item) in _ITERATORS:
                    base.__setitem__(container, key, self._stand_in(item))
        return before

    def _save_name(self, owner: Any, name: str, value: Any) -> list[Any]:
        """Saves a global, a cell, a slot or a class's attribute."""
        if (id(owner), name) in self._names or (name.startswith("__") and type(value) is not FunctionType):
            return []
        self._names.add((id(owner), name))
        self._restorers.append(functools.partial(_put_name, owner, name, value))
        if type(value) in _ITERATORS:
            _put_name(owner, name, self._stand_in(value))
        return [value]

    def _stand_in(self, iterator: Any) -> Any:
        """Returns a copy of the iterator for the rerun, because an iterator cannot be rewound."""
        with suppress(TypeError, ValueError, SyntaxError):
            return self._stand_ins.setdefault(id(iterator), _copy_of_iterator(iterator))
        return iterator

    def _save_globals(self, function: FunctionType) -> Iterator[Any]:
        if is_library(function.__code__.co_filename) or _is_left_alone(function):
            return
        names, tables = _names_in(function.__code__), [function.__globals__]
        tables += [vars(m) for m in map(tables[0].get, names) if type(m) is ModuleType and _is_users(m)]
        for table, name in itertools.product(tables, names):
            if name in table:
                yield from self._save_name(table, name, table[name])

    def _save_array(self, array: Any) -> list[Any]:
        if array.flags.writeable and self._array_bytes + array.nbytes <= MAX_ARRAY_BYTES:
            self._array_bytes += array.nbytes
            self._restorers.append(functools.partial(_put_array, array, array.copy()))
        return []


def modules_within_reach(function: Any) -> list[nn.Module]:
    state = PythonState([function])
    state.restore()
    return state.modules


def _has_notes(tensor: Tensor) -> bool:
    """Hooks keep things in a weight's attributes, as per-sample gradients are. A library that shards one owns those."""
    return type(tensor) is nn.Parameter and own_part(tensor) is tensor


def _copy_of_iterator(iterator: Any) -> Any:
    if type(iterator) is not itertools.count or sys.version_info < (3, 14):
        return copy.copy(iterator)
    # It can no longer be copied, and only its repr tells where it stands: "count(7)" or "count(7, 2)".
    arguments = repr(iterator).removeprefix("count(").removesuffix(")")
    return itertools.count(*ast.literal_eval(f"[{arguments}]"))


def _put_name(owner: Any, name: str, value: Any) -> None:
    if type(owner) is dict:
        owner[name] = value
    elif issubclass(type(owner), type):
        if vars(owner).get(name, _ABSENT) is not value:
            type.__setattr__(owner, name, value)
    elif value is not _ABSENT:
        object.__setattr__(owner, name, value)


def _put_array(array: Any, before: Any) -> None:
    if array.shape == before.shape and array.tobytes() != before.tobytes():
        array[...] = before


def _contents(cell: CellType) -> Any:
    with suppress(ValueError):
        return cell.cell_contents
    return _ABSENT


def _table_of(value: Any) -> dict[str, Any] | None:
    with suppress(AttributeError):
        table = object.__getattribute__(value, "__dict__")
        return table if type(table) is dict else None
    return None


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _is_left_alone(defined: Any) -> bool:
    return f"{defined.__module__}.".startswith(_LEFT_ALONE)


def _is_users(defined: Any) -> bool:
    """Returns whether a class or a Python module is the user's own code."""
    name = defined.__name__ if type(defined) is ModuleType else defined.__module__
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""
    return name == "__main__" or (
        bool(file) and not is_library(file) and name.partition(".")[0] not in ("torch", "nantrace")
    )


def _used_by_other_threads() -> Iterator[Any]:
    """Yields the objects that the user's code on other threads names, and their attributes.

    A module is shared on purpose, and is still restored.
    """
    for thread, frame in sys._current_frames().items():
        outer: Any = frame
        while outer is not None and thread != threading.get_ident():
            code = outer.f_code
            if not is_library(code.co_filename):
                for value in (*outer.f_locals.values(), *map(outer.f_globals.get, code.co_names)):
                    if not issubclass(type(value), (nn.Module, ModuleType, type, FunctionType, Tensor)):
                        yield value
                        named = attributes_of(value).items()
                        yield from (item for name, item in named if name in code.co_names and not callable(item))
            outer = outer.f_back
