"""A Diagnosis in; text, SVG or HTML out."""

from .html import to_html
from .notebook import to_mimebundle
from .picture import Drawing, to_svg
from .text import to_text

__all__ = ["Drawing", "to_html", "to_mimebundle", "to_svg", "to_text"]
