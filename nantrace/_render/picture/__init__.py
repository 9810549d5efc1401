"""The pictures: what to fold, where to place it, and its SVG."""

from .charts import draw_layers
from .graph import Picture
from .history import draw_history
from .sheets import Sheets
from .svg import Drawing, to_svg
from .view import Tree, riskiest

__all__ = ["Drawing", "Picture", "Sheets", "Tree", "draw_history", "draw_layers", "riskiest", "to_svg"]
