"""One file for each question about an op. `rounds.py` says in what order they are asked."""

from .lineage import Lineage
from .ranges import take_in
from .rounds import examine

__all__ = ["Lineage", "examine", "take_in"]
