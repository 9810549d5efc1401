"""What the parts of a capture share: where the step is, and what has been gathered."""

from .context import Context, Observation, Tracker
from .log import BackwardPass, LayerLog, Log
from .sites import Call, Spot

__all__ = ["BackwardPass", "Call", "Context", "LayerLog", "Log", "Observation", "Spot", "Tracker"]
