"""Stores one segment's calls in the form that is cheapest to record. They become entries only on request."""

from typing import Any

from .entries import Entry, Role

_HEAD = 7  # items of a plain call, before its operands


class CallLog:
    """The calls of one segment.

    Most calls are plain: they compute one tensor. Those are stored in one flat list, with no object of their own. An
    object that lasts for a whole step costs more than its creation, because it brings Python's next full garbage
    collection nearer.
    """

    def __init__(self, entries: list[Entry] | None = None) -> None:
        # An Entry is one item. A plain call is its length, its count of operands, its function, kwargs, modes, random
        # state and result, and then its operands and its stack.
        self.items: list[Any] = []
        self._entries = entries or []  # they come before the items
        self.count = len(self._entries)

    def __len__(self) -> int:
        return self.count

    def append(self, entry: Entry) -> None:
        self.items.append(entry)
        self.count += 1

    def take_back(self, entry: Entry) -> None:
        """Removes the entry, if it is the last one."""
        if (entries := self.entries()) and entries[-1] is entry:
            entries.pop()
            self.count -= 1

    def entries(self) -> list[Entry]:
        items, self.items, at = self.items, [], 0
        while at < len(items):
            is_plain = type(items[at]) is int
            self._entries.append(_entry_of(items[at : at + items[at]]) if is_plain else items[at])
            at += items[at] if is_plain else 1
        return self._entries


def _entry_of(call: list[Any]) -> Entry:
    _, count, function, kwargs, modes, random, result = call[:_HEAD]
    entry = Entry(Role.COMPUTES, function, call[_HEAD : _HEAD + count], kwargs, modes, call[_HEAD + count :])
    entry.random, entry.results = random, [result]
    return entry
