"""Plain data that every other room shares. No torch."""

__all__ = [
    "comparison",
    "diagnosis",
    "failures",
    "findings",
    "folder",
    "formats",
    "kinds",
    "ops",
    "record",
    "storage",
    "verdict",
    "vitals",
    "version_1",
]
