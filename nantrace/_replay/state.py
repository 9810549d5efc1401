"""Saves what modules held before a step changed it: buffers, attributes, small containers and generators."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .._rerun import SMALL, Rerun, Saved, SavedContents
from .._torch import private
from .._torch.randomness import RandomState, source_of
from .._torch.tensors import is_readable
from .large_state import LargeState
from .layout import CONTAINERS, Layout, Layouts, Place, can_be_copied

_ABSENT: Any = object()
_MAX_ITEMS = 4096
_MAX_ATTRIBUTE_BYTES = 16 << 20  # a larger tensor is an activation that the module keeps for show


class SmallCopies:
    """Copies of many small tensors, made with one kernel for each dtype and device. Make it under `Quiet`."""

    def __init__(self, places: list[Place]) -> None:
        self._groups: dict[tuple[torch.dtype, torch.device], list[tuple[Place, Tensor, torch.Size]]] = {}
        for place in places:
            tensor = place.tensor
            if can_be_copied(tensor) and not tensor.requires_grad and (is_readable(tensor) or not tensor.numel()):
                self._groups.setdefault((tensor.dtype, tensor.device), []).append((place, tensor, tensor.shape))
        self._flat = [_joined([tensor for _, tensor, _ in group]) for group in self._groups.values()]

    def floats(self) -> list[Place]:
        return [each[0] for (dtype, _), group in self._groups.items() if dtype.is_floating_point for each in group]

    @cached_property
    def saved(self) -> list[Saved]:
        found = []
        with private.Quiet():
            for group, flat in zip(self._groups.values(), self._flat):
                for (place, tensor, shape), part in zip(group, flat.split([shape.numel() for _, _, shape in group])):
                    found.append(Saved(place.table, place.name, tensor, part.view(shape), place.is_in_state_dict))
        return found


def _joined(tensors: list[Tensor]) -> Tensor:
    return private.flatten(tensors) if len(tensors) > 1 else tensors[0].flatten().clone()


class ModelCopy:
    """One model's buffers and frozen parameters, as they were when it was first called in a segment."""

    def __init__(self, layout: Layout, large: LargeState | None) -> None:
        self.root, self.large = layout.root, large
        self.small = SmallCopies(layout.small)
        self.rewritten = [] if large is None else large.begin_step(layout.large)

    def floats(self, everything: bool) -> list[Place]:
        """Returns the places that are checked with this step."""
        return self.small.floats() + ([] if self.large is None else self.large.to_check(everything))

    def saved(self) -> list[Saved]:
        return [*self.small.saved, *self.rewritten, *([] if self.large is None else self.large.not_copied())]


class ModuleState:
    """The saved state of modules. A model is saved when a part of it is first called."""

    def __init__(self, layouts: Layouts) -> None:
        self._all_layouts = layouts
        self.layouts: list[Layout] = []
        self.modules: dict[int, nn.Module] = {}
        self.copies: list[ModelCopy] = []
        self._tensors: list[SmallCopies] = []  # attributes that are no buffers
        self._attributes: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}
        self._containers: list[SavedContents] = []
        self._generators: list[RandomState] = []

    @property
    def roots(self) -> list[nn.Module]:
        return [layout.root for layout in self.layouts]

    @property
    def buffers(self) -> list[Saved]:
        return [saved for copy in self.copies for saved in copy.saved()]

    @property
    def tensors(self) -> list[Saved]:
        return [saved for copies in self._tensors for saved in copies.saved]

    def parameters(self) -> list[Tensor]:
        tables = (table for layout in self.layouts for table in layout.parameter_tables)
        return [weight for table in tables for weight in table.values() if weight is not None]

    def save(self, root: nn.Module) -> Layout:
        if id(root) in self.modules:
            return next(layout for layout in self.layouts if id(root) in layout.modules)
        layout = self._all_layouts.of(root)
        self.layouts.append(layout)
        self.modules.update(layout.modules)
        if layout.small or layout.large or layout.attributes:
            with private.Quiet():
                large = self._all_layouts.large_state.setdefault(id(root), LargeState()) if layout.large else None
                self.copies.append(ModelCopy(layout, large))
                self._save_attributes(layout)
        return layout

    def _save_attributes(self, layout: Layout) -> None:
        tensors = []
        for (_, name), attributes in list(layout.attributes.items()):
            value: Any = attributes.get(name)
            kind = type(value)
            if kind is Tensor:
                if can_be_copied(value) and value.numel() <= SMALL:
                    tensors.append(Place(attributes, name, False))
            elif kind in CONTAINERS:
                if len(value) <= _MAX_ITEMS:
                    self._containers.append(SavedContents(value, kind))
            elif (source := source_of(value)) is not None:
                self._generators.append(RandomState({"": source}))
        if tensors:
            self._tensors.append(SmallCopies(tensors))

    def before_setting(self, module: nn.Module, name: str) -> None:
        value = vars(module).get(name, _ABSENT)
        if not (type(value) is Tensor and value.layout is torch.strided and value.nbytes > _MAX_ATTRIBUTE_BYTES):
            self._attributes.setdefault((id(module), name), (vars(module), value))

    def restore(self, rerun: Rerun) -> None:
        """Restores the saved state until the end of the rerun."""
        for (_, name), (attributes, value) in self._attributes.items():
            rerun.on_exit(_put_attribute, attributes, name, attributes.get(name, _ABSENT))
            _put_attribute(attributes, name, value)
        for before in reversed(self._containers):
            rerun.on_exit(SavedContents(before.container, before.base).restore)
            before.restore()
        for generator in reversed(self._generators):
            rerun.on_exit(RandomState(generator.sources).restore)
            generator.restore()
        for saved in reversed([*self.buffers, *self.tensors]):
            saved.restore(rerun)


def _put_attribute(attributes: dict[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        attributes.pop(name, None)
    else:
        attributes[name] = value
