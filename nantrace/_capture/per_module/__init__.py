"""Implements the tracker for `ops=False`."""

from .tracker import ModuleTracker

__all__ = ["ModuleTracker"]
