"""The picture: what to fold, where to place it, and its SVG."""

from .svg import accent, to_svg
from .view import Tree, riskiest

__all__ = ["Tree", "accent", "riskiest", "to_svg"]
