"""The options of `watch` and of the callbacks, checked when they are given rather than hours into a run."""

from __future__ import annotations

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    directory: str | os.PathLike[str] | None
    on_failure: str
    sample_every: int | None
    snapshot: bool

    def __post_init__(self) -> None:
        if self.on_failure not in ("log", "raise"):
            raise ValueError(f"on_failure must be 'log' or 'raise', not {self.on_failure!r}.")
        if self.sample_every is not None and (type(self.sample_every) is not int or self.sample_every < 1):
            raise ValueError(f"sample_every must be a number of steps, 1 or more, or None; not {self.sample_every!r}.")
        if self.directory is not None and not isinstance(self.directory, (str, os.PathLike)):
            raise TypeError(f"directory must be a path or None, not {type(self.directory).__name__}.")
        if self.snapshot and self.directory is None:
            raise ValueError("snapshot=True needs somewhere to write. Pass directory= as well.")
