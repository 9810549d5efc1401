"""What modules held before a step changed it: buffers, attributes, small containers and generators."""

import operator
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._rerun import SMALL, Rerun
from .._torch import private
from .._torch.containers import ATOMS
from .._torch.frames import runs_foreign_code
from .._torch.randomness import RandomState, source_of
from .._torch.tensors import PLAIN, is_packed, is_readable

_ABSENT: Any = object()
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_CONTAINERS = (list, dict, deque, set)
_MAX_ITEMS = 4096
_MAX_ATTRIBUTE_BYTES = 16 << 20  # a larger tensor is an activation that the module keeps for show
MAX_BUFFER_BYTES = 256 << 20  # of large buffers that are copied. Those beyond are checked, but cannot be put back.


class Saved(NamedTuple):
    """A tensor in one of a module's tables, and a copy of it."""

    table: Any
    name: str
    tensor: Tensor
    before: Tensor | None

    @property
    def key(self) -> tuple[int, str]:
        return id(self.table), self.name

    def restore(self, rerun: Rerun | None = None) -> None:
        """For good, or until the end of that rerun."""
        table, name, tensor, before = self
        if name in table and table[name] is not tensor:
            if rerun:
                rerun.put(table, name, tensor)
            else:
                table[name] = tensor
        if before is None:
            return
        if (tensor.shape, tensor.dtype, tensor.device) != (before.shape, before.dtype, before.device):
            tensor.data = before.clone()
        elif tensor.layout == torch.strided and not tensor.is_meta and not torch.equal(tensor, before):
            if rerun:
                rerun.keep(tensor)
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(before)


class ModuleState:
    """A model is saved when a part of it is first called."""

    def __init__(self) -> None:
        self.modules: dict[int, nn.Module] = {}
        self.parameters: list[Tensor] = []
        self.buffers: list[Saved] = []
        self.tensors: list[Saved] = []  # attributes that are no buffers
        self._attributes: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._generators: list[RandomState] = []

    def save(self, root: nn.Module) -> None:
        if id(root) in self.modules:
            return
        modules, pending = self.modules, [root]
        buffers: list[tuple[Any, str, Tensor]] = []
        tensors: list[tuple[Any, str, Tensor]] = []
        for module in pending:
            if module is None or id(module) in modules:
                continue
            modules[id(module)] = module
            pending += private.children_of(module).values()
            self.parameters += private.own_parameters(module).values()
            if table := private.buffers_of(module):
                buffers += [(table, name, buffer) for name, buffer in table.items() if type(buffer) in PLAIN]
            attributes = vars(module)
            for name in attributes.keys() - _OF_EVERY_MODULE:
                kind = type(value := attributes[name])
                if kind is Tensor:
                    tensors.append((attributes, name, value))
                elif kind not in _PLAIN_VALUES:
                    self._save_object(value, kind)
        self.buffers += _copies(buffers)
        self.tensors += _copies(each for each in tensors if _is_state(each[2]))

    def _save_object(self, value: Any, kind: type) -> None:
        if kind in _CONTAINERS:
            if len(value) <= _MAX_ITEMS:
                self._containers.append((value, value.copy()))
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
        for container, before in reversed(self._containers):
            if len(container) != len(before) or not all(map(operator.is_, _items(container), _items(before))):
                rerun.on_exit(_put_items, container, container.copy())
                _put_items(container, before)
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


def _items(container: Any) -> Iterable[Any]:
    return (*container, *container.values()) if isinstance(container, dict) else container


def _put_items(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, (dict, set)):
        container.update(items)
    else:
        container.extend(items)


def survey(roots: list[nn.Module]) -> tuple[int, bool]:
    """How many modules a call of these may call, and whether any has code other than torch's."""
    found = roots[:]
    for module in found:
        if module is not None:
            found += private.children_of(module).values()
    return len(found), any(module is not None and runs_foreign_code(module) for module in found)


def _is_state(tensor: Tensor) -> bool:
    plain = tensor.layout is torch.strided and not tensor.is_nested and not tensor.requires_grad
    return plain and tensor.numel() <= SMALL and is_readable(tensor)


def copies_of(modules: Iterable[nn.Module]) -> list[Saved]:
    """Of their own buffers."""
    tables = map(private.buffers_of, modules)
    return _copies((table, name, each) for table in tables for name, each in table.items() if type(each) in PLAIN)


def _copies(found: Iterable[tuple[Any, str, Tensor]]) -> list[Saved]:
    """Small tensors are copied together. A large one of integers is a mask or a quantised weight, and is not."""
    small, large, room = [], [], MAX_BUFFER_BYTES
    for table, name, tensor in found:
        if tensor.layout is not torch.strided or is_packed(tensor.dtype):
            large.append(Saved(table, name, tensor, None))
        elif tensor.numel() <= SMALL:
            small.append((table, name, tensor))
        elif tensor.is_floating_point() and tensor.nbytes <= room and is_readable(tensor):
            room -= tensor.nbytes
            large.append(Saved(table, name, tensor, tensor.detach().clone()))
        else:
            large.append(Saved(table, name, tensor, None))
    tensors = [tensor for _, _, tensor in small]
    copies = list(map(torch.empty_like, tensors))
    if copies:
        with torch.no_grad():
            private.copy_all(copies, tensors)
    return [Saved(*place, copy) for place, copy in zip(small, copies)] + large
