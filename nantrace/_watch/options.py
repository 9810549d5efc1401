"""Defines the options of `watch` and the callbacks."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass

from .._report import Report

logger = logging.getLogger("nantrace")
OnFailure = str | Callable[[Report], object]


@dataclass(frozen=True)
class Options:
    """The options of `watch`. They are validated when they are given, rather than hours into a run."""

    directory: str | os.PathLike[str] | None
    on_failure: OnFailure
    sample_every: int | None
    snapshot: bool | str

    def __post_init__(self) -> None:
        if self.on_failure not in ("log", "raise", "skip", "rescue") and not callable(self.on_failure):
            raise ValueError(
                f"on_failure must be 'log', 'raise', 'skip', 'rescue' or a function, not {self.on_failure!r}."
            )
        if isinstance(self.snapshot, str) and self.snapshot != "trainable":
            raise ValueError(f"snapshot must be True, False or 'trainable', not {self.snapshot!r}.")
        if self.sample_every is not None and (type(self.sample_every) is not int or self.sample_every < 1):
            raise ValueError(f"sample_every must be a number of steps, 1 or more, or None; not {self.sample_every!r}.")
        if self.directory is not None and not isinstance(self.directory, (str, os.PathLike)):
            raise TypeError(f"directory must be a path or None, not {type(self.directory).__name__}.")
        if self.snapshot and self.directory is None:
            raise ValueError("A snapshot needs somewhere to write. Pass directory= as well.")
