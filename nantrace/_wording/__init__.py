"""Findings in, sentences out. Every sentence of a report is here."""

from .fixes import describe_fix, describe_no_fix
from .runs import (
    describe_optimizer_damage,
    from_another_rank,
    left_in_gradients,
    unexplained,
    with_line,
    with_replay_line,
)
from .verdict import describe
from .warnings import warning_for

__all__ = ["describe", "describe_fix", "describe_no_fix", "warning_for", "with_replay_line"]
__all__ += ["describe_optimizer_damage", "from_another_rank", "left_in_gradients", "unexplained", "with_line"]
