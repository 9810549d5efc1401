"""Defines `watch`, which checks each step of a run and explains a bad one."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from .._data.diagnosis import StepWarning
from .._report import Report
from .._torch.model import Model
from .callback import WatchCallback
from .options import OnFailure, Options
from .watcher import Watcher

__all__ = ["WatchCallback", "watch"]


def watch(
    compute_loss: Callable[..., Any],
    model: Model,
    *,
    scaler: Any = None,
    directory: str | os.PathLike[str] | None = None,
    on_failure: OnFailure = "log",
    sample_every: int | None = None,
    snapshot: bool | str = False,
) -> Watched:
    """Wrap a run's forward-and-loss function, so that a bad step is replayed under the tracer and reported.

    Args:
        compute_loss: Runs the forward pass and returns the loss, alone or in a tuple or dict. It must get its batch
            through its arguments, and call neither backward nor the optimizer.
        model: A module, or a dict of named modules. Under DDP or FSDP2, the wrapped model.
        scaler: The run's `GradScaler`.
        directory: Where to write each report and its batch. With None, nothing is written.
        on_failure: "log" continues. "raise" raises NonFiniteError before the optimizer touches the weights. "skip"
            drops the step. "rescue" drops it too, and if an overflow recurs, applies its verified fix to the model and
            the scaler for the rest of the run. Both give up and raise after 32 lost steps in a row. A function is
            called with each new report, and the run continues.
        sample_every: Measure the layers' ranges every N steps, and warn if one grows towards fp16's limit.
        snapshot: Also write what `replay` needs. "trainable" omits frozen weights.

    Returns:
        A function to call in place of `compute_loss`, with `reports`, `warnings` and `close()`.

    Raises:
        TypeError, ValueError: An argument is invalid. That is checked here, and not hours into the run.
        NonFiniteError: Later, from the training loop, as `on_failure` says.

    Example:
        >>> import nantrace, torch
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), 0.1)
        >>> compute_loss = nantrace.watch(lambda x: model(x.log()).mean(), model, on_failure="skip")
        >>> for batch in torch.ones(2, 4), -torch.ones(2, 4), torch.ones(2, 4):
        ...     optimizer.zero_grad()
        ...     compute_loss(batch).backward()
        ...     optimizer.step()
        >>> compute_loss.close()
        >>> [(report.step, report.origin.op) for report in compute_loss.reports]
        [(1, 'log')]
    """
    if not callable(compute_loss):
        raise TypeError(
            f"compute_loss must be a function, not a {type(compute_loss).__name__}. Pass the function itself, "
            "as in watch(compute_loss, model), and call the result in its place."
        )
    return Watched(Watcher(compute_loss, model, scaler, Options(directory, on_failure, sample_every, snapshot)))


class Watched:
    """The callable that `watch` returns. Call it in place of the function that it wraps."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        functools.update_wrapper(self, watcher.function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._watcher(*args, **kwargs)

    @property
    def reports(self) -> list[Report]:
        """Returns one report for each distinct origin so far."""
        return list(self._watcher.reports)

    @property
    def warnings(self) -> list[StepWarning]:
        """Layers that are climbing towards the limit, if `sample_every` was given."""
        return list(self._watcher.warnings)

    def close(self) -> None:
        """Checks what is still unchecked, and removes every hook. Later calls go straight to the function."""
        self._watcher.close()
