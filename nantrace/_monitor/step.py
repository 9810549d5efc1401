"""One training step: its phase, and what is known of it so far."""

import enum
import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._data import debug
from .._data.failures import InternalError, is_strict
from .._replay import CallState, Entry, ExpectedBackward, ModelCopy
from .._rerun import Saved
from .group import Group


class Phase(enum.Enum):
    IDLE = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    READY = enum.auto()  # a backward pass has ended
    CHECKING = enum.auto()
    UPDATING = enum.auto()
    STOPPED = enum.auto()


# A script with no modules has no FORWARD. A check of a segment may stop a step before its update is due.
_MAY_FOLLOW = {
    Phase.IDLE: (Phase.FORWARD, Phase.BACKWARD, Phase.CHECKING, Phase.STOPPED),
    Phase.FORWARD: (Phase.BACKWARD, Phase.CHECKING, Phase.STOPPED),
    Phase.BACKWARD: (Phase.READY,),
    Phase.READY: (Phase.FORWARD, Phase.BACKWARD, Phase.CHECKING, Phase.STOPPED),
    Phase.CHECKING: (Phase.UPDATING, Phase.STOPPED),
    Phase.UPDATING: (Phase.STOPPED,),
    Phase.STOPPED: (),
}


@dataclass(eq=False)
class WatchedCall:
    """One call of the function that `watch` wraps."""

    number: int  # within its step
    arguments: Entry
    state: CallState | None  # if there is to be a snapshot
    loss: ExpectedBackward | None = None

    @property
    def is_trained_on(self) -> bool:
        return self.loss is not None and self.loss.has_arrived


@dataclass(eq=False, slots=True)
class Step:
    """The state of a step, from its start to the end of its update. A long step is checked in several segments."""

    phase: Phase = Phase.IDLE
    number: int | None = None  # given when its update is due, since several threads may share the count
    optimizer: Any = None  # whose update that is
    is_repeat: bool = False  # it has been counted already, for another optimizer or an earlier call of the closure
    is_out_of_order: bool = False
    first_unit: int | None = None  # the id of the one that is given the batch
    passes: int = 0  # backward ones
    passes_before: int = 0  # in earlier segments
    passes_probed: int = 0  # when the script last touched the gradients
    was_updated_in_backward: bool = False
    start: dict[int, ModelCopy] = field(default_factory=dict)  # each model's state when it began, by its id
    losses: list[float] = field(default_factory=list)  # of the segments that have been checked
    new_losses: list[Tensor] = field(default_factory=list)
    untouched: list[Tensor] | None = None  # probes of the gradients, taken before the script could change them
    arrived: list[Tensor] = field(default_factory=list)  # probes of gradients that do not stay in `.grad`
    calls: list[WatchedCall] = field(default_factory=list)  # of this segment
    call_count: int = 0
    group: Group = field(default_factory=Group)  # of its segments that have been checked

    def enter(self, phase: Phase) -> None:
        """Changes the phase. A change that should not happen makes the step unfit for a replay."""
        if phase is self.phase:
            return
        if debug.steps.is_on:
            debug.steps(f"{self.phase.name} -> {phase.name}")
        if phase not in _MAY_FOLLOW[self.phase]:
            if is_strict():
                raise InternalError(f"a step went from {self.phase.name} to {phase.name}")
            self.is_out_of_order = True
        self.phase = phase

    def saved(self) -> list[Saved]:
        """Returns the tensors in `start`. If one has two copies, it returns the earlier."""
        found: dict[tuple[int, str], Saved] = {}
        for copy in self.start.values():
            for saved in copy.saved():
                found.setdefault(saved.key, saved)
        return list(found.values())

    def loss(self, scale: float | None) -> float:
        """Returns the step's loss, unscaled.

        A watched function returns each micro-batch's own loss. The tensor that backward is called on is scaled, and has
        already been divided by the number of micro-batches.
        """
        if not self.losses:
            return math.nan
        return sum(self.losses) / (len(self.losses) if self.call_count else scale or 1.0)
