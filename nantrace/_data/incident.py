"""Defines the facts about one failure in a run. `_wording` describes them, and does so again when one is added."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from .diagnosis import Diagnosis, Environment, Moment, Onset, Origin, StepWarning
from .experiments import Experiments, Repeats
from .findings import Findings, Items, NoFix, Proof, Unproven
from .history import LayerHistory
from .metrics import Trouble
from .record import Label


class Traced(NamedTuple):
    """The findings of a live trace or a replay of the step."""

    found: Findings
    only_when_compiled: bool = False
    eager_had_other_masks: bool = False

    @property
    def origin(self) -> Origin | None:
        return self.found.origin


class Unexplained(NamedTuple):
    """A failure that no trusted replay explains. `found` has the layers' ranges, if a replay was finite."""

    reason: str
    in_training: bool  # a loss, a gradient or a buffer failed, and not only an output or a metric
    found: Findings | None = None
    repeats: Repeats | None = None

    @property
    def origin(self) -> None:
        return None


class FromAnotherRank(NamedTuple):
    phase: str

    @property
    def origin(self) -> Origin:
        return Origin(self.phase, None, None, "other_rank")


class UnclearedGradients(NamedTuple):
    """The gradients of an earlier failed step were never cleared."""

    gradient: Label

    @property
    def origin(self) -> Origin:
        return Origin("parameter", self.gradient.module, None, "already_non_finite", self.gradient.name)


class BadOptimizerState(NamedTuple):
    origin: Origin
    tensors: int
    finite_at: int  # the last step at which it is known to have been finite


class BadUpdate(NamedTuple):
    """An update has made weights non-finite from finite gradients."""

    origin: Origin
    weights: int
    dtype: str
    eps: float | None
    setting: str | None  # such as "lr = nan"


class BadWeights(NamedTuple):
    """Non-finite weights that no checked step made. They were found when the model was saved or the run ended."""

    origin: Origin
    tensors: int
    was_finite: bool  # at an earlier check


class Diverging(NamedTuple):
    """A run that diverges with no inf or NaN. The incident's `began` has all the facts."""

    @property
    def origin(self) -> None:
        return None


class Compared(NamedTuple):
    """The result of `nantrace compare`."""

    diagnosis: Diagnosis

    @property
    def origin(self) -> Origin | None:
        return self.diagnosis.origin


IncidentEvidence = (
    Traced
    | Unexplained
    | FromAnotherRank
    | UnclearedGradients
    | BadOptimizerState
    | BadUpdate
    | BadWeights
    | Diverging
    | Compared
)


class Began(NamedTuple):
    """The step and the module in which the problem began."""

    trouble: Trouble
    module: str | None

    @property
    def onset(self) -> Onset:
        """Returns the public onset. A divergence gets no module, because activations may grow far from the fault."""
        cause = self.trouble.cause
        return Onset(self.trouble.step, None if cause == "diverging" else self.module, cause)


class MicroBatch(NamedTuple):
    number: int
    total: int | None  # None if the step was not over


class FailingSamples(NamedTuple):
    rows: tuple[int, ...]
    items: Items


class Stall(NamedTuple):
    scale: float | None  # None if the script skips steps itself
    skipped: int  # in a row


class Search(NamedTuple):
    result: Proof | NoFix | Unproven
    pasted: dict[str, list[str]]  # the names to give to `keep_fp32`, by the variable that holds their model
    experiments: Experiments = Experiments()


class FixApplied(NamedTuple):
    modules: list[str]
    scale: float | None


class GaveUp(NamedTuple):
    in_a_row: int


class Rescued(enum.Enum):
    DROPPED = enum.auto()
    UNDONE = enum.auto()  # the update was made, and then the weights were put back
    TOO_LATE = enum.auto()
    NOT_UNANIMOUS = enum.auto()
    NOT_UNDER_DEEPSPEED = enum.auto()


RescueAction = FixApplied | GaveUp | Rescued


@dataclass(eq=False)
class Incident:
    step: int
    evidence: IncidentEvidence
    rank: int | None = None
    environment: Environment | None = None
    stage: int | None = None  # of a pipeline
    call: int | None = None  # of the model, in a script that only predicts
    micro_batch: MicroBatch | None = None
    samples: FailingSamples | None = None
    began: Began | None = None
    stall: Stall | None = None
    history: tuple[Moment, ...] = ()
    layer_history: tuple[LayerHistory, ...] = ()
    warnings: tuple[StepWarning, ...] = ()  # of the run so far
    search: Search | None = None
    rescue: list[RescueAction] = field(default_factory=list)
    is_state_restored: bool = False

    @property
    def origin(self) -> Origin | None:
        return self.evidence.origin
