"""Tracks the precision fixes of an unedited script: those from `--fix`, and those that this run has verified."""

import re

import torch
from torch import nn

from .._data.failures import Attempt
from .._fix import Remedy
from .._rerun import inside_wrappers, keep_fp32
from .._store import Fixes, Folder, write_fixes
from .._torch.model import Model, ModelIndex


class RunFixes:
    def __init__(self, given: Fixes, folder: Folder | None) -> None:
        self._given, self._folder = given, folder
        self.applied: list[str] = []
        self.proven: Fixes = {}
        self.is_saved = False  # the proven ones are in the folder

    @property
    def unmatched(self) -> list[str]:
        return [name for name in self._given if name not in self.applied]

    @property
    def gathered(self) -> Remedy | None:
        return Remedy(list(self.proven), None) if self.proven else None

    def apply_to(self, model: nn.Module) -> None:
        """Applies the fixes from `--fix` to the model. Call it before the model's first call."""
        if not self._given:
            return
        index = ModelIndex(model)
        found = {name: own for name, kind in self._given.items() if (own := _name_in(index, name, kind)) is not None}
        with torch.inference_mode(False):
            keep_fp32(model, found.values())
        self.applied += [name for name in found if name not in self.applied]

    def add_proven(self, names: list[str], model: Model) -> None:
        modules = ModelIndex(model).modules
        self.proven |= {name: type(modules[name]).__name__ for name in names if name in modules}
        if self._folder is not None and self.proven:
            with Attempt():
                write_fixes(self._folder.path, self._given | self.proven)
                self.is_saved = True


def _name_in(index: ModelIndex, name: str, kind: str | None) -> str | None:
    """Returns this model's name for a module that a fix names, or None.

    In a run with several models, the module names of all but the largest begin with the model's class name.
    """
    short = re.sub(rf"^{re.escape(type(index.modules['']).__name__)}(_\d+)?(\.|$)", "", name)
    for candidate in (name, short, *(f"{inner}.{short}" for inner in inside_wrappers(index))):
        if candidate in index.modules and kind in (None, type(index.modules[candidate]).__name__):
            return candidate
    return None
