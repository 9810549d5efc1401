"""What an outline is made of: entries, each one call, and slots, each one tensor."""

import enum
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from .._rerun import Modes
from .._torch import private
from .._torch.frames import CallStack, Frames
from .._torch.randomness import RandomState


class Role(enum.Enum):
    COMPUTES = enum.auto()
    WRITES = enum.auto()  # in place
    WRITES_A_WEIGHT = enum.auto()  # a replay finds that done already
    READS = enum.auto()  # hands values to Python
    MODULE = enum.auto()
    UNIT = enum.auto()  # a custom Function or a compiled function
    BACKWARD = enum.auto()
    COLLECTIVE = enum.auto()  # never played
    SETS = enum.auto()  # an attribute of a module
    ARGUMENTS = enum.auto()  # no call: it holds what a watched function was given
    LOSS = enum.auto()  # and this, what it returned


UNITS = (Role.MODULE, Role.UNIT)


class Slot:
    """Stands for a tensor that an entry made, so that the outline keeps no activation alive."""

    __slots__ = ("aliases_a_weight",)

    def __init__(self, aliases_a_weight: bool = False) -> None:
        self.aliases_a_weight = aliases_a_weight


class Outside(Slot):
    """Stands for a tensor or an array that no entry made. These are the step's data.

    `value` is a copy, or if that would cost too much, the tensor itself or None. It is good while `version` holds.
    """

    __slots__ = ("value", "original", "version", "requires_grad", "is_computed", "from_numpy")

    def __init__(self, value: Any, original: Tensor | None = None, is_computed: bool = False) -> None:
        super().__init__()
        self.value, self.is_computed = value, is_computed  # by the script, but out of the outline's sight
        self.original = None if original is None else weakref.ref(original)
        self.version = None if original is None else private.version_of(original)
        self.requires_grad = original is not None and original.requires_grad
        self.from_numpy = False

    @property
    def is_copy(self) -> bool:
        return self.value is not None and (self.original is None or self.value is not self.original())

    def held(self) -> Any:
        """Its values as they were when it was noted, or None if they are gone."""
        if self.is_copy:
            return self.value
        tensor = self.original() if self.original else None
        return tensor if tensor is not None and private.version_of(tensor) == self.version else None


@dataclass(slots=True, eq=False)
class Entry:
    """`arguments` is a template of the args and the kwargs. `operands` lists its slots, weights and other objects."""

    role: Role
    function: Callable[..., Any]
    arguments: Any
    operands: list[Any]
    modes: Modes
    call_stack: CallStack
    segment: int  # the outline's number when it was noted
    unit: object = None  # the module, the Function's class or the compiled function
    modules: Sequence[nn.Module] = ()  # those that hold the unit's state
    is_helper: bool = False  # it stands for one of torch's helpers that work on all the gradients
    size: int = 1  # one, or the number of modules that it may call
    nbytes: int = 0  # of the data that it added
    order: int = 0  # how far a trace had got when it began
    random: RandomState | None = None
    results: list[Slot | None] = field(default_factory=list)
    expected: Tensor | float | None = None  # the value of its first operand, by which a replay is checked
    peaks: Sequence[tuple[int, Tensor]] = ()  # with no grad, of a unit's first outputs, by their positions
    frames: Frames | None = None  # of a read, which an exception may be traced to
    raised: bool = False

    def slots(self) -> list[Slot]:
        return [operand for operand in self.operands if isinstance(operand, Slot)]


def objects_in(entries: list[Entry]) -> list[Any]:
    """The units and the operands, through which playing them can reach the user's state."""
    return [each for entry in entries for each in (entry.unit, *entry.modules, *entry.operands) if each is not None]


def behind(entries: list[Entry], slots: Iterable[Slot]) -> list[Entry]:
    """Those of the entries that went into these slots, in order."""
    needed, found = set(slots), []
    for entry in reversed(entries):
        changes_one = entry.role is Role.WRITES and not needed.isdisjoint(entry.slots()[:1])
        if changes_one or not needed.isdisjoint(entry.results):
            needed.update(entry.slots())
            found.append(entry)
    return found[::-1]


def preparing_data(entries: list[Entry]) -> dict[Entry, None]:
    """Those of the entries that need no weight and no unit, as an ordered set."""
    found: dict[Entry, None] = {}
    made: set[Slot | None] = set()
    for entry in entries:
        needs_weights = any(isinstance(operand, Tensor) for operand in entry.operands)
        needs_units = any(type(slot) is not Outside and slot not in made for slot in entry.slots())
        if entry.role in (Role.COMPUTES, Role.WRITES) and not (needs_weights or needs_units or entry.is_helper):
            found[entry] = None
            made.update(entry.results)
    return found
