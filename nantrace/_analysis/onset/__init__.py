"""When did a run begin to go wrong, and why? StepMetrics in, Trouble out. `docs/onset.md` gives the reasons."""

from .history import History

__all__ = ["History"]
