"""One file for each library whose work bypasses the dispatcher. Each stands down if its private APIs differ."""

from .dynamo import Regions
from .inductor import Inductor
from .triton import follow_triton

__all__ = ["Inductor", "Regions", "follow_triton"]
