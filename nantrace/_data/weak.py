"""Defines a mapping that does not keep its keys alive."""

import weakref
from functools import partial
from typing import Generic, TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class WeakMap(Generic[Key, Item]):
    """Maps objects, by identity, to values.

    The standard weak containers run Python code when a key dies. If a signal handler raises during that code, Python
    drops the exception. Here the callback is a built-in method, so no handler can run inside it.
    """

    def __init__(self) -> None:
        self._items: dict[int, tuple[weakref.ref[Key], Item]] = {}

    def __setitem__(self, key: Key, value: Item) -> None:
        self._items[id(key)] = (weakref.ref(key, partial(self._items.pop, id(key))), value)

    def __contains__(self, key: object) -> bool:
        return id(key) in self._items

    def __len__(self) -> int:
        return len(self._items)

    def get(self, key: object) -> Item | None:
        item = self._items.get(id(key))
        return None if item is None else item[1]

    def discard(self, key: object) -> None:
        self._items.pop(id(key), None)

    def clear(self) -> None:
        self._items.clear()

    def items(self) -> list[tuple[Key, Item]]:
        pairs = [(reference(), value) for reference, value in list(self._items.values())]
        return [(key, value) for key, value in pairs if key is not None]

    def keys(self) -> list[Key]:
        return [key for key, _ in self.items()]


class WeakSet(WeakMap[Key, None]):
    def add(self, key: Key) -> None:
        if id(key) not in self._items:
            self[key] = None
