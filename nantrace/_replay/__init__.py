"""Records a step's outline cheaply as the step runs, replays it if the step fails, and saves it for later."""

from .batch import Batch, batch_of, micro_batch_at
from .entries import Entry, Outside, Role, Slot, objects_in
from .layout import Place
from .loaders import hook_loaders
from .loading import replay
from .outline import ExpectedBackward, Outline
from .player import Player, Tensors
from .recorder import Recorder
from .saving import Archive, CallState, save_batch
from .state import ModelCopy, ModuleState, SmallCopies
from .step import OutlineStep
from .templates import tensors_within

__all__ = [
    "Archive",
    "Batch",
    "CallState",
    "Entry",
    "ExpectedBackward",
    "ModelCopy",
    "ModuleState",
    "Outline",
    "OutlineStep",
    "Outside",
    "Place",
    "Player",
    "Recorder",
    "Role",
    "Slot",
    "SmallCopies",
    "Tensors",
    "batch_of",
    "hook_loaders",
    "micro_batch_at",
    "objects_in",
    "replay",
    "save_batch",
    "tensors_within",
]
