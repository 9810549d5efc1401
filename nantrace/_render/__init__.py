"""A Diagnosis in; text, SVG or HTML out."""

from .html import to_html
from .notebook import to_mimebundle
from .picture import Drawing, to_svg
from .text import rows_as_text, to_text, verdict_rows, whole_text

__all__ = ["Drawing", "to_html", "to_mimebundle", "to_svg", "to_text", "rows_as_text", "verdict_rows", "whole_text"]
