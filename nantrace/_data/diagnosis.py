"""What analysis concluded: all that a report prints, draws and saves."""

from dataclasses import KW_ONLY, dataclass, field

from .formats import for_the_console
from .record import Flow
from .verdict import Row, Text


@dataclass(frozen=True)
class Origin:
    """Where the earliest harmful inf or NaN was born, or precision was lost, and why. `cause` may gain values."""

    phase: str
    module: str | None
    op: str | None
    cause: str
    tensor: str | None = None
    call: int | None = None
    file: str | None = None
    line: int | None = None
    magnitude: float | None = None
    _: KW_ONLY
    samples: tuple[int, ...] | None = field(default=None, compare=False)
    stack: tuple[tuple[str, int, str], ...] = field(default=(), compare=False, repr=False)


@dataclass(frozen=True)
class Range:
    """`min` and `max` cover the finite values, and are None if there are none. `dtype` is a name: "float16"."""

    min: float | None
    max: float | None
    nans: int
    infs: int
    dtype: str


@dataclass(frozen=True)
class Layer:
    """One module, over all its calls. Gradients are as the hardware saw them, so scaled."""

    calls: int
    risk: str
    activation: Range | None
    gradient: Range | None
    parameter_gradient: Range | None
    _: KW_ONLY
    error: float | None = None  # from `compare`: the relative error of its own parameters' gradient


@dataclass(frozen=True)
class StepWarning:
    """Something that is wrong although the step may be finite."""

    kind: str
    module: str | None
    message: str
    _: KW_ONLY
    _text: Text = field(default=(), compare=False, repr=False)  # the message in parts


@dataclass(frozen=True, repr=False)
class Fix:
    """What `find_fix` or `compare` found. Print it for lines to paste.

    `loss_scale` is a safe power of two, from `find_fix` the largest, or None if the gradients need no scaling.
    `verified` is True only if reruns with exactly this remedy showed the cure. For `find_fix` that is a finite loss
    and gradients with no hidden overflow: in one rerun, or in one for each of 16 draws if the step uses random numbers.
    """

    fp32_modules: list[str]
    loss_scale: float | None
    fails_in_fp32: bool
    verified: bool
    _text: str = field(default="", compare=False)

    @property
    def _lines(self) -> tuple[str, ...]:
        return tuple(self._text.splitlines())

    def __repr__(self) -> str:
        return for_the_console(self._text)


@dataclass(frozen=True)
class Module:
    """A layer and its place in the model. `peak` is the largest value of its forward pass that counts for risk."""

    name: str
    type: str
    parent: str | None
    peak: float | None
    layer: Layer
    _: KW_ONLY
    note: str | None = None  # why its risk is not what its ranges suggest
    gradient_peak: float | None = None  # its largest gradient that was held in the narrow format, as scaled
    harmed_from: int | None = None  # if its first call was sound: the entry of the flow for the first that was not

    @property
    def highest(self) -> float | None:
        """Its largest finite value, whether or not that counts for risk. Tables, boxes and charts all show this."""
        return max(self.peak or 0.0, peak_of(self.layer.activation) or 0.0) or peak_of(self.layer.activation)


@dataclass(frozen=True)
class Moment:
    """One step of a watched run. `loss` is None where it was not finite."""

    step: int
    loss: float | None
    scale: float | None
    skipped: bool


@dataclass(frozen=True)
class Diagnosis:
    """The sentences are part of it, so that a saved report reads the same in every release."""

    status: str
    headline: str
    verdict: tuple[Row, ...]
    dtype: str = "float16"
    origin: Origin | None = None
    modules: tuple[Module, ...] = ()
    flow: Flow = ()
    origin_flow: int | None = None
    warnings: tuple[StepWarning, ...] = ()
    max_loss_scale: float | None = None
    rank: int | None = None
    step: int | None = None
    history: tuple[Moment, ...] = ()
    _: KW_ONLY
    stack_lines: tuple[str, ...] = ()  # the text of each frame of the origin's stack
    error: float | None = None
    fix: Fix | None = None


def peak_of(*ranges: Range | None) -> float | None:
    """The largest finite absolute value in any of these ranges."""
    return max((abs(v) for r in ranges if r for v in (r.min, r.max) if v is not None), default=None)


def is_bad(*ranges: Range | None) -> bool:
    return any(r.nans or r.infs for r in ranges if r)
