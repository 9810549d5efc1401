"""`nantrace run`: follows the training of a script that has never heard of nantrace."""

from .script import NoScript, run_script
from .settings import Settings

__all__ = ["NoScript", "Settings", "run_script"]
