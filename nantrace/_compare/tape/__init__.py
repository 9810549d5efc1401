"""Records a step as a list of ops that can be played again in fp32, with any part of its rounding restored."""

from .choices import Choice
from .ops import HALF, Memory, Op, Plan, Tape, View
from .player import Rounding, TapePlayer
from .recorder import TapeRecorder

__all__ = ["HALF", "Choice", "Memory", "Op", "Plan", "Rounding", "Tape", "TapePlayer", "TapeRecorder", "View"]
