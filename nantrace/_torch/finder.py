"""Finds the model that a called module belongs to, when the user has named none."""

import gc
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import nn

from .._data.weak import WeakMap, WeakSet
from . import private

_PROVISIONAL = re.compile("\0([0-9]+)\0([.]?)")


class _Root(NamedTuple):
    module: weakref.ref[nn.Module]
    kind: str
    size: int


class Finder:
    """Finds and names root models.

    Names are provisional until the end, when it is known which root keeps plain ones.
    """

    def __init__(self, is_told_of_all: bool = False) -> None:
        """Sets up the finder. Unless every module is passed to `add` when it is made, it searches the heap."""
        self._modules: WeakSet[nn.Module] = WeakSet()
        self._owners: WeakMap[nn.Module, weakref.ref[nn.Module]] = WeakMap()
        self._roots: dict[int, _Root] = {}
        self._wrapped: dict[int, tuple[int, str]] = {}  # former roots: the root that holds each now, and where
        self._count, self._is_told_of_all, self._searched = 0, is_told_of_all, False

    def add(self, module: nn.Module) -> None:
        self._modules.add(module)

    def add_child(self, owner: nn.Module, child: nn.Module | None) -> None:
        self.add(owner)
        if child is not None and self._first_owner_of(child) is None:
            self._owners[child] = weakref.ref(owner)

    def _first_owner_of(self, module: nn.Module) -> nn.Module | None:
        owner = self._owners.get(module)
        return None if owner is None else owner()

    def model_around(self, module: nn.Module) -> nn.Module:
        """Returns a quick guess at the module's root, using the first owner that each module was given."""
        passed = {id(module)}
        while (owner := self._first_owner_of(module)) is not None and id(owner) not in passed:
            if not any(child is module for child in private.children_of(owner).values()):
                self._owners.discard(module)  # it has been replaced
                break
            passed.add(id(module := owner))
        return module

    def root_of(self, module: nn.Module) -> nn.Module:
        """Returns the module's outermost owner, which may never be called. Of several, it picks the largest."""
        # A module does not know its owners. The search is slow, so a loss that is built on the fly is spared it.
        if not self._searched or (module not in self._modules and _size(module) and not self._is_owned(module)):
            self._search()
        self.add(module)
        owners = defaultdict(list)
        for owner in self._modules.keys():
            for child in private.children_of(owner).values():
                owners[id(child)].append(owner)
        above = {id(module): module}
        pending = [module]
        while pending:
            new = {id(owner): owner for owner in owners[id(pending.pop())] if id(owner) not in above}
            above |= new
            pending += new.values()
        roots = [each for each in above.values() if not owners[id(each)]] or [module]
        return roots[0] if len(roots) == 1 else max(roots, key=_size)

    def owner_of(self, parameter: object) -> nn.Module | None:
        """Returns the module that owns a parameter.

        This serves where calls are not visible, as in a compiled function.
        """
        if not self._searched:
            self._search()
        modules = self._modules.keys()
        return next((m for m in modules if any(p is parameter for p in private.parameters_of(m).values())), None)

    def _search(self) -> None:
        self._searched = True
        if self._is_told_of_all:
            return
        for found in gc.get_objects():
            if issubclass(type(found), nn.Module) and private.is_built(found):
                self.add(found)

    def _is_owned(self, module: nn.Module) -> bool:
        return any(child is module for owner in self._modules.keys() for child in private.children_of(owner).values())

    def name_for(self, root: nn.Module) -> str:
        number = next((number for number, known in self._roots.items() if known.module() is root), None)
        if number is None:
            number = self._count = self._count + 1
            self._retire_roots_within(root, number)
            inner = next((each for each in root.modules() if not isinstance(each, private.wrapper_types())), root)
            self._roots[number] = _Root(weakref.ref(root), type(inner).__name__, _size(root))
        return f"\0{number}\0"

    def _retire_roots_within(self, root: nn.Module, number: int) -> None:
        paths = {id(module): path for path, module in root.named_modules()}
        for other, known in list(self._roots.items()):
            module = known.module()
            if id(module) in paths:
                self._wrapped[other] = (number, _without_wrappers(root, paths[id(module)]))
            if module is None or id(module) in paths:
                del self._roots[other]

    def roots_of(self, things: Iterable[object]) -> list[nn.Module]:
        """Returns the roots of the modules and weights among these objects."""
        roots: list[nn.Module] = []
        covered: set[int] = set()
        for each in things:
            if id(each) in covered or not isinstance(each, (nn.Module, nn.Parameter)):
                continue
            covered.add(id(each))
            module = each if isinstance(each, nn.Module) else self.owner_of(each)
            if module is not None:
                roots.append(root := self.root_of(module))
                covered.update(map(id, root.modules()), map(id, root.parameters()))
        return roots

    def renamer(self) -> Callable[[str], str]:
        """Returns a function that makes names final.

        The largest root keeps plain names, and others get a class prefix.
        """
        names: dict[int, str] = {}
        for number, root in sorted(self._roots.items(), key=lambda entry: -entry[1].size):
            candidates = ("", root.kind, *(f"{root.kind}_{n}" for n in range(2, len(names) + 2)))
            names[number] = next(name for name in candidates if name not in names.values())

        for number, (outer, path) in sorted(self._wrapped.items(), key=lambda entry: -entry[1][0]):
            if outer in names:
                names[number] = ".".join(filter(None, (names[outer], path)))

        def final(match: re.Match[str]) -> str:
            name = names[int(match[1])]
            return name and name + match[2]

        return lambda text: _PROVISIONAL.sub(final, text)


def _without_wrappers(root: nn.Module, path: str) -> str:
    kept, module = [], root
    for name in filter(None, path.split(".")):
        if not isinstance(module, private.wrapper_types()):
            kept.append(name)
        module = private.children_of(module)[name]
    return ".".join(kept)


def _size(module: nn.Module) -> int:
    return sum(1 if nn.parameter.is_lazy(weight) else max(weight.numel(), 1) for weight in module.parameters())
