"""`nantrace compare`: measures one step of the script against fp32, from its outline."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from .._compare import compare_step
from .._data.failures import Attempt
from .._monitor import Attachments
from .._outline import OutlineStep
from .._torch.model import ModelIndex
from .._wording import runs
from .console import log

if TYPE_CHECKING:
    from .monitor import ScriptMonitor


def compare_this_step(monitor: ScriptMonitor, number: int, optimizer: Any, scale: float | None) -> int:
    """Its update is about to be made. Returns the exit status."""
    outline, settings = monitor.outline, monitor.training.settings
    entries = outline.to_play()
    model = monitor.explainer.model_of(entries)
    reason = outline.obstacle or outline.gap
    if ModelIndex(model).is_sharded() or monitor.engine is not None:
        reason = "the weights are sharded, or DeepSpeed holds them. Run the script in one plain process"
    elif monitor.step.passes_before or outline.has_lost_a_unit():
        reason = "it was too long or too large to be noted whole. Try a smaller batch"
    if reason is None:
        with Attempt() as attempt:
            step = OutlineStep(entries, outline.state, model, scale)
            updated_by = optimizer if isinstance(optimizer, torch.optim.Optimizer) else None
            diagnosis = compare_step(step, monitor.scaler if scale else None, updated_by)
            remarks, optimizers = list(monitor.run.remarks.made.values()), len(monitor.training.optimizers)
            diagnosis = runs.as_part_of_its_run(diagnosis, remarks, optimizers, number)
            is_healthy = monitor.reporter.publish(diagnosis, number, Attachments(), is_last=True).status == "healthy"
            settings.tell("compared well" if is_healthy else "compared badly")
            return 0 if is_healthy else 1
        reason = attempt.reason
    log.error("nantrace could not compare step %d: %s.", number, reason.rstrip("."))
    settings.tell("could not compare")
    return 2
