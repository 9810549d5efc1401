"""Defines `find_fix`."""

from collections.abc import Callable
from typing import Any

from .._data.diagnosis import Fix
from .._data.failures import Refused
from .._data.findings import NoFix
from .._rerun import FunctionStep, Progress
from .._torch.model import Model, ModelIndex, active_scaler
from .._wording import describe_search
from .experiments import try_fixes
from .search import FixSearch

_DISTRIBUTED = (
    "find_fix cannot run on a distributed model: {why}. The ranks' searches would differ, and the job would hang. "
    "Load the weights and the batch into one process, or pass ddp.module and a function that calls only that."
)


def find_fix(compute_loss: Callable[[], Any], model: Model, *, scaler: Any = None) -> Fix:
    """Rerun `compute_loss()` and its backward pass to find the smallest change that makes the step finite.

    Tensors, gradients, the scaler, the random state and the Python state that it can reach are not changed.

    Args:
        compute_loss: Takes no arguments, runs the forward pass under its own autocast if any, and returns the
            unscaled loss. It calls neither backward nor the optimizer. For a model that is only served, it may
            return the outputs instead, as `lambda: model.generate(tokens)` does.
        model: A module, or a dict of named modules.
        scaler: The run's `GradScaler`, to compare its scale with the safe one.

    Returns:
        The modules to keep in fp32 and the loss scale to use; or for a bug, lines with an eps or a clamp added.
        Print it for the lines to paste.

    Raises:
        TypeError: `compute_loss` is not a function, or returns no tensor.
        ValueError: It never calls the model.
        RuntimeError: The model is distributed, or the function calls a collective.

    Example:
        >>> import nantrace, torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
        >>> _ = torch.nn.init.normal_(model[0].weight, std=1000)
        >>> batch = 1000 * torch.randn(8, 4)
        >>> def compute_loss():
        ...     with torch.autocast("cpu", torch.float16):
        ...         return model(batch)[:, 0].float().mean()
        >>> fix = nantrace.find_fix(compute_loss, model)
        >>> fix.fp32_modules, fix.verified
        (['0'], True)
    """
    step = FunctionStep(compute_loss, model, "find_fix")
    if ModelIndex(model).is_parallel():
        raise RuntimeError(_DISTRIBUTED.format(why="it is wrapped in DDP or FSDP"))
    scaler = active_scaler(scaler)
    search = FixSearch(step, scaler.get_scale() if scaler else None, Progress("nantrace.find_fix"))
    try:
        result = search.run()
        if isinstance(result, NoFix):
            return describe_search(result, try_fixes(step, search.progress, search.as_it_is()))
        return describe_search(result)
    except Refused as refusal:
        raise RuntimeError(_DISTRIBUTED.format(why=refusal)) from None
