"""Defines the metrics of each step of a run, which hold no tensors, and the conclusions from them."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Spread(NamedTuple):
    """The peak and the standard deviation of one tensor of a batch."""

    peak: float
    deviation: float


@dataclass
class StepMetrics:
    """The metrics of one step of one optimizer. Those of weights and gradients come from a sample."""

    step: int
    loss: float  # NaN if there was none
    scale: float | None = None
    skipped: bool = False
    rates: tuple[float, ...] = ()  # of each parameter group
    settings: tuple[dict[str, Any], ...] = ()  # of each, other than its rate
    in_eval: int = 0  # how many of the model's modules are in eval mode
    with_state: int = 0  # how many parameters the optimizer has state for
    batch: dict[Hashable, Spread] = field(default_factory=dict)
    replaced: dict[Hashable, float] = field(default_factory=dict)  # each weight's relative move since the last update
    sizes: dict[Hashable, float] = field(default_factory=dict)  # each weight's root mean square
    leftover: tuple[Hashable, ...] = ()  # the weights that had a gradient before each of its backward passes
    has_gradient: bool = True
    optimizer: int = 0  # counted in the order of their first steps
    checksum: int | None = None  # of the weights that the step began with
    # These are known a step later.
    update: float | None = None  # relative to the weights' size, the median over the parameters
    stuck: float | None = None  # of half-precision values with a gradient, the share that it left as they were
    largest_move: float | None = None  # of any half-precision value


class Attention(NamedTuple):
    largest_logit: float
    sharpness: float  # the mean of each row's largest weight


class Probe(NamedTuple):
    """The peaks and attention statistics of one forward pass, by module."""

    step: int
    peaks: dict[Hashable, float]
    attention: dict[Hashable, Attention]


class LayerPeaks(NamedTuple):
    """The largest absolute values of one module's outputs in one step, and of their gradients."""

    name: str
    type: str
    dtype: str
    activation: float
    gradient: float | None


class Change(NamedTuple):
    """Something that had been steady, and then changed. `what` is "group", "eval", or the name of a setting."""

    step: int
    what: str
    before: Any
    after: Any
    group: int | None = None  # of the optimizer, if it has several


class Trouble(NamedTuple):
    """An onset and its evidence: a figure that went from `before` to `after`, as `series` shows step by step."""

    step: int
    cause: str  # as in `Onset`
    before: float = 0.0
    after: float = 0.0
    figure: str = ""  # if a cause has several: "peak" or "deviation" of a batch; "loss", "activation" or "weight"
    series: dict[int, float] = {}
    subjects: tuple[Hashable, ...] = ()  # the modules or weights that the figure is of, unless it is of them all
    usual_loss: float | None = None
    worst_loss: tuple[int, float] | None = None  # its step and its value
    rate: float | None = None
    changes: tuple[Change, ...] = ()  # all that were recorded from just before it on
