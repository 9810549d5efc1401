"""A step's outline: written down almost for free as the step runs, and played again if it goes wrong."""

from .batch import Batch, batch_of, micro_batch_at
from .entries import Entry, Outside, Role, objects_in
from .outline import ExpectedBackward, Outline
from .player import Player, Tensors, UpdateReached
from .recorder import Recorder
from .step import OutlineStep
from .templates import tensors_within
from .units import (
    follow_compiled_functions,
    follow_module_calls,
    follow_new_threads,
    follow_units,
    leave_out,
    recorder_between_units,
    this_thread,
)

__all__ = [
    "Batch",
    "Entry",
    "ExpectedBackward",
    "Outline",
    "OutlineStep",
    "Outside",
    "Player",
    "Recorder",
    "Role",
    "Tensors",
    "UpdateReached",
    "batch_of",
    "follow_compiled_functions",
    "follow_module_calls",
    "follow_new_threads",
    "follow_units",
    "leave_out",
    "micro_batch_at",
    "objects_in",
    "recorder_between_units",
    "tensors_within",
    "this_thread",
]
