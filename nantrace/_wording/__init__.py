"""Turns findings into sentences. Every sentence of a report is here."""

from . import onset, rescue, run_warnings, runs
from .comparison import describe_comparison
from .fixes import describe_search
from .incident import describe_incident, replay_line
from .verdict import describe
from .warnings import warning_for

__all__ = [
    "describe",
    "describe_comparison",
    "describe_incident",
    "describe_search",
    "onset",
    "replay_line",
    "rescue",
    "run_warnings",
    "runs",
    "warning_for",
]
