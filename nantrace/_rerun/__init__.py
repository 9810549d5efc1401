"""Running a step again without changing anything, and the tools that are built on that."""

from .autocast import autocast_as, current_autocast
from .fix import find_fix
from .fp32 import keep_fp32
from .isolation import SMALL, Refused, Rerun, check_loss_function, in_rerun, is_any_rerun_running, loss_in, single_loss
from .reachable import PythonState, modules_within_reach
from .replay import replay
from .saving import Archive, CallState, save_batch

__all__ = [
    "SMALL",
    "Archive",
    "CallState",
    "PythonState",
    "Refused",
    "Rerun",
    "autocast_as",
    "check_loss_function",
    "current_autocast",
    "find_fix",
    "in_rerun",
    "is_any_rerun_running",
    "keep_fp32",
    "loss_in",
    "modules_within_reach",
    "replay",
    "save_batch",
    "single_loss",
]
