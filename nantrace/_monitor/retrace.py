"""Finds the line at which an optimizer's code made an inf or NaN, by running its step again under a trace.

The starting weights and state are gone. Finite values replace the corrupted ones, so this shows only a fault that the
gradients cause, such as a division by their norm or an overflow of their square.
"""

from typing import Any

from .._data.failures import Attempt
from .._data.incident import Traced
from .._measure import non_finite
from .._rerun import Rerun
from .._torch import private
from .._torch.model import Model, gradient_of, state_of, weights_of
from .diagnosis import replay_lock
from .pending import harm_of_a_traced_update
from .updaters import MAX_BACKUP_BYTES


def retrace_update(optimizer: Any, model: Model) -> Traced | None:
    """Reruns the update under a trace, and returns None unless it finds the failing op.

    Call it while the weights still have their gradients.
    """
    weights = weights_of(optimizer)
    gradients = list(map(gradient_of, weights))
    written = [*weights, *(tensor for _, _, tensor in state_of(optimizer))]
    if sum(each.numel() * each.element_size() for each in written) > MAX_BACKUP_BYTES:
        return None
    with Attempt(), replay_lock, Rerun(model, [optimizer], hosted=True) as rerun:
        for tensor in written:  # a kernel that bypasses the dispatcher may write them
            rerun.keep(tensor)
        with private.Quiet():
            for tensor in non_finite(written):
                tensor.nan_to_num_(1.0, 1.0, 1.0)
            for weight, gradient in zip(weights, gradients):
                rerun.set_gradient_aside(weight)
                weight.grad = None if gradient is None else gradient.clone()

        def step(capture: Any) -> None:
            capture.stored.before_step(optimizer)
            private.step_without_hooks(optimizer)
            capture.stored.after_step(optimizer)

        traced = harm_of_a_traced_update(rerun.trace(step).record)
        origin = None if traced is None else traced.origin
        return traced if origin is not None and origin.phase == "optimizer" and origin.op else None
    return None
