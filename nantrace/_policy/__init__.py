"""Decides what to do about a checked step. It imports no torch, talks to no rank and writes no log."""

from .budget import Budget
from .policy import LONG_RUN, MAX_REPLAYS, Policy
from .rules import Action, Failure, Mode, Update, decide
from .schedule import FIRST_STEPS, TraceSchedule

__all__ = ["FIRST_STEPS", "LONG_RUN", "MAX_REPLAYS", "Action", "Failure", "Mode", "Policy", "TraceSchedule", "Update"]
__all__ += ["Budget", "decide"]
