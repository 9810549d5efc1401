"""Waits until the script has imported a module. Importing it sooner could change how it sets itself up."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any


def after_import(
    name: str, then: Callable[[], None], meanwhile: Callable[[], AbstractContextManager[Any]] = nullcontext
) -> Callable[[], None]:
    """Returns a function that ends the wait."""
    finder = _ImportHook(name, then, meanwhile)
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, finder)
    return lambda: sys.meta_path.remove(finder) if finder in sys.meta_path else None


class _ImportHook:
    """An import hook that calls `then` after the module has been imported. It finds no modules itself."""

    def __init__(self, name: str, then: Callable[[], None], meanwhile: Callable[[], Any]) -> None:
        self.name, self.then, self.meanwhile = name, then, meanwhile

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and (loader := spec.loader) is not None:
            execute = loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                with self.meanwhile():
                    execute(module)
                vars(loader).pop("exec_module", None)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self.then()

            loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec
