"""When did a run begin to go wrong, and why? Vitals in, Trouble out. `docs/onset.md` gives the reasons."""

from .history import History

__all__ = ["History"]
