"""Looks for NaN in a model that the script is about to save, whether or not it trains that model."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._data.diagnosis import Origin
from .._data.incident import BadWeights
from .._data.weak import WeakMap
from .._measure import non_finite
from .._torch import private
from .._torch.model import ModelIndex
from .updaters import with_nan


class _StateEntry(NamedTuple):
    path: str  # of the module
    module: nn.Module
    name: str
    tensor: Tensor


class _SuspectTensor(NamedTuple):
    module: weakref.ref[nn.Module]
    name: str
    evidence: BadWeights


class SavedModels:
    """Checks the models that are saved. A NaN counts only in a tensor that is known to have had none.

    A new model may simply not be loaded yet: libraries call `state_dict()` on uninitialized memory. So it is only a
    suspect, until a later check finds the NaN still there.
    """

    def __init__(self) -> None:
        self._known: WeakMap[nn.Module, frozenset[str]] = WeakMap()  # with the names that held a NaN from the start
        self._corrupted: dict[int, torch.Size] = {}  # by id, the weights that a run was stopped for
        self._suspects: list[_SuspectTensor] = []

    def after_a_healthy_step(self, models: list[nn.Module]) -> None:
        """Looks at each of the step's models that it has not seen before."""
        if self._corrupted:
            self._corrupted = {}
        for root in models:
            if root not in self._known:
                places = _places_in(root)
                self._remember(root, places, with_nan([place.tensor for place in places]))

    def _remember(self, root: nn.Module, places: list[_StateEntry], exempt: list[Tensor]) -> None:
        ids = set(map(id, exempt))
        for module in root.modules():
            self._known[module] = frozenset()
        for place in places:
            if id(place.tensor) in ids:
                self._known[place.module] = (self._known.get(place.module) or frozenset()) | {place.name}

    def mark_corrupted(self, weights: Iterable[Tensor]) -> None:
        self._corrupted = {id(weight): weight.shape for weight in weights}

    def forget(self, modules: Iterable[nn.Module]) -> None:
        """Forgets these modules, because their tensors are being replaced and may hold anything."""
        for module in modules:
            self._known.discard(module)
            self._suspects = [suspect for suspect in self._suspects if suspect.module() is not module]

    def check(self, root: nn.Module, has_trained: bool) -> BadWeights | None:
        """Returns the evidence, if the model has become corrupted."""
        places = [place for place in _places_in(root) if place.name not in (self._known.get(place.module) or ())]
        not_finite = non_finite([place.tensor for place in places])
        bad = set(map(id, with_nan(not_finite))) | (self._corrupted.keys() & map(id, not_finite))
        found = [place for place in places if id(place.tensor) in bad]
        if harmed := [place for place in found if place.module in self._known or id(place.tensor) in self._corrupted]:
            return _evidence(harmed, "", was_finite=True)
        if not found:
            for module in root.modules():
                self._known[module] = self._known.get(module) or frozenset()
        elif has_trained and not any(suspect.module() is found[0].module for suspect in self._suspects):
            evidence = _evidence(found, type(root).__name__, was_finite=False)
            self._suspects.append(_SuspectTensor(weakref.ref(found[0].module), found[0].name, evidence))
        return None

    def check_tensor(self, tensor: Tensor) -> BadWeights | None:
        """Checks one saved tensor. A script may save its weights, or copies of them, with no module around them."""
        if not self._corrupted or tensor.is_nested or tensor.shape not in self._corrupted.values():
            return None
        return (
            BadWeights(Origin("parameter", None, None, "unknown", "a tensor"), 1, True)
            if non_finite([tensor])
            else None
        )

    def confirmed_suspects(self) -> list[BadWeights]:
        """Returns those that were never filled in, and forgets them all."""
        suspects, self._suspects = self._suspects, []
        return [each.evidence for each in suspects if (module := each.module()) is None or _has_nan(module, each.name)]


def _has_nan(module: nn.Module, name: str) -> bool:
    tensor = getattr(module, name, None)
    return isinstance(tensor, Tensor) and bool(with_nan([tensor]))


def _places_in(root: nn.Module) -> list[_StateEntry]:
    """Returns the tensors that `state_dict()` lists, with their modules and names."""
    places = []
    for path, module in ModelIndex(root).modules.items():
        unsaved = private.unsaved_buffers_of(module)
        for name, tensor in (*private.parameters_of(module).items(), *private.buffers_of(module).items()):
            if tensor is not None and name not in unsaved and not nn.parameter.is_lazy(tensor):
                places.append(_StateEntry(path, module, name, tensor))
    return places


def _evidence(places: list[_StateEntry], prefix: str, was_finite: bool) -> BadWeights:
    path = ".".join(filter(None, (prefix, places[0].path)))
    return BadWeights(Origin("parameter", path, None, "unknown", places[0].name), len(places), was_finite)
