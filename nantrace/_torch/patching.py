"""Replaces attributes temporarily. All patches go through this module."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ClassMethodDescriptorType, ModuleType
from typing import Any

from .._data.weak import WeakMap

_ABSENT: Any = object()
# Patches that were removed while another lay on top, and what each had replaced.
_retired: WeakMap[Any, Any] = WeakMap()
_below: WeakMap[Any, Any] = WeakMap()  # what every patch has replaced
_hidden: dict[tuple[Any, str], None] = {}  # the attributes whose patches the compiler must not see


class _ClassMethod(classmethod):
    """A class method that, unlike the built-in one, can be referred to weakly."""


def patch(undo: ExitStack, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Turns calls of `owner.name` into `replacement(original, *args, **kwargs)` until `undo` closes.

    If other code has put a patch on top by then, that patch stays, and this one only forwards the call.
    """
    original, earlier, live = getattr(owner, name), vars(owner).get(name, _ABSENT), True
    found = inspect.getattr_static(owner, name, None)
    takes_class = isinstance(owner, type) and isinstance(found, (classmethod, ClassMethodDescriptorType))
    if takes_class:
        original = found.__func__ if isinstance(found, classmethod) else found

    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if live else original(*args, **kwargs)

    def patched_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a module. Torch's profiler recognizes this code, and crashes unless it finds the module in `self`."""
        return replacement(original, self, *args, **kwargs) if live else original(self, *args, **kwargs)

    def remove() -> None:
        nonlocal live
        live, _retired[installed] = False, earlier
        _drop_retired(owner, name)

    wrapper = patched_call if name == "__call__" and hasattr(owner, "forward") else patched
    functools.update_wrapper(wrapper, original, updated=())
    if isinstance(owner, ModuleType):  # where pickle will look for it
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    installed = _ClassMethod(wrapper) if takes_class else wrapper
    _below[installed] = earlier
    undo.callback(remove)
    setattr(owner, name, installed)


PATCHED_CODES = [code for code in patch.__code__.co_consts if getattr(code, "co_name", "").startswith("patched")]


def _drop_retired(owner: Any, name: str) -> None:
    while (current := vars(owner).get(name)) in _retired:
        _put(owner, name, _retired.get(current))
        _retired.discard(current)


def _put(owner: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def lift(undo: ExitStack, owner: Any, name: str) -> None:
    """Removes nantrace's patches from the attribute until `undo` closes."""
    current = top = vars(owner).get(name, _ABSENT)
    while current in _below:
        current = _below.get(current)
    if current is not top:
        _put(owner, name, current)
        undo.callback(_drop_retired, owner, name)
        undo.callback(setattr, owner, name, top)


class Shared:
    """Patches that several users need. They are installed for the first, and removed after the last."""

    def __init__(self, install: Callable[[ExitStack], None]) -> None:
        self._install, self._undo = install, ExitStack()
        self._users, self._lock = 0, threading.RLock()

    @property
    def is_in_use(self) -> bool:
        return self._users > 0

    def use(self, undo: ExitStack) -> None:
        """Keeps the patches installed until `undo` closes."""
        with self._lock:
            if not self._users:
                with ExitStack() as installing:
                    self._install(installing)
                    self._undo = installing.pop_all()
            self._users += 1
            undo.callback(self._release)

    def _release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


def patch_unseen(undo: ExitStack, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Makes a patch that is lifted inside `unpatched`."""
    _hidden[owner, name] = None
    patch(undo, owner, name, replacement)


def _lift_all(undo: ExitStack) -> None:
    for owner, name in list(_hidden):
        lift(undo, owner, name)


lifting = Shared(_lift_all)


@contextmanager
def unpatched() -> Iterator[None]:
    with ExitStack() as undo:
        lifting.use(undo)
        yield
