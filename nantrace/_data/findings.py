"""Defines the findings of the analysis. `watch` and `find_fix` act on them, and `_wording` describes them."""

from typing import Literal, NamedTuple

from .diagnosis import Module, Origin
from .record import Clipping, Event, Evidence, Label, OptimizerStep, Record, Site


class Culprit(NamedTuple):
    """An origin and what explains it. `scale` is the loss scale that its value carried."""

    origin: Origin
    event: Event
    kind: int
    evidence: Evidence | None
    scale: float | None
    update: OptimizerStep | None = None  # in which it was born
    is_recomputed: bool = False  # a forward op that ran inside a backward pass
    rivals: tuple[Site, ...] = ()  # if it may be any of these, and no op can be blamed


class SafeScale(NamedTuple):
    largest: float
    used: float
    predicted: bool  # the gradients were computed in a wider dtype


class Damage(NamedTuple):
    harmed: dict[str, int]  # how many tensors of each role
    bad_outputs: int
    first_victim: str | None  # the next layer that the value reached: often a norm, and the one that gets the blame
    detour: Site | None  # where it went out to Python, if it came back
    first_use: Site | None  # of a value that no op made


class AbsorbedOverflow(NamedTuple):
    event: Event
    magnitude: float | None
    absorber: Site
    later: list[str | None]  # modules that overflowed after it, perhaps only because of it


class Underflow(NamedTuple):
    total: float
    shares: dict[str, float]  # of each losing layer, the worst first
    used: float
    largest: float | None


class PoisonedState(NamedTuple):
    labels: list[Label]  # all buffers, or all optimizer state


class LoopMistake(NamedTuple):
    mistake: Literal["backward in autocast", "clipped while scaled", "no scaler", "partly fp16", "leftover gradients"]
    scale: float | None = None
    gradient: Label = Label("gradient")


class Items(NamedTuple):
    """The items of a data set that a batch holds, row by row."""

    indices: tuple[int | str, ...]
    in_the_whole: tuple[int | str, ...] | None  # if that data set is a Subset of another
    in_order: bool  # the collate function is known to keep their order


class Climb(NamedTuple):
    module: str
    first: tuple[int, float]  # step and peak
    last: tuple[int, float]
    steps_left: float


# Something that is wrong although the step may be finite. Each becomes a warning.
Hazard = AbsorbedOverflow | Clipping | Underflow | PoisonedState | LoopMistake | Climb
Gap = Literal["cut short", "never ran", "unseen", "eager"]


class Findings(NamedTuple):
    record: Record
    culprits: list[Culprit]  # the earliest first
    damage: Damage | None
    gap: Gap | None  # why the step cannot be called healthy, even with no culprit
    modules: tuple[Module, ...]
    safe_scale: SafeScale | None
    hazards: tuple[Hazard, ...]
    bystander: Origin | None = None  # of a non-finite output, in a block that raised for no reason that we could see

    @property
    def status(self) -> str:
        if self.culprits:
            return "non_finite"
        return "incomplete" if self.gap else "healthy"

    def reached(self, role: str) -> bool:
        """Returns whether the harm includes a tensor of that role, as in `Label`."""
        return self.damage is not None and role in self.damage.harmed

    @property
    def raised_on_it(self) -> bool:
        return self.reached("checked")

    @property
    def formats(self) -> frozenset[str]:
        return self.record.formats

    @property
    def origin(self) -> Origin | None:
        return self.culprits[0].origin if self.culprits else None


MAX_RERUNS, MAX_SCALE = 40, 2.0**24  # where the search for a fix stops, under one random draw


class Proof(NamedTuple):
    """A fix that a rerun has tried."""

    modules: list[str]
    scale: float | None
    current_scale: float | None
    scaler_device: str | None  # None for fp16 weights, whose gradients a GradScaler refuses
    loss: float | None  # None if the step has none
    fp32_loss: float | None
    output_error: float | None  # of its float outputs then, against fp32's
    same_choices: bool | None  # and whether its other outputs, such as tokens, are the same
    reruns: int
    at_limit: bool  # the search was cut short
    draws: int  # how many random draws it held under; 0 if the step makes none
    ran_eagerly: bool  # though it has compiled code

    @property
    def changes(self) -> bool:
        return bool(self.modules) or (self.scale is not None and self.scale < (self.current_scale or 1.0))


class NoFix(NamedTuple):
    """The result of a search that found no fix. `last` is from the rerun that ended the search."""

    last: Findings
    fails_in_fp32: bool
    reruns: int
    other_draw: bool  # it had other random numbers than the step's own


class Unproven(NamedTuple):
    """The partial result of a search that was cut short."""

    modules: list[str]
    reason: str
    reruns: int
