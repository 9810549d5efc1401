"""Ranges, counts and other figures of tensors, taken on their device and fetched in batches."""

from .finite import is_finite, probe
from .meter import Meter, to_host
from .questions import Asking, Task, answer_all
from .reading import Reading, kind_masks, merge

__all__ = ["Asking", "Meter", "Reading", "Task", "answer_all", "is_finite", "kind_masks", "merge", "probe", "to_host"]
