"""Keeps nantrace out of the compiler's sight, so that compiled code stays as it is and nothing is compiled again."""

import importlib
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from ..._torch import private
from ..._torch.patching import PATCHED_CODE, lift, patch
from ..intercept import CompiledOps
from ..state import Call, Context, Spot

# What the compiler would trace into, and guard on.
_TRACED = [private.OUTER_MODULE_CALL, (torch.Tensor, "numpy"), (torch.Tensor, "tolist")]
_TRACED += [(torch.amp.GradScaler, name) for name in ("scale", "step", "update")]


class Regions:
    """A region lasts from the call of a compiled function to its return. Meanwhile our patches are lifted."""

    def __init__(self, context: Context, on_entry: Callable[[], None]) -> None:
        self.context, self.on_entry, self.entered = context, on_entry, False
        self.on_exit: Callable[[], None] | None = None  # for once
        self._frames: list[FrameType] = []
        self._lifted = ExitStack()

    @property
    def inside(self) -> bool:
        return bool(self._frames)

    def install(self, undo: ExitStack) -> None:
        private.Mode.ignore_compile_internals()  # a torch that lacks it compiles nothing under a mode
        frames = importlib.import_module("torch._dynamo.eval_frame")
        skip = frames.FrameExecStrategy(frames.FrameAction.SKIP, frames.FrameAction.SKIP)
        for code in (PATCHED_CODE, CompiledOps.__torch_dispatch__.__code__):  # with all that they call
            frames.set_code_exec_strategy(code, skip)
        patch(undo, frames, "_callback_from_stance", self._enter)
        patch(undo, frames, "_maybe_set_eval_frame", self._leave)
        patch(undo, frames.OptimizedModule, "_initialize", _unpatched)  # it binds the module's `__call__` for good
        undo.callback(self._lifted.close)

    def _enter(self, original: Callable[..., Any], callback: Any) -> Any:
        if callback is not None and self.context.position.on_our_thread() and not private.is_being_traced():
            if not self._frames:
                self.entered = True
                self.on_entry()
                for owner, name in _TRACED:
                    lift(self._lifted, owner, name)
            self._frames += [sys._getframe(2)] * 2  # it sets the callback on its way in, and again on its way out
        return original(callback)

    def _leave(self, original: Callable[..., Any], callback: Any) -> Any:
        if self._frames and sys._getframe(2) is self._frames[-1]:
            self._frames.pop()
            if not self._frames:
                self._lifted.close()
                on_exit, self.on_exit = self.on_exit, None
                if on_exit:
                    on_exit()
        return original(callback)

    def running_call(self) -> Call | None:
        """In a region no module's call is seen, but each `forward` that is running has its module in its frame."""
        names, outer = self.context.index.names, self.context.position.current.call
        order = self.context.position.order
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and self._frames and frame is not self._frames[0]:
            if frame.f_code.co_varnames[:1] == ("self",) and id(module := frame.f_locals.get("self")) in names:
                name = names[id(module)]
                return (
                    outer
                    if outer and outer.name == name
                    else Call(name, parent=outer, spot=Spot("forward", order + 1, Call(name)))
                )
            frame = frame.f_back
        return outer


def _unpatched(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as lifted:
        lift(lifted, *private.OUTER_MODULE_CALL)
        return original(*args, **kwargs)
