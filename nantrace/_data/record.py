"""Defines the record of a traced block, which holds no tensors. Capture writes it and analysis reads it."""

from typing import Any, NamedTuple

from .kinds import KINDS, NAN, kinds_present
from .ops import UNINITIALISED, base_name

STORED = ("parameter", "buffer", "gradient", "state")  # the roles of tensors that outlast a step


class Stats(NamedTuple):
    """The statistics of one or more tensors. `low` and `high` cover the finite values, and are None without any."""

    low: float | None
    high: float | None
    nans: int
    positive_infs: int
    negative_infs: int
    size: int
    dtype: str

    @property
    def kinds(self) -> int:
        return kinds_present(self[2:5])

    @property
    def bad(self) -> int:
        return self.nans + self.positive_infs + self.negative_infs

    @property
    def peak(self) -> float:
        return max(abs(self.low or 0.0), abs(self.high or 0.0))


class Site(NamedTuple):
    """Where an op ran. For a backward kernel, where the forward op that created its node ran."""

    module: str | None = None
    call: int | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None
    stack: tuple[tuple[str, int, str], ...] = ()
    outsider: str | None = None  # the module that ran it, if that is no part of the model
    is_second_derivative: bool = False


class Label(NamedTuple):
    """What a tensor is to the user.

    Roles: parameter, buffer, gradient, state, setting, input, loss, output, metric (read as one number), skipped (a
    loss with no backward pass), checked (the block raised on it). For a tensor without a name: literal (deliberate),
    python (made in Python or NumPy), outside (older than the block), remote (from a collective) or unseen (written by
    untraced code).
    """

    role: str
    module: str | None = None
    name: str | None = None


class Link(NamedTuple):
    """An earlier event that fed this one. `routes[i]`: the kinds there that led to `KINDS[i]` here."""

    event: int
    routes: tuple[int, ...] = KINDS


class RoundedZero(NamedTuple):
    """A zero that may come from rounding: `constant` was too small for `dtype`, or else `op` underflowed in it."""

    op: str
    module: str | None
    dtype: str
    constant: float | None = None
    rounded_to: int | None = 0  # the result of `op`. It is 1 if the zero is `1 - result`, and None if it is unknown.


class Evidence(NamedTuple):
    """What a closer look found at the positions where an op made a NaN, or an infinity.

    `wider` is the result there in a wider dtype: "finite" (then `magnitude` is its peak), "inf", "nan", or None
    if the op could not be rerun. `sample` holds a pointwise op's tensor arguments and scalars at one such position.
    """

    cause: str = "unknown"
    wider: str | None = None
    magnitude: float | None = None
    sample: tuple[float | None, ...] = ()
    rounding: RoundedZero | None = None
    name: str | None = None  # of the optimizer's setting that is to blame, or of the op that answers NaN
    ignore_index: int | None = None  # of a loss whose labels are all that


class Argument(NamedTuple):
    """An op's operand. `name` is used if it has no label. `copied` means that it is a cast of the labelled tensor."""

    label: Label | None
    stats: Stats
    shape: tuple[int, ...]
    name: str
    copied: bool
    is_of_the_derivative: bool = False  # a backward pass worked it out from forward values, as 2 * sqrt(x)


class Event(NamedTuple):
    """A tensor that contains an inf or NaN. It is an op's output, or if it has a `source`, no traced op made it."""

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
    operands: tuple[Argument, ...] = ()
    inner: Site | None = None  # a hand-written backward's own line
    backward: int | None = None  # the pass whose loss this descends from
    flow: int | None = None
    target: Label | None = None  # the named tensor that the op wrote
    samples: tuple[int, ...] | None = None
    left_at: Site | None = None  # for a value that came back from Python, where it had left torch
    spread: bool = False  # later ops that pass it on have no events of their own
    opaque: str | None = None  # for a kernel that is no op of torch's: "triton" or "inductor"
    argument: int | None = None  # which of that kernel's arguments this output is
    fused: tuple[tuple[str, str, int], ...] = ()  # the ops that inductor made it from, with their files and lines
    between: tuple[str | None, ...] | None = None  # if it was overwritten: the modules that made it and that found it
    or_made_by: str | None = None  # unless it was this op's operand that was overwritten, before either was measured
    parameters: tuple[tuple[str, Stats], ...] = ()  # a few of its module's, as they were then
    is_frozen: bool = False  # it is a parameter that gets no gradient
    bad_tokens: tuple[int, ...] = ()  # of an embedding table in which only those rows are not finite
    drops_unsorted: bool = False  # it kept only some of a mixture of origins that could not be told apart

    @property
    def is_uninitialised(self) -> bool:
        return self.source is not None and self.source.role == "unseen" and self.site.op in UNINITIALISED

    @property
    def base(self) -> str:
        return "" if self.opaque else base_name(self.kernel or "")

    def evidence(self, kind: int) -> Evidence | None:
        return self.nan_evidence if kind == NAN else self.inf_evidence


class BadTensor(NamedTuple):
    """A named tensor that was seen to be non-finite. `final` means that it still was when the block ended."""

    label: Label
    stats: Stats
    events: tuple[int, ...]
    final: bool = False
    flow: int | None = None


class Absorption(NamedTuple):
    """An op that turned an overflow into a finite value which differs from the true result."""

    event: int
    site: Site
    flow: int | None


class Clipping(NamedTuple):
    """A cast to a format with no infinity, which gave its largest value in place of larger ones."""

    site: Site
    dtype: str
    peak: float


class OptimizerStep(NamedTuple):
    """One optimizer step: the ops whose order is above `start` and up to `end`."""

    start: int
    end: float
    eps: float | None  # the least among its groups, if it has such a setting


class Pass(NamedTuple):
    """One backward pass. `fits` is the factor by which its finite narrow gradients could grow."""

    order: int
    loss: float | None
    scale: float | None
    fits: float | None
    in_autocast: bool = False
    end: float = 0  # the order of its last op


class UnderflowCounts(NamedTuple):
    """An even sample of a gradient that was computed in fp16, counted in units of fp16's smallest value."""

    size: int
    sampled: int
    zeros: int
    ones: int
    two_to_eight: int
    of_parameter: bool
    flushed: bool  # an op upstream was seen to round most of its values to zero


class LayerRecord(NamedTuple):
    """The record of one layer. `peak` is the largest value, output or not, that the risk format would have to hold."""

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
    tallies: tuple[UnderflowCounts, ...] = ()


class Scaler(NamedTuple):
    backoff_factor: float
    growth_interval: int


# Dataflow, in size linear in the step: a node is a leaf module's call, or None where functional code joins
# several flows, and lists the earlier nodes that fed it.
Flow = tuple[tuple[str | None, tuple[int, ...]], ...]


class Record(NamedTuple):
    dtype: str
    ops: bool
    rank: int | None
    layers: tuple[LayerRecord, ...]
    flow: Flow
    events: tuple[Event, ...]
    bad_tensors: tuple[BadTensor, ...]
    outputs: int  # how many float tensors the model returned
    absorptions: tuple[Absorption, ...]
    passes: tuple[Pass, ...]
    scaler: Scaler | None
    clipped_while_scaled: float | None  # the threshold, or 0 if that was not seen
    reused_gradient: Label | None
    sources: dict[tuple[str, int], str]  # the text of each line that an event names
    eager: bool  # compiled code was run eagerly
    cut_short: str | None
    raised: bool
    unseen: tuple[str, ...]
    updates: tuple[OptimizerStep, ...] = ()
    clippings: tuple[Clipping, ...] = ()
    compiled: bool = False  # compiled code ran as compiled
    any_model: bool = False  # none was named, so a step with no module in it is complete
    environment: Any = None

    @property
    def formats(self) -> frozenset[str]:
        """Returns the dtypes of the layers' outputs and of their gradients."""
        both = (stats for layer in self.layers for stats in (layer.activation, layer.gradient))
        return frozenset(stats.dtype for stats in both if stats)

    @property
    def scale_used(self) -> float | None:
        return next((each.scale for each in reversed(self.passes) if each.scale is not None), None)
