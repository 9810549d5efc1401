"""Drops a bad step, as if its batch had never come."""

from typing import Any

from .._rerun import Remembered
from .checker import Checker, Checkup

MAX_SKIPS = 16  # in a row


class Skipper:
    def __init__(self, checker: Checker) -> None:
        self.checker, self.in_a_row = checker, 0

    def is_needed(self, calls: list[Remembered], checkup: Checkup) -> bool:
        """Not for a bad loss that the user has already dropped."""
        if checkup.bad_gradients or checkup.bad_buffers:
            return True
        losses = [call.loss.float().mean() for call in calls if call.loss is not None and call.gradient is not None]
        return self.checker.is_bad(losses)

    def skip(self, calls: list[Remembered], optimizer: Any) -> bool:
        """False if it is time to give up. An optimizer does nothing to a parameter that has no gradient."""
        calls[0].restore_buffers()
        groups = getattr(optimizer, "param_groups", ())
        for parameter in (*self.checker.parameters, *(p for group in groups for p in group["params"])):
            parameter.grad = None
        self.in_a_row += 1
        return self.in_a_row < MAX_SKIPS
