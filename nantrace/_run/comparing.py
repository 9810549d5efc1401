"""Implements `nantrace compare`, which uses a step's outline to compare that step with fp32."""

import torch

from .._compare import compare_step
from .._data.failures import Attempt
from .._data.incident import Compared, Incident
from .._monitor import Session, Step, Updater
from .._replay import Outline, OutlineStep
from .._store import Attachments
from .._torch.distributed import rank
from .._torch.model import ModelIndex
from .._wording import runs
from .console import log


def compare_this_step(session: Session, step: Step, outline: Outline, updater: Updater, scale: float | None) -> int:
    """Compares the step with fp32, and returns the exit status. Call it just before the step's update."""
    number, entries = step.number or 0, outline.to_play()
    model = session.names.model_of(entries)
    reason = outline.obstacle or outline.gap
    if ModelIndex(model).is_sharded() or updater.engine is not None:
        reason = "the weights are sharded, or DeepSpeed holds them. Run the script in one plain process"
    elif step.passes_before or outline.has_lost_a_unit():
        reason = "it was too long or too large to be recorded whole. Try a smaller batch"
    if reason is None:
        with Attempt() as attempt:
            optimizer = updater.optimizer if isinstance(updater.optimizer, torch.optim.Optimizer) else None
            rerunnable = OutlineStep(entries, outline.state, model, scale)
            diagnosis = compare_step(rerunnable, updater.scaler if scale else None, optimizer)
            warned = list(session.tally.warnings.values())
            diagnosis = runs.as_part_of_its_run(diagnosis, warned, len(session.optimizers), number)
            session.reports.add(Incident(number, Compared(diagnosis), rank()), Attachments(), is_last=True)
            session.reports.flush()
            return 0 if diagnosis.status == "healthy" else 1
        reason = attempt.reason
    log.error("nantrace could not compare step %d: %s.", number, reason.rstrip("."))
    return 2
