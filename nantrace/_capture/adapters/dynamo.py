"""Extends a capture into compiled code that stays compiled."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from ..._hooks import compiler
from ..._torch import private
from ..intercept import OpMode
from ..state import Call, Context, Location


class Regions:
    def __init__(self, context: Context, on_entry: Callable[[], None]) -> None:
        self.context, self.on_entry, self.entered = context, on_entry, False
        self.before_op: Callable[[], None] = lambda: None

    def install(self, undo: ExitStack) -> None:
        private.DispatchMode.ignore_compile_internals()  # a torch that lacks it compiles nothing under a mode
        compiler.listen(undo, self)
        compiler.never_compile(OpMode.__torch_dispatch__.__code__)

    def enter_region(self, frame: FrameType) -> None:
        if self.context.position.on_our_thread():
            self.entered = True
            self.on_entry()

    def leave_region(self, frame: FrameType) -> None:
        pass

    def in_its_module(self, run: Callable[..., Any], *args: Any) -> Any:
        position = self.context.position
        outer = position.current.call
        self.before_op()
        if not position.in_backward_node():
            position.current.call = self._running_call()
        try:
            return run(*args)
        finally:
            position.current.call = outer

    def _running_call(self) -> Call | None:
        """Finds the running module call from the `forward` frames on the stack, because a region hides module calls."""
        names, outer = self.context.index.names, self.context.position.current.call
        order, outermost = self.context.position.order, compiler.region_frame()
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and outermost is not None and frame is not outermost:
            if frame.f_code.co_varnames[:1] == ("self",) and id(module := frame.f_locals.get("self")) in names:
                name = names[id(module)]
                if outer and outer.name == name:
                    return outer
                return Call(name, parent=outer, location=Location("forward", order + 1, Call(name)))
            frame = frame.f_back
        return outer
