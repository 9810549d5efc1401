"""The tracker behind `ops=True`: which value came from where, op by op."""

from .tracker import OpTracker

__all__ = ["OpTracker"]
