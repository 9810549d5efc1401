"""One file for each question about an op. `rounds.py` says in what order they are asked."""

from .lineage import Labels, Lineage
from .ranges import take_in
from .rounds import examine

__all__ = ["Labels", "Lineage", "examine", "take_in"]
