"""Finds the module names that make a run's fix work when it is pasted after the line that builds the model.

By the time that the step runs, a trainer may have wrapped that model, and put adapters around its layers.
"""

import sys
import traceback
from types import FrameType

from torch import nn

from .._data.formats import is_library
from .._rerun import find_module, inside_wrappers
from .._torch import private
from .._torch.frames import HIDDEN
from .._torch.model import Model, ModelIndex, NamedRoots, is_within


def names_to_paste(model: Model, names: list[str]) -> dict[str, list[str]]:
    """Groups the names by the script's variable for their model. Call it while the script's frames are on the stack."""
    if not isinstance(model, (nn.Module, NamedRoots)):
        return {"model": names}
    roots = model if isinstance(model, NamedRoots) else {"": model}
    by_root: dict[str, list[str]] = {}
    for name in names:
        key = max((key for key in roots if is_within(name, key)), key=len)
        by_root.setdefault(key, []).append(name.removeprefix(key).removeprefix("."))
    pasted = {}
    for key, own in by_root.items():
        built, short = _as_it_was_built(ModelIndex(roots[key]), own)
        # Of several models, a guess of `model` could be pasted and widen the wrong one.
        unnamed = "model" if len(roots) == 1 else f"your_{(key or type(built).__name__).lower()}"
        pasted[_variable_for(built) or _variable_for(roots[key]) or unnamed] = short
    return pasted


def _variable_for(module: nn.Module) -> str | None:
    """Returns the module's variable in the outermost frame that has one, because a model is built there."""
    for frame, _ in reversed(list(traceback.walk_stack(sys._getframe()))):
        if HIDDEN[frame.f_code.co_filename] or is_library(frame.f_code.co_filename):
            continue
        found = [name for name, value in _variables_of(frame).items() if value is module and name != "self"]
        if found:
            return "model" if "model" in found else found[0]
    return None


def _variables_of(frame: FrameType) -> dict[str, object]:
    """Returns the frame's variables, except those such as a notebook's `_` and `_7`."""
    variables = {name: value for name, value in {**frame.f_globals, **frame.f_locals}.items() if name[:1] != "_"}
    attributes = getattr(variables.get("self"), "__dict__", {})
    return variables | {f"self.{name}": value for name, value in attributes.items()}


def _as_it_was_built(index: ModelIndex, names: list[str]) -> tuple[nn.Module, list[str]]:
    """Returns the model inside any wrappers, and the names in it."""
    names = list(dict.fromkeys(_without_adapter(index, name) for name in names))
    for inner in reversed(inside_wrappers(index)):
        if all(name.startswith(f"{inner}.") for name in names):
            short = [name.removeprefix(f"{inner}.") for name in names]
            if all(find_module(index, new) is index.modules[old] for new, old in zip(short, names)):
                return index.modules[inner], short
    return index.modules[""], names


def _without_adapter(index: ModelIndex, name: str) -> str:
    """Returns the name of the adapter around a layer, or else the layer's name.

    An adapter takes the place and the name of its layer, and shows that layer's weight as its own.
    """
    parent, weight = index.parents.get(name), private.parameters_of(index.modules[name]).get("weight")
    if parent and weight is not None and getattr(index.modules[parent], "weight", None) is weight:
        return parent
    return name
