"""Sees every call of the model's modules."""

from __future__ import annotations

import bisect
import sys
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from .._record import Label
from . import private
from .gradients import await_gradient
from .sites import Call
from .state import MAX_OPS, LayerLog, State, Tracker
from .tensors import tensors_in


class CallWatcher:
    """Wraps the call of every module, which unlike a hook leaves no mark on any module and turns off no fast path."""

    def __init__(self, state: State, tracker: Tracker, on_foreign: Callable[[nn.Module], None] | None) -> None:
        self.state, self.tracker, self.on_foreign = state, tracker, on_foreign
        self.thread: int | None = threading.get_ident()
        self.ran_compiled = False
        self._repeats: tuple[int, dict[str, int]] = (-1, {})

    def wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        state, names = self.state, self.state.index.names

        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # Backward runs on a device's own thread; any other thread's calls are not part of this step.
            if threading.get_ident() != self.thread and (state.backward is None or private.current_node() is None):
                state.other_threads |= self.thread is not None and id(module) in names
                return original(module, *args, **kwargs)
            name = names.get(id(module))
            if name is None or state.stopped:
                if self.on_foreign:
                    self.on_foreign(module)
                return original(module, *args, **kwargs)
            outer = state.call
            call = self._enter(name, module, args, kwargs)
            try:
                state.call = call
                result = original(module, *args, **kwargs)
                self._leave(call, result)
            finally:
                state.call = outer
            return result

        return call_module

    def retire(self) -> None:
        """Code that bound the wrapper during the block may go on calling it."""
        self.thread = None

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Call:
        state = self.state
        parent = state.call
        log = state.layers.get(name)
        if log is None:
            log = state.layers[name] = LayerLog()
        start = private.sequence_nr()
        if state.backward is not None and log.starts:
            call = Call(name, self._repeated_call(name, log), parent, start, True)
        else:
            call = Call(name, len(log.starts), parent, start, False)
            log.starts.append(start)
        if parent is None:
            state.after_backward = False
            self.ran_compiled = self.ran_compiled or _inside_compiled_function()
        elif parent.leaf and not isinstance(module, ParametrizationList):  # that only computes the parent's weight
            parent.leaf = False
        state.order += 1
        if state.order > MAX_OPS:
            state.stop(f"{MAX_OPS:,} ops")
        try:
            self.tracker.enter(call, args, kwargs)
        except Exception as error:
            state.could_not(f"read the inputs of {name or 'the model'}", error)
        return call

    def _repeated_call(self, name: str, log: LayerLog) -> int:
        """Which earlier call a checkpoint is recomputing, judged by where its node stands among them."""
        node = private.current_node()
        if node is None:
            return len(log.starts) - 1
        number = private.node_number(node)
        if private.function_class(node) is None:  # the node is at the end of the recomputed region
            return max(bisect.bisect_right(log.starts, number) - 1, 0)
        if self._repeats[0] != number:
            self._repeats = (number, {})
        seen = self._repeats[1][name] = self._repeats[1].get(name, -1) + 1
        return min(bisect.bisect_right(log.starts, number) + seen, len(log.starts) - 1)

    def _leave(self, call: Call, result: Any) -> None:
        state = self.state
        try:
            with private.quiet_for(result):
                outputs = [result] if type(result) is Tensor else tensors_in(result)
                log = state.layers[call.name]
                for output, look in zip(outputs, self.tracker.leave(call, outputs)):
                    if look is not None and not call.repeat:
                        log.activations.append(look)
                        if call.parent is None:
                            state.watched.append((Label("output", call.name), look, False))
                    if output.requires_grad:
                        await_gradient(state, self.tracker, call, output, look)
        except Exception as error:
            state.could_not(f"read the outputs of {call.name or 'the model'}", error)


def _inside_compiled_function() -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and not private.is_compile_wrapper(frame):
        frame = frame.f_back
    return frame is not None
