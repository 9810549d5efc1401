"""Defines the plain data that all other packages share. It imports no torch."""

__all__ = [
    "comparison",
    "debug",
    "diagnosis",
    "experiments",
    "failures",
    "findings",
    "formats",
    "health",
    "history",
    "incident",
    "kinds",
    "metrics",
    "ops",
    "record",
    "signals",
    "storage",
    "tally",
    "verdict",
    "version_1",
    "weak",
]
