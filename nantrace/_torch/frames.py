"""Which source files are torch's or ours, so that their frames are left out of a stack."""

import os
import runpy
from pathlib import Path

import torch

OURS = str(Path(__file__).parents[1]) + os.sep
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, OURS, "<frozen runpy>", runpy.__file__)
_DEMO = OURS + "_demo.py"  # plays the user


class _Hidden(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        hidden = self[file] = file.startswith(_LIBRARIES) and file != _DEMO
        return hidden


HIDDEN = _Hidden()  # by file; generated code is added as it is met
