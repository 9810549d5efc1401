"""Running a step again without changing anything, and the tools that are built on that."""

from .fix import Fix, find_fix
from .fp32 import keep_fp32
from .isolation import Refused, Rerun, in_rerun, loss_in
from .memory import Memory, Remembered
from .replay import replay
from .saving import Archive

__all__ = ["Archive", "Fix", "Memory", "Refused", "Remembered", "Rerun", "find_fix", "in_rerun", "keep_fp32"]
__all__ += ["loss_in", "replay"]
