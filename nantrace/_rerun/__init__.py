"""Runs a step again without side effects, optionally with some modules in fp32."""

from .fp32 import find_module, inside_wrappers, is_kept_in_fp32, keep_fp32
from .isolation import SMALL, Rerun
from .reachable import PythonState, SavedContents, modules_within_reach
from .start import Modes, Saved, current_autocast, drawing_from
from .trial import FunctionStep, OutOfTime, Progress, Rerunnable, Results, Trial, loss_in, trial_of

__all__ = [
    "SMALL",
    "FunctionStep",
    "Modes",
    "OutOfTime",
    "Progress",
    "PythonState",
    "Rerun",
    "Rerunnable",
    "Results",
    "Saved",
    "SavedContents",
    "Trial",
    "current_autocast",
    "drawing_from",
    "find_module",
    "inside_wrappers",
    "is_kept_in_fp32",
    "keep_fp32",
    "loss_in",
    "modules_within_reach",
    "trial_of",
]
