"""The dispatch mode: runs each op exactly as it would have run, and shows it to the op tracker."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from . import private
from .opinfo import KNOWN, OpInfo, info_for
from .ops import OpTracker
from .shortcut import DECLINED, make_shortcut
from .state import MAX_OPS
from .tensors import autograd_nodes, tensors_in

# Their backward formulas take another path while any mode is active, with other bits or even NaNs.
_MODE_SENSITIVE_NODES = frozenset(
    {"ProdBackward0", "ProdBackward1", "CumprodBackward0", "MaskedFillBackward1"}
    | {"MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0"}
)


class Recorder(private.Mode):
    def __init__(self, tracker: OpTracker, guard: Callable[[OpInfo, list[torch.Tensor], Any], None] | None) -> None:
        """`guard` is shown each collective, write and random op before it happens, and may refuse it by raising."""
        super().__init__()
        self.tracker = tracker
        self.state = tracker.state
        self.guard = guard
        self.saw_sensitive_op = False
        self.shortcut = make_shortcut(tracker)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = KNOWN.get(id(func)) or info_for(func)
        state, tracker = self.state, self.tracker
        number = private.sequence_nr()
        if number != tracker.marks.latest and not state.stopped:
            try:
                if state.call is not None:
                    tracker.marks.add(number, op, state.call, sys._getframe(1))
                else:
                    tracker.mark(number, op, sys._getframe(1))
            except Exception as error:
                state.could_not(f"locate {op.name}", error)
        if op.mode_sensitive:
            self.saw_sensitive_op = True
        if types and all(map(private.is_wrapper_subclass, types)):
            return NotImplemented  # a DTensor or its like goes first, and its local ops come back here
        state.order += 1
        if op.view:
            result = op.call(*args, **kwargs) if kwargs else op.call(*args)
            if tracker.aliases:
                tracker.follow_view(args[0], result)
            return result
        kwargs = kwargs or {}
        if state.order > MAX_OPS:
            state.stop(f"{MAX_OPS:,} ops")
        if op.silent or (state.stopped and not self.guard):
            return _run(op, args, kwargs)
        if op.simple and not (self.guard and op.writes):
            result = self.shortcut(op, args, kwargs)
            if result is not DECLINED:
                return result

        steps = []
        try:
            with private.Quiet():
                steps = tracker.before(op, args, kwargs)
        except Exception as error:
            state.could_not(f"read the operands of {op.name}", error)
        if self.guard and (op.collective or op.writes or op.batch_norm or op.random):
            self.guard(op, [tensor for step in steps for _, tensor in step.targets], kwargs.get("generator"))
        result = _run(op, args, kwargs)
        try:
            with private.Quiet():
                tracker.after(steps, result)
        except Exception as error:
            state.could_not(f"follow {op.name}", error)
        return result

    def step_aside_where_needed(self, roots: Any) -> None:
        """Have the mode-sensitive nodes of this backward pass run without the mode."""
        if self.saw_sensitive_op:
            for node in autograd_nodes(list(roots)):
                if node.name() in _MODE_SENSITIVE_NODES or self._fills_a_view(node):
                    self._step_aside(node)

    def _fills_a_view(self, node: Any) -> bool:
        mark = self.tracker.marks.find(node) if node.name().endswith("CopySlices") else None
        return mark is not None and mark[0].func is torch.ops.aten.masked_fill_.Tensor

    def _step_aside(self, node: Any) -> None:
        popped = []

        def before(gradients: Any) -> None:
            if private.pop_mode(self):
                popped.append(True)

        def after(results: Any, gradients: Any) -> None:
            if popped and popped.pop():
                try:
                    with private.Quiet():
                        self.tracker.note_unseen_node(gradients, results)
                except Exception as error:
                    self.state.could_not("follow a backward node", error)
                private.push_mode(self)

        self.state.handles += [node.register_prehook(before), node.register_hook(after)]


def _run(op: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
    if op.autocast_by or any(tensor.is_complex() for tensor in tensors_in(args)) or op.base.startswith("_fft"):
        return private.call_as_if_untraced(op.func, args, kwargs, op.autocast_by)
    return op.call(*args, **kwargs)
