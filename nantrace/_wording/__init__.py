"""Findings in, sentences out. Every sentence of a report is here."""

from . import onset, remarks, rescue, runs
from .comparison import describe_comparison
from .fixes import describe_search, describe_search_in_a_run
from .verdict import describe
from .warnings import warning_for

__all__ = [
    "describe",
    "describe_comparison",
    "describe_search",
    "describe_search_in_a_run",
    "onset",
    "remarks",
    "rescue",
    "runs",
    "warning_for",
]
