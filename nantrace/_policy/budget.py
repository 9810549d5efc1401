"""Defines a time budget for work that need not be done at every step."""

import time

_SHARE = 0.01  # of the run's time


class Budget:
    """A time budget. The work is due at first, and again after a hundred times as long as it took."""

    def __init__(self) -> None:
        self._due = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def spend(self, seconds: float) -> None:
        self._due = time.monotonic() + seconds / _SHARE
