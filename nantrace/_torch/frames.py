"""Which code is torch's or ours. Its frames are left out of a stack, and it runs no kernel that we cannot see."""

import functools
import os
import runpy
from pathlib import Path
from typing import Any

import torch

from .private import has_children, is_customised

OURS = str(Path(__file__).parents[1]) + os.sep
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, OURS, "<frozen runpy>", runpy.__file__)
_DEMO = OURS + "_demo.py"  # plays the user


class _Hidden(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        hidden = self[file] = file.startswith(_LIBRARIES) and file != _DEMO
        return hidden


HIDDEN = _Hidden()  # by file; generated code is added as it is met


def runs_foreign_code(module: torch.nn.Module) -> bool:
    """Torch's own containers may be given a function, as a Transformer layer is its activation."""
    kind: Any = type(module)
    return _is_foreign(kind) or is_customised(module) or (kind is not torch.nn.Sequential and has_children(module))


@functools.lru_cache(maxsize=1024)
def _is_foreign(kind: Any) -> bool:
    return any(base.__module__.partition(".")[0] not in ("torch", "builtins") for base in kind.__mro__)
