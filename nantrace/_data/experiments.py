"""What reruns of a failed step showed, each with one thing changed."""

from typing import NamedTuple

from .diagnosis import Edit


class Guarded(NamedTuple):
    """Guards at the origin's call made the step finite, and passed every test of not hiding a bug."""

    edits: tuple[Edit, ...]
    loss: float | None
    loss_before: float | None  # None unless it was finite


class Maker(NamedTuple):
    """The call that made a bad operand."""

    op: str
    file: str
    line: int
    text: str


class Refuted(NamedTuple):
    """A guard was no cure.

    `why` is one of these:
    "outside": the operand is `amount` outside the function's domain.
    "pole": the result follows the guard's constant.
    "moves": it changes results that were fine.
    "loss": it changes a loss that was finite.
    "fails": the step still fails.
    "unwritten": it works, but cannot be written into the line.
    """

    why: str
    amount: float = 0.0
    maker: Maker | None = None


class Operand(NamedTuple):
    """Of the origin's call, as the script gave it."""

    name: str
    shape: tuple[int, ...]
    low: float
    high: float
    dtype: str


class WithoutSamples(NamedTuple):
    rows: tuple[int, ...]
    is_finite: bool


class OtherKernel(NamedTuple):
    """`kind` is "attention", "cudnn" or "mkldnn": what was switched."""

    kind: str
    is_finite: bool
    loss: float | None


class Repeats(NamedTuple):
    """A step whose replay was finite was run again."""

    reruns: int
    failures: int
    are_alike: bool  # they all gave one loss
    match_the_step: bool  # which was the step's own


class Experiments(NamedTuple):
    guard: Guarded | Refuted | None = None
    operand: Operand | None = None
    samples: WithoutSamples | None = None
    kernel: OtherKernel | None = None
