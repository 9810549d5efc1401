"""Recomputes one op for the checks: in a wider dtype, on a slice, or by hand."""

from .attention import look_inside, mask_of
from .parts import OpPart, in_parts
from .relaunch import relaunch
from .wider import OperandChange, aligned, comparable, rerun, wider_dtypes

__all__ = [
    "OpPart",
    "OperandChange",
    "aligned",
    "comparable",
    "in_parts",
    "look_inside",
    "mask_of",
    "relaunch",
    "rerun",
    "wider_dtypes",
]
