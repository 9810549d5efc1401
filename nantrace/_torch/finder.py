"""Finds the model that a called module belongs to, when the user has named none."""

import gc
import re
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from . import private

_PROVISIONAL = re.compile("\0([0-9]+)\0([.]?)")


class _Root(NamedTuple):
    module: weakref.ref[nn.Module]
    kind: str
    size: int


class Finder:
    """Which root keeps plain names is known only at the end, so until then each goes by a provisional name."""

    def __init__(self) -> None:
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._roots: dict[int, _Root] = {}
        self._count, self._searched = 0, False

    def note(self, module: nn.Module) -> None:
        self._modules[id(module)] = module

    def root_of(self, module: nn.Module) -> nn.Module:
        """Its outermost owner, which may never be called; of several, the one with most parameters."""
        # A module does not know its owners. The search is slow, so a loss that is built on the fly is spared it.
        if not self._searched or (id(module) not in self._modules and _size(module) and not self._is_owned(module)):
            self._search()
        self.note(module)
        owners = defaultdict(list)
        for owner in list(self._modules.values()):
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
        """For a module whose call cannot be seen, as in a compiled function."""
        if not self._searched:
            self._search()
        modules = list(self._modules.values())
        return next((m for m in modules if any(p is parameter for p in private.parameters_of(m).values())), None)

    def _search(self) -> None:
        self._searched = True
        for found in gc.get_objects():
            if issubclass(type(found), nn.Module) and private.is_built(found):
                self.note(found)

    def _is_owned(self, module: nn.Module) -> bool:
        return any(
            child is module for owner in list(self._modules.values()) for child in private.children_of(owner).values()
        )

    def name_for(self, root: nn.Module) -> str:
        number = next((number for number, known in self._roots.items() if known.module() is root), None)
        if number is None:
            gone = {id(None), *map(id, root.modules())}
            self._roots = {number: known for number, known in self._roots.items() if id(known.module()) not in gone}
            inner = next((each for each in root.modules() if not isinstance(each, private.wrapper_types())), root)
            number = self._count = self._count + 1
            self._roots[number] = _Root(weakref.ref(root), type(inner).__name__, _size(root))
        return f"\0{number}\0"

    def known_roots(self) -> list[nn.Module]:
        return [root for known in self._roots.values() if known.size and (root := known.module()) is not None]

    def renamer(self) -> Callable[[str], str]:
        """The root with most parameters keeps plain names, and the others are prefixed with their class's."""
        names: dict[int, str] = {}
        for number, root in sorted(self._roots.items(), key=lambda entry: -entry[1].size):
            candidates = ("", root.kind, *(f"{root.kind}_{n}" for n in range(2, len(names) + 2)))
            names[number] = next(name for name in candidates if name not in names.values())

        def final(match: re.Match[str]) -> str:
            name = names[int(match[1])]
            return name and name + match[2]

        return lambda text: _PROVISIONAL.sub(final, text)


def _size(module: nn.Module) -> int:
    return sum(1 if nn.parameter.is_lazy(weight) else max(weight.numel(), 1) for weight in module.parameters())
