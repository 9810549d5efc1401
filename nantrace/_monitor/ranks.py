"""Lets the ranks of a DDP, FSDP or DeepSpeed job reach the same decision about each step.

They talk through the job's key-value store. A collective of ours could be paired with one of the script's, if the
ranks were ever out of step, and would need a device that its backend accepts.
"""

import functools
import json
import operator
import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn

from .._torch import private
from .._torch.model import is_parallel, world_size

_PATIENCE = timedelta(seconds=120)
_PATIENCE_AT_THE_END = timedelta(seconds=20)
_NO_QUORUM = "none"
_rounds: Counter[str] = Counter()  # by group
_disbanded: set[str] = set()  # groups in which a rank once failed to turn up


class Ranks:
    """With a model that is not distributed, this process is the only one that has a say."""

    def __init__(self, modules: Iterable[nn.Module] = (), warn: Callable[[str], None] = lambda note: None) -> None:
        parallel = list(filter(is_parallel, modules)) if world_size() > 1 else []
        self.distributed, self._warn = bool(parallel), warn
        self._ddp = [module for module in parallel if isinstance(module, nn.parallel.DistributedDataParallel)]
        members = dist.get_process_group_ranks(self._ddp[0].process_group) if self._ddp else range(world_size())
        self._size = len(members)
        self._group = f"{members[0]}-{members[-1]}-{len(members)}"

    @property
    def are_voting(self) -> bool:
        in_step = self._group not in _disbanded and not any(map(private.has_uneven_inputs, self._ddp))
        return self.distributed and in_step

    def any(self, flag: bool) -> bool:
        """Whether it is set on any rank."""
        return self.any_of_each(flag)[0]

    def any_of_each(self, *flags: bool) -> list[bool]:
        """The same for several flags, in one vote."""
        own = sum(1 << at for at, flag in enumerate(flags) if flag)
        joined = functools.reduce(operator.or_, map(int, self._gather(str(own) if own else "")), 0)
        return [bool(joined >> at & 1) for at in range(len(flags))]

    def agree_on(self, count: int) -> bool:
        return len(self._gather(str(count))) == 1

    def share(self, own: Any, after: float) -> list[Any]:
        """The distinct values that the ranks give, in one order. Some may arrive only `after` so many seconds."""
        found = self._gather(json.dumps(own), _PATIENCE + timedelta(seconds=after))
        return [json.loads(text) for text in sorted(found)]

    def wait_before_ending(self) -> None:
        """A launcher kills every rank as soon as one exits, and some may still be writing their reports."""
        if self.are_voting:
            self._gather("")
        elif world_size() > 1:
            _meet("end", world_size(), "", _PATIENCE_AT_THE_END)

    def _gather(self, own: str, patience: timedelta = _PATIENCE) -> set[str]:
        """The distinct lines that the ranks give, other than the empty one."""
        if self.are_voting:
            if (found := _meet(self._group, self._size, own, patience)) is not None:
                return found
            _disbanded.add(self._group)
            self._warn("could not hear from every rank, so from now on each checks its steps alone")
        return {own} - {""}


def _meet(group: str, size: int, own: str, patience: timedelta) -> set[str] | None:
    """The last to arrive posts the result, and one that tires of waiting posts that there is none. The first wins."""
    _rounds[group] += 1
    prefix = f"nantrace/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{group}"
    given, count, result = (f"{prefix}/{_rounds[group]}/{name}" for name in ("given", "count", "result"))
    with suppress(RuntimeError):  # the store's host may have gone
        store, post = private.default_store(), _NO_QUORUM
        if own:
            store.append(given, f"{own}\n")
        if store.add(count, 1) == size:
            post = "\n" + (store.get(given).decode() if store.check([given]) else "")
            for name in ("given", "count", "result"):
                store.delete_key(f"{prefix}/{_rounds[group] - 1}/{name}")
        else:
            with suppress(RuntimeError):
                store.wait([result], patience)
        posted = store.compare_set(result, "", post).decode()
        return None if posted == _NO_QUORUM else set(posted.splitlines()) - {""}
    return None
