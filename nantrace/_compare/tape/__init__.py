"""A step as a list of ops that can be played again in fp32, with any part of its rounding put back."""

from .choices import Choice
from .ops import HALF, Op, Plan, Slot, Tape, Window
from .player import Player, Rounding
from .recorder import Recorder

__all__ = ["HALF", "Choice", "Op", "Plan", "Player", "Recorder", "Rounding", "Slot", "Tape", "Window"]
