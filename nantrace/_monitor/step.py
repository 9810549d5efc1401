"""What a monitor knows of a step, and of the update that ends it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._data.diagnosis import Diagnosis
from .._report import Report
from .._rerun import Saved
from .checker import Checkup
from .explainer import Explanation
from .outcomes import Attachments


class Verdict(NamedTuple):
    """On a step that failed."""

    report: Report
    checkup: Checkup


@dataclass
class StepState:
    """What is known of a step beyond its present stretch."""

    passes: int = 0  # backward ones
    passes_before: int = 0  # in earlier stretches
    passes_looked_at: int = 0  # when the gradients were last probed, before the script changed them
    losses: list[float] = field(default_factory=list)
    buffers: dict[tuple[int, str], Saved] = field(default_factory=dict)  # as they were when it began
    explanation: Explanation | None = None  # of what an earlier stretch left in the gradients or the buffers
    spoilt_buffers: bool = False
    report: Report | None = None


class AppliedUpdate(NamedTuple):
    """As it was made. A schedule may change the settings before the weights are checked."""

    step: int
    optimizer: Any
    weights: list[Tensor]
    bad_setting: str | None = None
    attachments: Attachments = Attachments()
    diagnosis: Diagnosis | None = None  # from a live trace of it


def weights_of(optimizer: Any) -> list[Tensor]:
    """It may be a DeepSpeed engine."""
    if isinstance(optimizer, nn.Module):
        return list(optimizer.parameters())
    return [weight for group in optimizer.param_groups for weight in group["params"]]
