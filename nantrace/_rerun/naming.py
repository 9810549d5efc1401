"""The names under which a run's fix works when it is pasted after the line that builds the model.

By the time that the step runs, a trainer may have wrapped that model, and put adapters around its layers.
"""

from torch import nn

from .._torch import private
from .._torch.model import Model, ModelIndex, NamedRoots, is_within
from .fp32 import find_module, inside_wrappers


def names_to_paste(model: Model, names: list[str]) -> dict[str, list[str]]:
    """By the variable that stands for their model: "model", or for a second one, its class's name in lower case."""
    if not isinstance(model, (nn.Module, NamedRoots)):
        return {"model": names}
    roots = model if isinstance(model, NamedRoots) else {"": model}
    found: dict[str, list[str]] = {}
    for name in names:
        key = max((key for key in roots if is_within(name, key)), key=len)
        found.setdefault(key, []).append(name.removeprefix(key).removeprefix("."))
    return {key.lower() or "model": _as_it_was_built(ModelIndex(roots[key]), own) for key, own in found.items()}


def _as_it_was_built(index: ModelIndex, names: list[str]) -> list[str]:
    names = list(dict.fromkeys(_without_adapter(index, name) for name in names))
    for inner in reversed(inside_wrappers(index)):
        if all(name.startswith(f"{inner}.") for name in names):
            short = [name.removeprefix(f"{inner}.") for name in names]
            if all(find_module(index, new) is index.modules[old] for new, old in zip(short, names)):
                return short
    return names


def _without_adapter(index: ModelIndex, name: str) -> str:
    """An adapter takes the place and the name of its layer, and shows that layer's weight as its own."""
    parent, weight = index.parents.get(name), private.parameters_of(index.modules[name]).get("weight")
    if parent and weight is not None and getattr(index.modules[parent], "weight", None) is weight:
        return parent
    return name
