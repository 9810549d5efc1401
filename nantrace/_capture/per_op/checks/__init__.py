"""Holds one module for each check of an op. `examine.py` sets their order."""

from .examine import examine
from .lineage import Labels, Lineage
from .ranges import take_in

__all__ = ["Labels", "Lineage", "examine", "take_in"]
