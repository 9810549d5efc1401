"""What happened in a traced block, free of tensors. Capture writes it and analysis reads it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

# The kinds of non-finite value, as bits.
NAN, POS, NEG = 1, 2, 4
INF = POS | NEG
KINDS = (NAN, POS, NEG)


class Stats(NamedTuple):
    """One tensor, or several merged. `low` and `high` cover the finite values, and are None if there are none."""

    low: float | None
    high: float | None
    nans: int
    positive_infs: int
    negative_infs: int
    size: int
    dtype: str

    @property
    def kinds(self) -> int:
        return (NAN if self.nans else 0) | (POS if self.positive_infs else 0) | (NEG if self.negative_infs else 0)

    @property
    def bad(self) -> int:
        return self.nans + self.positive_infs + self.negative_infs

    @property
    def peak(self) -> float:
        return max(abs(self.low or 0.0), abs(self.high or 0.0))


@dataclass(frozen=True, slots=True)
class Site:
    """Where an op ran. For a backward kernel, where the forward op that created its node ran."""

    module: str | None = None
    call: int | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None


class Label(NamedTuple):
    """What a tensor is to the user.

    Roles: parameter, buffer, gradient, state, input, loss, output; and for a tensor without a name, literal (made
    from Python data), outside (older than the block), remote (from a collective) or unseen (written out of sight).
    """

    role: str
    module: str | None = None
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Link:
    """An earlier event that fed this one. `routes[i]`: the kinds there that led to `KINDS[i]` here."""

    event: int
    routes: tuple[int, int, int] = (NAN, POS, NEG)


@dataclass(frozen=True, slots=True)
class Rounding:
    """Why a zero need not be one: `constant` was too small for `dtype`, or else `op` underflowed in it."""

    op: str
    module: str | None
    dtype: str
    constant: float | None = None


@dataclass(frozen=True, slots=True)
class Evidence:
    """What a closer look found at the positions where an op made a NaN, or an infinity.

    `wider` is the result there in a wider dtype: "finite" (then `magnitude` is its peak), "inf", "nan", or None
    if the op could not be rerun. `sample` holds a pointwise op's tensor arguments and scalars at one such position.
    """

    wider: str | None = None
    magnitude: float | None = None
    sample: tuple[float | None, ...] = ()
    nothing_to_average: bool = False
    needs_zeros: bool = False
    rounding: Rounding | None = None


@dataclass(frozen=True, slots=True)
class Event:
    """A tensor with an inf or NaN in it: an op's output, or, if it has a `source`, one that no op we saw made."""

    order: int
    phase: str
    site: Site
    stats: Stats
    kernel: str | None = None
    source: Label | None = None
    links: tuple[Link, ...] = ()
    made: int = 0  # the kinds made from finite operands
    nan_evidence: Evidence | None = None
    inf_evidence: Evidence | None = None
    operands: tuple[tuple[Label | None, Stats], ...] = ()
    inner: Site | None = None  # a hand-written backward's own line
    backward: int | None = None  # the pass whose loss this descends from
    flow: int | None = None
    target: Label | None = None  # the named tensor that the op wrote


@dataclass(frozen=True, slots=True)
class Sighting:
    """A named tensor seen to be non-finite. `final` if it was still so when the block ended."""

    label: Label
    stats: Stats
    events: tuple[int, ...]
    final: bool = False
    flow: int | None = None


@dataclass(frozen=True, slots=True)
class Absorption:
    """An op that turned an overflow into a finite value which differs from the true result."""

    event: int
    site: Site
    flow: int | None


@dataclass(frozen=True, slots=True)
class Pass:
    """One backward pass. `fits` is the factor by which its finite narrow gradients could grow."""

    order: int
    loss: float | None
    scale: float | None
    fits: float | None
    in_autocast: bool = False


@dataclass(frozen=True, slots=True)
class Tally:
    """An even sample of a gradient that was computed in fp16, counted in units of fp16's smallest value."""

    size: int
    sampled: int
    zeros: int
    ones: int
    two_to_eight: int
    of_parameter: bool
    flushed: bool  # an op upstream was seen to round most of its values to zero


class LayerRecord(NamedTuple):
    """`peak` is the largest value, output or not, that the risk format would have to hold."""

    name: str
    type: str
    parent: str | None
    calls: int
    activation: Stats | None
    gradient: Stats | None
    parameter_gradient: Stats | None
    peak: float | None
    # The largest operand or result of its own ops, if near the limit, else 0: of those that autocast always narrows,
    matmul_peak: float
    any_peak: float  # and of all of them
    activation_events: tuple[int, ...] = ()
    tallies: tuple[Tally, ...] = ()
    parameters: tuple[tuple[str, Stats], ...] = ()


@dataclass(frozen=True, slots=True)
class Scaler:
    backoff_factor: float
    growth_interval: int


# Dataflow, in size linear in the step: a node is a leaf module's call, or None where functional code joins
# several flows, and lists the earlier nodes that fed it.
Flow = tuple[tuple[str | None, tuple[int, ...]], ...]


@dataclass(frozen=True, slots=True)
class Record:
    dtype: str
    ops: bool
    rank: int | None
    layers: tuple[LayerRecord, ...]
    flow: Flow
    events: tuple[Event, ...]
    sightings: tuple[Sighting, ...]
    outputs: int  # how many float tensors the model returned
    absorptions: tuple[Absorption, ...]
    passes: tuple[Pass, ...]
    scaler: Scaler | None
    clipped_while_scaled: float | None  # the threshold, or 0 if that was not seen
    reused_gradient: Label | None
    sources: dict[tuple[str, int], str]  # the text of each line that an event names
    eager: bool  # compiled code was run eagerly
    cut_short: str | None
    unseen: tuple[str, ...]
