"""Implements `nantrace run`, which checks the training of a script that does not import nantrace."""

from .options import RunOptions
from .script import NoScript, run_script

__all__ = ["NoScript", "RunOptions", "block", "run_script"]  # `block` imports torch, so it is not imported here
