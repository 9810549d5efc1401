"""Finds from StepMetrics when and why a run began to go wrong. `docs/onset.md` explains the rules."""

from .history import History

__all__ = ["History"]
