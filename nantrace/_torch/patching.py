"""The one way to replace an attribute for a while."""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import Any

_ABSENT: Any = object()
# Patches that were removed while another lay on top, and what each had replaced.
_retired: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_below: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # what every patch has replaced


def patch(undo: ExitStack, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Until `undo` closes, a call of `owner.name` becomes `replacement(original, *args, **kwargs)`.

    If someone else has put a patch on top by then, theirs stays, and ours only passes the call on.
    """
    original, earlier, live = getattr(owner, name), vars(owner).get(name, _ABSENT), True

    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if live else original(*args, **kwargs)

    def remove() -> None:
        nonlocal live
        live, _retired[patched] = False, earlier
        while (current := vars(owner).get(name)) in list(_retired):
            below = _retired.pop(current)
            delattr(owner, name) if below is _ABSENT else setattr(owner, name, below)

    functools.update_wrapper(patched, original, updated=())
    _below[patched] = earlier
    setattr(owner, name, patched)
    undo.callback(remove)


PATCHED_CODE = next(code for code in patch.__code__.co_consts if getattr(code, "co_name", "") == "patched")


def lift(undo: ExitStack, owner: Any, name: str) -> None:
    """Until `undo` closes, the attribute is as it was without our patches."""
    current = top = vars(owner).get(name, _ABSENT)
    while isinstance(current, FunctionType) and current in _below:
        current = _below[current]
    if current is not top:
        delattr(owner, name) if current is _ABSENT else setattr(owner, name, current)
        undo.callback(setattr, owner, name, top)
