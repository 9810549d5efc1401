"""Find where a PyTorch training step's inf or NaN was born, why, and what fixes it.

Importing this package does not import torch, so a saved report can be read on any machine.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ._diagnosis import Layer, Origin, Range, StepWarning
from ._report import Report, load

if TYPE_CHECKING:
    from ._fix import Fix, find_fix
    from ._fp32 import keep_fp32
    from ._trace import trace
    from ._watch import NonFiniteError, watch

__version__ = "0.1.0"
__all__ = [
    "Fix",
    "Layer",
    "NonFiniteError",
    "Origin",
    "Range",
    "Report",
    "StepWarning",
    "find_fix",
    "keep_fp32",
    "load",
    "trace",
    "watch",
]

_NEED_TORCH = {
    "trace": "_trace",
    "find_fix": "_fix",
    "Fix": "_fix",
    "keep_fp32": "_fp32",
    "watch": "_watch",
    "NonFiniteError": "_watch",
    "lightning": None,
    "transformers": None,
}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module 'nantrace' has no attribute {name!r}")
    home = _NEED_TORCH[name]
    module = importlib.import_module(f"{__name__}.{home or name}")
    return getattr(module, name) if home else module


def __dir__() -> list[str]:
    return list(__all__)
