"""Turns a report's `Diagnosis`, or the histories of a run, into text, SVG or HTML."""

from .html import to_html
from .notebook import run_to_mimebundle, to_mimebundle
from .picture import Drawing, run_to_svg, to_svg
from .run_page import run_to_html
from .text import rows_as_text, to_text, verdict_rows, whole_text

__all__ = [
    "Drawing",
    "rows_as_text",
    "run_to_html",
    "run_to_mimebundle",
    "run_to_svg",
    "to_html",
    "to_mimebundle",
    "to_svg",
    "to_text",
    "verdict_rows",
    "whole_text",
]
