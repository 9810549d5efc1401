"""Defines the results of rerunning a failed step, each time with one thing changed."""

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
    """A guard did not fix the step.

    `why` is one of these: "outside": the operand is `amount` outside the function's domain. "pole": the result follows
    the guard's constant. "moves": it changes results that were fine. "loss": it changes a loss that was finite.
    "fails": the step still fails. "unwritten": it works, but cannot be written into the line.
    """

    why: str
    amount: float = 0.0
    maker: Maker | None = None


class OperandRange(NamedTuple):
    """An operand of the origin's call, as the script passed it."""

    name: str
    shape: tuple[int, ...]
    low: float
    high: float
    dtype: str


class WithoutSamples(NamedTuple):
    rows: tuple[int, ...]
    is_finite: bool


class OtherKernel(NamedTuple):
    """The result of a rerun with other kernels. `kind` is what was switched: "attention", "cudnn" or "mkldnn"."""

    kind: str
    is_finite: bool
    loss: float | None


class Repeats(NamedTuple):
    """The result of repeating a step whose replay was finite."""

    reruns: int
    failures: int
    are_alike: bool  # they all gave one loss
    match_the_step: bool  # which was the step's own


class Experiments(NamedTuple):
    guard: Guarded | Refuted | None = None
    operand: OperandRange | None = None
    samples: WithoutSamples | None = None
    kernel: OtherKernel | None = None
