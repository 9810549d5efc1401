"""Measures ranges, counts and other statistics of tensors on their device, and fetches them in batches."""

from .finite import is_finite, non_finite, probe, seconds_to_read
from .kernels import count_true, kind_masks
from .meter import Meter
from .questions import Asking, Task, answer_all
from .reading import Reading, merge
from .tally import Tallier
from .transfer import FetchQueue, Streams, to_host

__all__ = ["Asking", "FetchQueue", "Meter", "Reading", "Streams", "Tallier", "Task", "answer_all"]
__all__ += ["count_true", "is_finite", "kind_masks", "merge", "non_finite", "probe", "to_host"]
__all__ += ["seconds_to_read"]
