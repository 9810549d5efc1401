"""Findings in, sentences out. Every sentence of a report is here."""

from . import runs
from .comparison import describe_comparison
from .fixes import describe_search
from .verdict import describe
from .warnings import warning_for

__all__ = ["describe", "describe_comparison", "describe_search", "runs", "warning_for"]
