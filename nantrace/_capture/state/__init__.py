"""Holds what the parts of a capture share: where the step is, and what has been gathered."""

from .context import Context, Leaving, Observation, Tracker, ValueTracker
from .log import BackwardPass, Exit, LayerLog, Log
from .sites import Call, Location

__all__ = [
    "BackwardPass",
    "Call",
    "Context",
    "Exit",
    "LayerLog",
    "Leaving",
    "Location",
    "Log",
    "Observation",
    "Tracker",
    "ValueTracker",
]
