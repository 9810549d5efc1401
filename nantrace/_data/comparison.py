"""Defines the results of `compare`, and its thresholds. `docs/compare.md` explains the thresholds."""

from typing import Literal, NamedTuple

from .findings import Findings
from .record import Label, Site

WHOLE, MODULE = 0.03, 0.10  # the relative error of the gradient
NOISE = 30.0  # an error beyond this means that the true gradient is 0 on paper
FLIPS, TIE = 0.10, 0.05  # the share of choices that flip; and the gap, in standard deviations, that is a near tie
LOST, STALL = 0.5, 0.10  # the share of an update that is lost; and how far from its target an average may stall
WRONG, VISIBLE, OFF = 0.25, 0.002, 0.05  # a buffer's error: over its update, its size, and the part that is renewed
OVERSHOOT = 3.0  # rounding a weight up can at most double its move
FIX_FACTOR, MOST_SITES = 3, 4  # widening so many sites must cut the error by this factor
INEVITABLE = 0.1  # near convergence, merely rounding the weights gives this share of the error
NUDGE, GROWTH = 0.2, 2.0  # and shrinking and moving the weights by this share makes it grow so much


class Symptom(NamedTuple):
    """What is past its threshold: the whole gradient, one module's, or one site's choices."""

    kind: Literal["whole", "module", "flips"]
    size: float
    module: str | None = None
    site: Site | None = None

    @property
    def limit(self) -> float:
        return {"whole": WHOLE, "module": MODULE, "flips": FLIPS}[self.kind]


class Values(NamedTuple):
    """The true results of an op that rounds. `step` is the format's spacing at `size`, their median or their peak."""

    dtype: str
    size: float
    is_typical: bool
    step: float
    spread: float
    faint: float  # the share that lies below the format's normal range; if there are any, their median is `low`
    flushed: float  # and the share that rounds to 0
    low: float

    @property
    def offset(self) -> float:
        """Returns the factor by which a common offset makes the format's spacing coarser than the values need."""
        ratio = abs(self.size) / self.spread if self.is_typical and self.spread else 1.0
        return ratio if ratio > 2 else 1.0


class RoundingCause(NamedTuple):
    """The sites to run in fp32, the worst first, or none if the error is spread.

    `left` is the error that then remains.
    """

    cause: str
    phase: str
    sites: list[Site]
    left: float | None
    values: Values | None
    in_kernel: bool  # it is the kernel's own sums that round
    lead: str | None = None  # for an error that is spread, the first module whose values have a large offset
    values_of: Site | None = None  # the op whose results `values` are


class LostUpdate(NamedTuple):
    """A lost update of one module's weights, buffers or optimizer state.

    The figures are medians of the worst tensor.
    """

    label: Label
    share: float
    dtype: str
    size: float
    move: float
    step: float
    site: Site | None  # of the write, if the forward pass made it
    overshoot: float | None = None  # for optimizer state, how many times too far the weights move because of it
    is_miscomputed: bool = False  # it is not the stored tensor that rounds, but something that went into its update


class RoundedBuffer(NamedTuple):
    """A half-precision buffer. `effect` is how much a typical rounding error in such buffers changes the gradient."""

    label: Label  # the one that matters most
    dtype: str
    effect: float
    is_alone: bool


class Convergence(NamedTuple):
    """The result with slightly moved weights: how much larger the true gradient is, and its error there."""

    growth: float
    error: float


class PrecisionFix(NamedTuple):
    """A fix that a rerun has verified, and the error that remains with it."""

    modules: list[str]
    pasted: dict[str, list[str]]  # their names for `keep_fp32`, by the variable that holds their model
    scale: float | None
    left: float
    scaler_device: str | None  # None for fp16 weights, whose gradients a GradScaler refuses


class Comparison(NamedTuple):
    found: Findings
    formats: tuple[str, ...] = ()
    scale: float | None = None
    error: float | None = None
    errors: dict[str, float] = {}  # by module
    losses: tuple[float, float] | None = None  # as it ran, and in fp32
    symptom: Symptom | None = None
    blame: RoundingCause | None = None
    convergence: Convergence | None = None
    unexplained: bool = False  # putting the rounding back does not bring the error back
    lost: tuple[LostUpdate, ...] = ()  # the worst first
    rounded: RoundedBuffer | None = None
    untried_update: bool = False  # there are half-precision weights, and no optimizer was given
    precision_fix: PrecisionFix | None = None
    of_outputs: bool = False  # the step has no loss, so its outputs were measured in place of the gradient
    dropped_dropout: bool = False
    gaps: tuple[str, ...] = ()

    @property
    def is_off(self) -> bool:
        return self.symptom is not None and self.convergence is None and not self.unexplained

    @property
    def status(self) -> str:
        if self.is_off or self.lost or self.rounded:
            return "imprecise"
        return "incomplete" if self.symptom or self.gaps or self.found.gap or self.error is None else "healthy"
