"""Defines `compare`, which measures a step against the same step in fp32."""

from collections.abc import Callable
from typing import Any

import torch

from .._data.comparison import Comparison
from .._data.diagnosis import Diagnosis
from .._data.failures import Refused, is_out_of_memory
from .._report import Report, report_of
from .._rerun import FunctionStep, Rerunnable
from .._torch.model import Model, ModelIndex, active_scaler
from .._wording import describe, describe_comparison
from .inquiry import NO_MEMORY, Inquiry
from .updates import lost_updates

__all__ = ["compare", "compare_step", "lost_updates"]
_DISTRIBUTED = (
    "compare cannot run on a distributed model: {why}. "
    "Load the weights and the batch into one process, or pass ddp.module and a function that calls only that."
)


def compare(compute_loss: Callable[[], Any], model: Model, *, scaler: Any = None, optimizer: Any = None) -> Report:
    """Measure a half-precision step against the same step in fp32, and find the places whose rounding matters.

    Tensors, gradients, the scaler, the optimizer, the random state and the Python state that it can reach are not
    changed. A step with an inf or NaN gets the report that `trace` would give.

    Args:
        compute_loss: Takes no arguments, runs the forward pass under its own autocast if any, and returns the
            unscaled loss. It calls neither backward nor the optimizer. For a model that is only served, it may
            return the outputs instead, and those are measured in place of the gradient.
        model: A module, or a dict of named modules.
        scaler: The run's `GradScaler`, whose scale the backward pass is given.
        optimizer: If given, `compare` also finds updates that are too small for half-precision weights or state.

    Returns:
        A report with the gradient's `error`. Its status is "imprecise" if rounding does harm, and then `origin` says
        where, and `fix` holds a fix if a rerun has verified one.

    Raises:
        TypeError: `compute_loss` is not a function or returns no tensor, or `optimizer` is not an optimizer.
        ValueError: It never calls the model, or returns a loss that gives no parameter a gradient.
        RuntimeError: The model is distributed, or the function calls a collective.
        torch.OutOfMemoryError: The step could not be recorded.

    Example:
        >>> import nantrace, torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16))
        >>> _ = torch.nn.init.constant_(model[0].bias, 256.0)  # bf16 has no digits left for the signal
        >>> batch = torch.randn(32, 16)
        >>> def compute_loss():
        ...     with torch.autocast("cpu", torch.bfloat16):
        ...         return (model(batch) - batch).square().mean()
        >>> report = nantrace.compare(compute_loss, model)
        >>> report.status, report.origin.module
        ('imprecise', '0')
    """
    step = FunctionStep(compute_loss, model, "compare")
    if ModelIndex(model).is_parallel():
        raise RuntimeError(_DISTRIBUTED.format(why="it is wrapped in DDP or FSDP"))
    return report_of(compare_step(step, active_scaler(scaler), _innermost(optimizer)))


def compare_step(step: Rerunnable, scaler: Any, optimizer: Any) -> Diagnosis:
    try:
        result = Inquiry(step, scaler, optimizer).run()
        return describe_comparison(result) if isinstance(result, Comparison) else describe(result)
    except Refused as refusal:
        raise RuntimeError(_DISTRIBUTED.format(why=refusal)) from None
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    # Raised out here, so that no traceback keeps the step's tensors alive.
    raise torch.OutOfMemoryError(f"The step could not be recorded: {NO_MEMORY}. The model is as it was.")


def _innermost(optimizer: Any) -> Any:
    """Returns the optimizer inside Accelerate's and Lightning's wrappers, which would also step the scaler."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer or None, but got {type(optimizer).__name__}.")
    return optimizer
