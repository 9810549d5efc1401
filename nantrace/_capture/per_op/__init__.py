"""Implements the tracker for `ops=True`, which finds where each value came from, op by op."""

from .tracker import OpTracker

__all__ = ["OpTracker"]
