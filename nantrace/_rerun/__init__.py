"""Running a step again without changing anything, and the tools that are built on that."""

from .fix import Fix, find_fix
from .fp32 import keep_fp32
from .isolation import Refused, Rerun, in_rerun, loss_in
from .memory import Memory, Remembered

__all__ = ["Fix", "Memory", "Refused", "Remembered", "Rerun", "find_fix", "in_rerun", "keep_fp32", "loss_in"]
