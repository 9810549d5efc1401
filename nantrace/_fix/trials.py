"""Runs the trials of a step, for a precision fix and for every experiment."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._data.findings import AbsorbedOverflow, Findings
from .._rerun import Progress, Rerunnable, Trial, trial_of
from .._torch import private
from .._torch.tensors import local_float

_OUTPUT_SAMPLE = 1 << 16  # values of each output that are kept, to hold against fp32's
TrialChange = Callable[[Trial], AbstractContextManager[Any]]  # what an experiment does around the step


@dataclass
class Outcome:
    """The result of one trial. It has a loss, or a sample of each output."""

    found: Findings
    loss: float | None
    outputs: list[Tensor]
    are_outputs_finite: bool
    drew: bool
    gradient_norm: float = 0.0  # only of an experiment
    elsewhere: list[str | None] = field(default_factory=list)  # what each rank on which it failed blames

    @property
    def absorbed(self) -> list[str | None]:
        return [hazard.event.site.module for hazard in self.found.hazards if isinstance(hazard, AbsorbedOverflow)]

    @property
    def blamed(self) -> str | None:
        """Returns the module in which the trial failed, on this rank or else on another."""
        origin = self.found.origin
        if origin is not None and origin.cause != "other_rank":
            return origin.module
        return next((name for name in (*self.absorbed, *self.elsewhere) if name is not None), None)

    @property
    def is_finite(self) -> bool:
        if self.found.culprits or self.found.gap not in (None, "eager") or self.elsewhere:
            return False
        return self.are_outputs_finite and math.isfinite(self.loss or 0.0)

    @property
    def is_healthy(self) -> bool:
        """Returns whether the trial is finite and hides no overflow."""
        return self.is_finite and not self.absorbed


def try_step(
    step: Rerunnable, fp32_modules: list[str] | None, scale: float, draw: int = 0, change: TrialChange | None = None
) -> Outcome:
    with trial_of(step, fp32_modules, scale, draw) as trial:
        found = trial.trace(around=nullcontext if change is None else lambda: change(trial))
        norm = 0.0 if change is None else _norm_of(trial.rerun.gradients())
    outputs = trial.results.outputs
    are_finite = all(bool((each < math.inf).all()) for each in outputs if each.is_floating_point())  # -inf: a mask
    return Outcome(found, trial.results.loss(), list(map(_sample_of, outputs)), are_finite, trial.rerun.drew, norm)


def experiment(step: Rerunnable, progress: Progress, what: str, change: TrialChange, scale: float = 1.0) -> Outcome:
    """Tries the step in its own precision, with one change."""
    progress.tick(what)
    return try_step(step, [], scale, change=change)


def _sample_of(output: Tensor) -> Tensor:
    return output.flatten()[:: output.numel() // _OUTPUT_SAMPLE | 1].to("cpu", copy=True)


def _norm_of(gradients: list[Tensor]) -> float:
    with private.Quiet():
        parts = (part for part in map(local_float, gradients) if part is not None)
        return math.hypot(*(float(torch.linalg.vector_norm(part.abs().float())) for part in parts))
