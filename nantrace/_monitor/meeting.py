"""Lets ranks communicate about one step through the job's key-value store.

If nantrace used a collective, it could be paired with one of the script's when the ranks are out of step. It would also
need a device that the backend accepts.
"""

import json
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from .._data import debug
from .._torch import private
from .._torch.distributed import Ranks, rank, shortest_timeout, world_size

MOST_TO_ARRIVE = 60.0  # seconds. The ranks have just left the same backward pass.
_LEAST_TO_WORK, _MOST_TO_WORK = 120.0, 1800.0  # for a rank that has arrived. Its replay may have to compile.
_MOST_TO_STOP = 20.0  # for the ranks that have not posted a failure
_POLL = 0.1
_NO_QUORUM = "none"
_announced: tuple[int, Any] | None = None  # this process's id, and the store that has its name
_names: dict[int, str] = {}  # by rank
_old_keys: list[str] = []  # of this process's last exchange


def announce() -> None:
    """Gives this process a fresh name in the store. Call it before the first collective of a training step.

    After a restart the store may still hold the last attempt's keys, and the nodes do not agree on a count of restarts.
    So every key begins with the name of the group's first rank.
    """
    global _announced
    if world_size() > 1 and _announced != (now := (os.getpid(), private.default_store())):
        _announced = now
        _names.clear()
        with suppress(RuntimeError):
            now[1].set(f"nantrace/names/{rank()}", uuid.uuid4().hex)


def _prefix(first_rank: int) -> str:
    if first_rank not in _names:
        store, key = private.default_store(), f"nantrace/names/{first_rank}"
        _names[first_rank] = store.get(key).decode() if store.check([key]) else "unnamed"
    return f"nantrace/{_names[first_rank]}"


class Meeting:
    """The ranks that handle one step together. With no `ranks`, this rank is alone.

    `key` is the same on each rank. `on_result` is told, after each exchange, whether they all took part.
    """

    def __init__(
        self, ranks: Ranks = frozenset(), key: str = "", on_result: Callable[[bool], None] | None = None
    ) -> None:
        self.ranks, self._key, self._on_result = ranks, key, on_result
        self._exchanges = 0

    @property
    def is_joined(self) -> bool:
        return bool(self.ranks)

    def exchange(self, tag: str, own: Any) -> list[Any]:
        """Returns the distinct values that the ranks give under this tag, in one order. It omits empty ones."""
        if self.is_joined:
            is_first = not self._exchanges
            # The first is all that a healthy step of a sharded model has, so there an empty value is not sent.
            lines = self._gather("" if is_first and not own else json.dumps([tag, own or None]), is_first)
            found = None if lines is None else [json.loads(line) for line in sorted(lines)]
            debug.ranks(f"{self._key}: gave {own!r} under {tag!r}, and got {found!r}")
            is_whole = found is not None and all(each == tag for each, _ in found)
            if self._on_result is not None:
                self._on_result(is_whole)
            if is_whole:
                return [value for _, value in found or () if value]
            self.ranks = frozenset()
        return [own] if own else []

    def any(self, tag: str, flag: bool) -> bool:
        """Returns whether the flag is set on any rank."""
        return bool(self.exchange(tag, flag))

    def any_of_each(self, tag: str, *flags: bool) -> list[bool]:
        """Returns, for each of several flags, whether it is set on any rank. It uses one exchange."""
        found = self.exchange(tag, [at for at, flag in enumerate(flags) if flag])
        return [any(at in each for each in found) for at in range(len(flags))]

    def leave(self) -> None:
        """Tells the other ranks not to wait for this one, after an internal error."""
        if self.is_joined:
            with suppress(RuntimeError):
                private.default_store().set(self._next_keys()[2], _NO_QUORUM)
            self.ranks = frozenset()

    def _next_keys(self) -> list[str]:
        self._exchanges += 1
        prefix = f"{_prefix(min(self.ranks))}/{self._key}/{self._exchanges}"
        return [f"{prefix}/{name}" for name in ("given", "count", "result")]

    def _gather(self, line: str, is_first: bool) -> set[str] | None:
        """Returns the lines that all ranks posted, or None if some rank did not arrive.

        The last rank to arrive posts the result. A rank that times out posts that there is none. The first post wins.
        """
        with suppress(RuntimeError):  # the store's host may have gone
            keys = given, count, result = self._next_keys()
            earlier, _old_keys[:] = _old_keys[:], keys
            store, post = private.default_store(), _NO_QUORUM
            if line:
                store.append(given, f"{line}\n")
            if is_last := store.add(count, 1) == len(self.ranks):
                post = "\n" + (store.get(given).decode() if store.check([given]) else "")
            else:
                with suppress(RuntimeError):
                    store.wait([result], timedelta(seconds=_patience(is_first)))
            posted = store.compare_set(result, "", post).decode()
            if is_last or posted == _NO_QUORUM:
                store.set(result, posted)  # without libuv, `compare_set` wakes nobody
            if is_last and earlier and earlier[0].rsplit("/", 3)[0] == given.rsplit("/", 3)[0]:
                for key in earlier:  # all of these ranks have read them
                    store.delete_key(key)
            return None if posted == _NO_QUORUM else set(posted.splitlines()) - {""}
        return None


def _patience(is_to_arrive: bool) -> float:
    """Returns how many seconds to wait for the other ranks.

    A rank that does not arrive may be waiting for this one in a collective, which must not time out.
    """
    timeout = shortest_timeout()
    return min(MOST_TO_ARRIVE, timeout / 2) if is_to_arrive else min(max(timeout, _LEAST_TO_WORK), _MOST_TO_WORK)


def _count(name: str, change: int) -> int:
    """Changes a counter of the whole job, and returns it. If the store's host has gone, it is 0."""
    with suppress(RuntimeError):
        return int(private.default_store().add(f"{_prefix(0)}/{name}", change))
    return 0


@contextmanager
def posting_a_failure() -> Iterator[None]:
    """Keeps any rank that stops from ending the job until this block ends."""
    is_distributed = world_size() > 1
    if is_distributed:
        _count("reporting", 1)
    try:
        yield
    finally:
        if is_distributed:
            _count("reporting", -1)


def wait_before_ending(for_all: bool) -> None:
    """Waits for the other ranks' reports, because a launcher kills every rank as soon as one exits.

    `for_all` means that the others are expected to stop at this step too.
    """
    size, start = world_size(), time.monotonic()
    if size == 1:
        return
    stopped = _count("stopped", 1) if for_all else 0
    while stopped % size and time.monotonic() < start + _MOST_TO_STOP:
        time.sleep(_POLL)
        stopped = _count("stopped", 0)
    while _count("reporting", 0) > 0 and time.monotonic() < start + _patience(is_to_arrive=False):
        time.sleep(_POLL)
