"""The front door: `compare`, which measures a step against itself in fp32."""

from collections.abc import Callable
from typing import Any

import torch

from .._data.comparison import Comparison
from .._report import Report, report_of
from .._rerun import Refused, check_loss_function
from .._torch import private
from .._torch.model import Model, ModelIndex, active_scaler
from .._wording import describe, describe_comparison
from .inquiry import NO_MEMORY, Inquiry

__all__ = ["compare"]
_DISTRIBUTED = (
    "compare cannot run on a distributed model: {why}. "
    "Load the weights and the batch into one process, or pass ddp.module and a function that calls only that."
)


def compare(compute_loss: Callable[[], Any], model: Model, *, scaler: Any = None, optimizer: Any = None) -> Report:
    """Measure a half-precision step against the same step in fp32, and find the places whose rounding matters.

    Tensors, gradients, the scaler, the optimizer, the random state and the Python state within its reach are left as
    they were. A step with an inf or NaN gets the report that `trace` would give.

    Args:
        compute_loss: Takes no arguments, runs the forward pass under its own autocast if any, and returns the
            unscaled loss. It calls neither backward nor the optimizer.
        model: A module, or a dict of named modules.
        scaler: The run's `GradScaler`, whose scale the backward pass is given.
        optimizer: With it, updates that are too small for half-precision weights or state are found too.
    """
    check_loss_function(compute_loss, "compare")
    if ModelIndex(model).is_parallel():
        raise RuntimeError(_DISTRIBUTED.format(why="it is wrapped in DDP or FSDP"))
    optimizer = _innermost(optimizer)
    try:
        result = Inquiry(compute_loss, model, active_scaler(scaler), optimizer).run()
        return report_of(describe_comparison(result) if isinstance(result, Comparison) else describe(result))
    except Refused as refusal:
        raise RuntimeError(_DISTRIBUTED.format(why=refusal)) from None
    except (RuntimeError, MemoryError) as error:
        if not private.is_out_of_memory(error):
            raise
    # Raised out here, so that no traceback keeps the step's tensors alive.
    raise torch.OutOfMemoryError(f"The step could not be recorded: {NO_MEMORY}. The model is as it was.")


def _innermost(optimizer: Any) -> Any:
    """Accelerate's and Lightning's wrappers would also step the scaler."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer or None, but got {type(optimizer).__name__}.")
    return optimizer
