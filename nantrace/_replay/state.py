"""What modules held before a step changed it: buffers, attributes, small containers and generators."""

from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from .._rerun import SMALL, Contents, Rerun, Saved, copy_tensors
from .._torch import private
from .._torch.containers import ATOMS
from .._torch.frames import runs_foreign_code
from .._torch.randomness import RandomState, source_of
from .._torch.tensors import PLAIN, is_readable

_ABSENT: Any = object()
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_CONTAINERS = (list, dict, deque, set)
_MAX_ITEMS = 4096
_MAX_ATTRIBUTE_BYTES = 16 << 20  # a larger tensor is an activation that the module keeps for show


class ModuleState:
    """A model is saved when a part of it is first called."""

    def __init__(self) -> None:
        self.modules: dict[int, nn.Module] = {}
        self.roots: list[nn.Module] = []
        self.parameters: list[Tensor] = []
        self.buffers: list[Saved] = []  # and frozen parameters, in which some libraries keep running statistics
        self.tensors: list[Saved] = []  # attributes that are no buffers
        self._attributes: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}
        self._containers: list[Contents] = []
        self._generators: list[RandomState] = []

    def save(self, root: nn.Module) -> None:
        if id(root) in self.modules:
            return
        self.roots.append(root)
        modules, pending = self.modules, [root]
        buffers: list[tuple[Any, str, Tensor]] = []
        frozen: list[tuple[Any, str, Tensor]] = []
        tensors: list[tuple[Any, str, Tensor]] = []
        unsaved: set[tuple[int, str]] = set()
        for module in pending:
            if module is None or id(module) in modules:
                continue
            modules[id(module)] = module
            pending += private.children_of(module).values()
            weights = private.parameters_of(module)
            self.parameters += weights.values()
            frozen += [(weights, name, weight) for name, weight in weights.items() if _is_frozen_state(weight)]
            if table := private.buffers_of(module):
                buffers += [(table, name, buffer) for name, buffer in table.items() if type(buffer) in PLAIN]
                unsaved.update((id(table), name) for name in private.unsaved_buffers_of(module))
            attributes = vars(module)
            for name in attributes.keys() - _OF_EVERY_MODULE:
                kind = type(value := attributes[name])
                if kind is Tensor:
                    tensors.append((attributes, name, value))
                elif kind not in _PLAIN_VALUES:
                    self._save_object(value, kind)
        # A library that shards parameters swaps them as it goes, and must not be given back an earlier one.
        if frozen and not any(
            isinstance(each, (*private.sharded_types(), *private.engine_types())) for each in pending
        ):
            buffers += frozen
        self.buffers += [each._replace(is_in_state_dict=each.key not in unsaved) for each in copy_tensors(buffers)]
        self.tensors += copy_tensors(each for each in tensors if _is_state(each[2]))

    def _save_object(self, value: Any, kind: type) -> None:
        if kind in _CONTAINERS:
            if len(value) <= _MAX_ITEMS:
                self._containers.append(Contents(value, kind))
        elif kind not in _no_generators:
            if (source := source_of(value)) is None:
                _no_generators.add(kind)
            else:
                self._generators.append(RandomState({"": source}))

    def before_setting(self, module: nn.Module, name: str) -> None:
        value = vars(module).get(name, _ABSENT)
        if not (type(value) is Tensor and value.layout is torch.strided and value.nbytes > _MAX_ATTRIBUTE_BYTES):
            self._attributes.setdefault((id(module), name), (vars(module), value))

    def restore(self, rerun: Rerun) -> None:
        """Until the end of that rerun."""
        for (_, name), (attributes, value) in self._attributes.items():
            rerun.on_exit(_put_attribute, attributes, name, attributes.get(name, _ABSENT))
            _put_attribute(attributes, name, value)
        for before in reversed(self._containers):
            rerun.on_exit(Contents(before.container, before.base).restore)
            before.restore()
        for generator in reversed(self._generators):
            rerun.on_exit(RandomState(generator.sources).restore)
            generator.restore()
        for saved in reversed([*self.buffers, *self.tensors]):
            saved.restore(rerun)


_PLAIN_VALUES = frozenset({*ATOMS, tuple})
_no_generators: set[type] = set()


def _put_attribute(attributes: dict[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        attributes.pop(name, None)
    else:
        attributes[name] = value


def survey(roots: list[nn.Module]) -> tuple[int, bool]:
    """How many modules a call of these may call, and whether any has code other than torch's."""
    found = roots[:]
    for module in found:
        if module is not None:
            found += private.children_of(module).values()
    return len(found), any(module is not None and runs_foreign_code(module) for module in found)


def _is_frozen_state(weight: Tensor | None) -> bool:
    return type(weight) is nn.Parameter and _is_state(weight) and weight.is_floating_point()


def _is_state(tensor: Tensor) -> bool:
    plain = tensor.layout is torch.strided and not tensor.is_nested and not tensor.requires_grad
    return plain and tensor.numel() <= SMALL and is_readable(tensor)
