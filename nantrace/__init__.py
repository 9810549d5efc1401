"""Find where a PyTorch training step's inf or NaN was born, why, and what fixes it.

Importing this package does not import torch, so a saved report can be read on any machine.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from ._data.diagnosis import Edit, Fix, Layer, Onset, Origin, Range, StepWarning
from ._history import Run, load_run
from ._report import NonFiniteError, Report, load

if TYPE_CHECKING:
    from ._compare import compare
    from ._fix import find_fix
    from ._replay import replay
    from ._rerun import keep_fp32
    from ._run.block import run
    from ._trace import trace
    from ._watch import watch

__version__ = "0.3.0"
__all__ = ["Edit", "Fix", "Layer", "NonFiniteError", "Onset", "Origin", "Range", "Report", "Run", "StepWarning"]
__all__ += ["compare", "find_fix", "keep_fp32", "load", "load_run", "replay", "run", "trace", "watch"]

_NEED_TORCH = {"trace": "_trace", "watch": "_watch", "lightning": "", "transformers": ""}
_NEED_TORCH |= {"find_fix": "_fix", "keep_fp32": "_rerun", "replay": "_replay", "compare": "_compare"}
_NEED_TORCH |= {"run": "_run.block"}
# Where the first release's pickled reports look for their classes.
sys.modules[f"{__name__}._diagnosis"] = sys.modules[Origin.__module__]


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module 'nantrace' has no attribute {name!r}")
    # Under `nantrace run`, the import of torch imports our modules, which must not be half imported then.
    importlib.import_module("torch")
    module = importlib.import_module(f"{__name__}.{_NEED_TORCH[name] or name}")
    return getattr(module, name) if _NEED_TORCH[name] else module


def __dir__() -> list[str]:
    return list(__all__)
