"""Defines the parts of an outline: an entry is one call, and a slot is one tensor."""

import enum
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from .._rerun import Modes
from .._torch import private
from .._torch.frames import CallStack, Frames, RawStack, call_stack_of, frames_in
from .._torch.randomness import RandomState
from .templates import leaves_of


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
    """Stands for a tensor, to which it refers weakly. So the outline keeps no activation and no graph alive."""

    __slots__ = ()

    def __call__(self) -> Any:
        """Returns the tensor, or None once that is gone."""
        raise NotImplementedError


class _Reference(weakref.ref[Any], Slot):
    """A slot that is the weak reference itself, which saves an object for each call."""

    __slots__ = ()
    __hash__, __eq__, __ne__ = object.__hash__, object.__eq__, object.__ne__  # also once the tensor is gone


class Made(_Reference):
    """A slot whose tensor an entry made."""

    __slots__ = ()


class WeightView(Made):
    """A slot whose tensor an entry made as a view of a weight."""

    __slots__ = ()


class Unseen(_Reference):
    """A slot whose tensor the script computed in a way that no remaining entry records. No entry refers to it."""

    __slots__ = ()


class Received(Unseen):
    """A slot whose values another rank has sent."""

    __slots__ = ()


class Outside(Slot):
    """A slot for a tensor or array that no entry made. These are the step's data.

    `value` is a copy, or if that would cost too much, the tensor itself or None. It is valid while `version` matches.
    This class must not be a `_Reference`: CPython crashes when it frees a weak reference that holds its own object.
    """

    __slots__ = ("_original", "value", "version", "requires_grad", "is_computed", "from_numpy", "is_received")

    def __init__(self, original: Any, value: Any, is_computed: bool = False, from_numpy: bool = False) -> None:
        is_tensor = isinstance(original, Tensor)
        self._original, self.value, self.from_numpy = weakref.ref(original), value, from_numpy
        self.version = private.version_of(original) if is_tensor else None
        self.requires_grad = is_tensor and original.requires_grad
        self.is_computed = is_computed  # by the script, but out of the outline's sight
        self.is_received = False  # from another rank

    def __call__(self) -> Any:
        return self._original()

    @property
    def is_copy(self) -> bool:
        return self.value is not None and self.value is not self()

    def held(self) -> Any:
        """Returns the values as they were recorded, or None if they are gone."""
        if self.is_copy:
            return self.value
        tensor = self()
        return tensor if isinstance(tensor, Tensor) and private.version_of(tensor) == self.version else None


class Entry:
    """One recorded call.

    `args` and `kwargs` are templates, with a slot in place of each tensor that is not a weight.
    """

    unit: object = None  # the module, the Function's class or the compiled function
    modules: Sequence[nn.Module] = ()  # those that hold the unit's state
    is_helper = False  # it stands for one of torch's helpers that work on all the gradients
    size = 1  # or the number of modules that it may call
    nbytes = 0  # of the data that it added
    order = 0  # how far a trace had got when it began
    random: RandomState | None = None
    results: Sequence[Slot | None] = ()
    expected: Tensor | float | None = None  # the value of its first operand, by which a replay is checked
    peaks: Sequence[tuple[int, Tensor]] = ()  # with no grad, of a unit's first outputs, by their positions
    frame_ids: list[int] | None = None  # of a read, which an exception may be traced to
    raised = False
    switches: private.Switches | None = None  # of a unit, a backward pass or attention
    offloads = False  # hooks took what it saved for its backward pass

    def __init__(
        self, role: Role, function: Callable[..., Any], args: Any, kwargs: Any, modes: Modes, stack: RawStack
    ) -> None:
        self.role, self.function, self.args, self.kwargs = role, function, args, kwargs
        self.modes, self.stack = modes, stack

    # The rest is worked out only when a step fails, or an outline is cut in the middle of one.

    @cached_property
    def operands(self) -> list[Any]:
        """Returns the call's slots, weights and other objects."""
        return leaves_of((self.args, self.kwargs))

    def slots(self) -> list[Slot]:
        return [operand for operand in self.operands if isinstance(operand, Slot)]

    def has_a_bad_output(self) -> bool:
        """Returns whether a unit that ran without gradients had a non-finite output. It syncs."""
        with private.Quiet():
            return any(not peak < math.inf for _, peak in self.peaks)

    @property
    def call_stack(self) -> CallStack:
        return call_stack_of(self.stack)

    @property
    def frames(self) -> Frames | None:
        return None if self.frame_ids is None else frames_in(self.stack, self.frame_ids)


def objects_in(entries: list[Entry]) -> list[Any]:
    """Returns the units and operands through which a replay of the entries can reach the user's state."""
    found = (each for entry in entries for each in (entry.unit, *entry.modules, *entry.operands))
    return [each for each in found if each is not None and not isinstance(each, Slot)]


def behind(entries: list[Entry], slots: Iterable[Slot]) -> list[Entry]:
    """Returns the entries that these slots depend on, in order."""
    needed, found = set(slots), []
    for entry in reversed(entries if needed else ()):
        changes_one = entry.role is Role.WRITES and not needed.isdisjoint(entry.slots()[:1])
        if changes_one or not needed.isdisjoint(entry.results):
            needed.update(entry.slots())
            found.append(entry)
    return found[::-1]


def playable(entries: list[Entry]) -> list[Entry]:
    """Leaves out those that need a tensor which none of them makes, or data that is gone."""
    made: set[Slot | None] = set()
    found = []
    for entry in entries:
        if all(slot.held() is not None if isinstance(slot, Outside) else slot in made for slot in entry.slots()):
            made.update(entry.results)
            found.append(entry)
    return found


def preparing_data(entries: list[Entry]) -> dict[Entry, None]:
    """Returns the entries that need no weight and no unit, as an ordered set."""
    found: dict[Entry, None] = {}
    made: set[Slot | None] = set()
    for entry in entries:
        if entry.role in (Role.COMPUTES, Role.WRITES) and not entry.is_helper:
            needs_weights = any(isinstance(operand, Tensor) for operand in entry.operands)
            if not needs_weights and all(type(slot) is Outside or slot in made for slot in entry.slots()):
                found[entry] = None
                made.update(entry.results)
    return found
