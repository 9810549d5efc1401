"""One file for each question about an op. `examine.py` says in what order they are asked."""

from .examine import examine
from .lineage import Labels, Lineage
from .ranges import take_in

__all__ = ["Labels", "Lineage", "examine", "take_in"]
