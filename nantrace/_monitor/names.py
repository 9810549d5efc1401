"""Chooses the names that a run's reports give to modules and weights."""

from collections.abc import Iterable

from torch import Tensor, nn

from .._replay import Entry, objects_in
from .._torch.finder import Finder
from .._torch.model import Model, ModelIndex, NamedRoots


class Names:
    """Names modules and weights. `model` is the model that the user passed, or else a Finder."""

    def __init__(self, model: Model | Finder) -> None:
        self.model = model

    def model_around(self, module: nn.Module) -> nn.Module:
        """Returns a quick guess at the model that a called module is a part of."""
        return self.model.model_around(module) if isinstance(self.model, Finder) else module

    def model_of(self, entries: list[Entry]) -> Model:
        """Returns the model that the entries call."""
        return self.model_with(objects_in(entries)) if isinstance(self.model, Finder) else self.model

    def model_with(self, parts: Iterable[object]) -> Model:
        """Returns the models that these modules and weights belong to."""
        if not isinstance(self.model, Finder):
            return self.model
        provisional = {self.model.name_for(root): root for root in self.model.roots_of(parts)}
        final = self.model.renamer()
        return NamedRoots({final(name): root for name, root in provisional.items()})

    def of_weight(self, weight: Tensor) -> tuple[str | None, str]:
        """Returns the name of the weight's module, and the weight's name in that module."""
        index = ModelIndex(self.model)
        if not isinstance(self.model, Finder):
            return index.owner_of(weight) or (None, "a weight")
        for root in self.model.roots_of([weight]):
            index.adopt(self.model.name_for(root), root)
        owner, name = index.owner_of(weight) or (None, "a weight")
        return owner and self.model.renamer()(owner), name
