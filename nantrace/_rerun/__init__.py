"""Running a step again without changing anything, and the tools that are built on that."""

from .fix import find_fix
from .fp32 import keep_fp32
from .isolation import Refused, Rerun, check_loss_function, in_rerun, loss_in, single_loss
from .memory import Memory, Remembered
from .replay import replay
from .saving import Archive

__all__ = ["Archive", "Memory", "Refused", "Remembered", "Rerun", "check_loss_function", "find_fix", "in_rerun"]
__all__ += ["keep_fp32", "loss_in", "replay", "single_loss"]
