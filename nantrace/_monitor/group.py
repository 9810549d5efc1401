"""Finds which ranks train a model together, and when they must communicate about a step.

Ranks talk only about a step that has failed. The exception is a model whose weights are split over ranks. There a rank
with finite values has to join the replay, so that group exchanges one flag at each step.
"""

import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from .._data.health import Health
from .._data.weak import WeakMap
from .._torch import private
from .._torch.distributed import Ranks, data_parallel_of, rank, ranks_in, ranks_that_shard, span_of, world_size
from .meeting import Meeting

_MOST_MISSED = 2  # meetings in a row, after which a group no longer meets
_trainings: Counter[str] = Counter()  # of this process so far, by thread and group


@dataclass
class Group:
    """The process groups that some calls use."""

    replicas: set[Ranks] = field(default_factory=set)  # whose gradients are averaged, so each sees what is not finite
    others: set[Ranks] = field(default_factory=set)  # that share weights, or call collectives inside a module
    is_sharded: bool = False
    wrappers: list[weakref.ref[Any]] = field(default_factory=list)  # DDP's

    def add(self, other: "Group") -> None:
        self.replicas |= other.replicas
        self.others |= other.others
        self.is_sharded |= other.is_sharded
        self.wrappers += [each for each in other.wrappers if each not in self.wrappers]

    @property
    def ranks(self) -> Ranks:
        """Returns the group's ranks. The set is empty if this rank is alone, as it is under DDP's `join()`."""
        if not (self.replicas or self.others) or any(map(private.has_uneven_inputs, self._wrappers())):
            return frozenset()
        span = span_of(self.replicas | self.others, rank() or 0)
        return span if len(span) > 1 and min(span) >= 0 and max(span) < world_size() else frozenset()

    @property
    def meets_at_each_step(self) -> bool:
        """Returns whether one rank can have finite gradients while another does not."""
        return self.is_sharded or not all(any(other <= each for each in self.replicas) for other in self.others)

    @property
    def replaces_the_buffers(self) -> bool:
        """Returns whether each forward pass begins by overwriting this rank's buffers with another's."""
        return any(ddp.broadcast_buffers and ddp.process_group.rank() for ddp in self._wrappers())

    def _wrappers(self) -> list[Any]:
        return [ddp for reference in self.wrappers if (ddp := reference()) is not None]


@dataclass(eq=False)
class _Training:
    """The training of one optimizer in one group."""

    key: str
    steps: int = 0
    missed: int = 0


class Groups:
    """Knows the group of each unit that a monitor has seen, and counts each optimizer's steps in it."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._of_unit: WeakMap[Any, Group] = WeakMap()
        self._collectives: WeakMap[Any, set[Ranks]] = WeakMap()
        self._trainings: WeakMap[Any, dict[Ranks, _Training]] = WeakMap()

    def record_collective(self, unit: object, ranks: Ranks) -> None:
        """Records a collective that a live trace saw inside the unit.

        This is the only way to detect hand-written tensor or expert parallelism.
        """
        if unit not in self._of_unit:  # or ranks that trace different steps would come to differ
            self._collectives[unit] = (self._collectives.get(unit) or set()) | {ranks}

    def of(self, units: Iterable[tuple[object, list[nn.Module]]]) -> Group:
        """Returns the combined group of these units. Each unit comes with the modules that it calls."""
        group = Group()
        for unit, modules in units if world_size() > 1 else ():
            if (own := self._of_unit.get(unit)) is None:
                own = self._of_unit[unit] = _group_of(modules, self._collectives.get(unit) or set())
            if (own.replicas or own.others) and not _is_frozen(modules):
                group.add(own)
        return group

    def meet(self, group: Group, optimizer: Any, health: Health) -> tuple[Health, Meeting]:
        """Combines the ranks' health flags, if they have to meet. Call it for each checked update.

        A flag of the result is set if it is set on any rank.
        """
        if not (ranks := group.ranks):
            return health, Meeting()
        training = self._training_of(self if optimizer is None else optimizer, ranks)
        training.steps += 1
        is_due = group.meets_at_each_step or health.bad_gradients or health.bad_elsewhere
        if not is_due or training.missed >= _MOST_MISSED:
            return health, Meeting()

        def on_result(is_whole: bool) -> None:
            training.missed = 0 if is_whole else training.missed + 1
            if not is_whole:
                self._warn(f"could not hear from every rank of {_in_words(ranks)}, so it checked a step without them")

        meeting = Meeting(ranks, f"{training.key}/{training.steps}", on_result)
        flags: dict[str, Any] = {name: True for each in meeting.exchange("health", health.flags) for name in each}
        return health._replace(**flags), meeting

    def _training_of(self, optimizer: Any, ranks: Ranks) -> _Training:
        if (trainings := self._trainings.get(optimizer)) is None:
            trainings = self._trainings[optimizer] = {}
        if ranks not in trainings:
            name = f"{threading.current_thread().name}/{zlib.crc32(str(sorted(ranks)).encode()):x}"
            _trainings[name] += 1
            trainings[ranks] = _Training(f"{name}-{_trainings[name]}")
        return trainings[ranks]


def _group_of(roots: list[nn.Module], collectives: set[Ranks]) -> Group:
    group = Group(others=set(collectives))
    for module in (module for root in roots for module in root.modules()):
        if (ddp := data_parallel_of(module)) is not None:
            group.add(Group(replicas={ranks_in(ddp.process_group)}, wrappers=[weakref.ref(ddp)]))
        elif shards := ranks_that_shard(module):
            group.add(Group(others=shards, is_sharded=True))
    return group


def _is_frozen(roots: list[nn.Module]) -> bool:
    """Returns whether no parameter requires a gradient. Such a model, a teacher for example, is never updated."""
    return bool(roots) and not any(weight.requires_grad for root in roots for weight in root.parameters())


def _in_words(ranks: Ranks) -> str:
    return ", ".join(map(str, sorted(ranks))) if len(ranks) <= 8 else f"its group of {len(ranks)}"
