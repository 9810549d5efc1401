"""The tracker behind `ops=False`."""

from .tracker import ModuleTracker

__all__ = ["ModuleTracker"]
