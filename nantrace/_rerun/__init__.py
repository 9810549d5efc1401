"""Running a step again without changing anything, and the tools that are built on that."""

from .fix import find_fix
from .fp32 import keep_fp32
from .isolation import SMALL, Refused, Rerun, in_rerun, is_any_rerun_running
from .naming import names_to_paste
from .reachable import Contents, PythonState, modules_within_reach
from .replay import replay
from .saving import Archive, CallState, save_batch
from .search import FixSearch, outermost, scaler_device
from .start import Modes, Saved, copies_of, copy_tensors, current_autocast, drawing_from
from .trial import FunctionStep, OutOfTime, Progress, Results, Step, Trial, loss_in, trial_of

__all__ = [
    "SMALL",
    "Archive",
    "CallState",
    "Contents",
    "FixSearch",
    "FunctionStep",
    "Modes",
    "OutOfTime",
    "Progress",
    "PythonState",
    "Refused",
    "Rerun",
    "Results",
    "Saved",
    "Step",
    "Trial",
    "copies_of",
    "copy_tensors",
    "current_autocast",
    "drawing_from",
    "find_fix",
    "in_rerun",
    "is_any_rerun_running",
    "keep_fp32",
    "loss_in",
    "modules_within_reach",
    "names_to_paste",
    "outermost",
    "replay",
    "save_batch",
    "scaler_device",
    "trial_of",
]
