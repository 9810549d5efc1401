"""Draws the graphs and the charts as SVG."""

from .charts import draw_layers
from .graph import Picture
from .history import marks_of, report_timeline, run_timeline
from .peaks import RUN_RISKS, Peaks
from .sheets import Sheets
from .steps import span_text
from .svg import Drawing, note_picture, run_to_svg, to_svg
from .timeline import draw_timeline, link_to
from .view import Tree, riskiest

__all__ = [
    "RUN_RISKS",
    "Drawing",
    "Peaks",
    "Picture",
    "Sheets",
    "Tree",
    "draw_layers",
    "draw_timeline",
    "link_to",
    "marks_of",
    "note_picture",
    "report_timeline",
    "riskiest",
    "run_timeline",
    "run_to_svg",
    "span_text",
    "to_svg",
]
