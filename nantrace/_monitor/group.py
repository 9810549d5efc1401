"""Lets the ranks of a DDP, FSDP or DeepSpeed job reach the same decision about each step.

They talk through the job's key-value store. A collective of ours could be paired with one of the script's, if the
ranks were ever out of step, and would need a device that its backend accepts.
"""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn

from .._data import debug
from .._data.health import Health
from .._torch import private
from .._torch.model import is_parallel, world_size

_PATIENCE, _PATIENCE_AT_THE_END = 120.0, 20.0  # seconds
_NO_QUORUM = "none"
_rounds: Counter[str] = Counter()  # by group
_last_keys: dict[str, list[str]] = {}
_disbanded: set[str] = set()  # groups in which a rank once failed to turn up


class Group:
    """The ranks that train a model together. If it is not distributed, this process is the only one."""

    def __init__(self, modules: Iterable[nn.Module] = (), warn: Callable[[str], None] = lambda note: None) -> None:
        parallel = list(filter(is_parallel, modules)) if modules and world_size() > 1 else []
        self._is_distributed, self._warn = bool(parallel), warn
        self._ddp = [module for module in parallel if isinstance(module, nn.parallel.DistributedDataParallel)]
        members = dist.get_process_group_ranks(self._ddp[0].process_group) if self._ddp else range(world_size())
        self._size = len(members)
        self._name = f"{members[0]}-{members[-1]}-{len(members)}"

    @property
    def is_joined(self) -> bool:
        """Whether other ranks take part in each exchange."""
        if not self._is_distributed or self._name in _disbanded:
            return False
        return not any(map(private.has_uneven_inputs, self._ddp))

    def exchange(self, tag: str, own: Any, more_seconds: float = 0.0) -> list[Any]:
        """Returns the distinct values that the ranks give under this tag, in one order. Empty ones are left out."""
        if self.is_joined:
            found = _meet(self._name, self._size, tag, json.dumps(own) if own else "", _PATIENCE + more_seconds)
            debug.ranks(f"{tag}: gave {own!r} to ranks {self._name}, and got {found!r}")
            if found is not None:
                return [json.loads(text) for text in sorted(found)]
            _disbanded.add(self._name)
            self._warn("could not hear from every rank, so from now on each checks its steps alone")
        return [own] if own else []

    def any(self, tag: str, flag: bool) -> bool:
        """Whether it is set on any rank."""
        return bool(self.exchange(tag, flag))

    def any_of_each(self, tag: str, *flags: bool) -> list[bool]:
        """The same for several flags, in one exchange."""
        found = self.exchange(tag, [at for at, flag in enumerate(flags) if flag])
        return [any(at in each for each in found) for at in range(len(flags))]

    def combine(self, health: Health) -> Health:
        if not self._is_distributed:
            return health
        flags: dict[str, Any] = {name: True for each in self.exchange("health", health.flags) for name in each}
        return health._replace(**flags)

    def wait_before_ending(self) -> None:
        """A launcher kills every rank as soon as one exits, and some may still be writing their reports."""
        if self.is_joined:
            self.exchange("end", None)
        elif world_size() > 1:
            _meet("all", world_size(), "end", "", _PATIENCE_AT_THE_END)


def _meet(group: str, size: int, tag: str, own: str, seconds: float) -> set[str] | None:
    """The last to arrive posts the result, and one that tires of waiting posts that there is none. The first wins."""
    _rounds[group] += 1
    prefix = f"nantrace/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{group}/{_rounds[group]}/{tag}"
    keys = given, count, result = [f"{prefix}/{name}" for name in ("given", "count", "result")]
    earlier, _last_keys[group] = _last_keys.get(group, []), keys
    with suppress(RuntimeError):  # the store's host may have gone
        store, post = private.default_store(), _NO_QUORUM
        if own:
            store.append(given, f"{own}\n")
        if store.add(count, 1) == size:
            post = "\n" + (store.get(given).decode() if store.check([given]) else "")
            for key in earlier:
                store.delete_key(key)
        else:
            with suppress(RuntimeError):
                store.wait([result], timedelta(seconds=seconds))
        posted = store.compare_set(result, "", post).decode()
        return None if posted == _NO_QUORUM else set(posted.splitlines()) - {""}
    return None
