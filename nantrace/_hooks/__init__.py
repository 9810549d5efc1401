"""Turns a script's calls of torch into events. `table.py` lists every patch that lasts for a run.

Importing the package does not import torch, because nantrace attaches before the script has done so.
"""

__all__ = ["calls", "compiler", "events", "script", "table", "updates", "warnings"]
