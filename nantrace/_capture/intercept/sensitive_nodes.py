"""Runs some backward nodes without the dispatch mode, and counts each as one op.

Their formulas take another path while any dispatch mode is active, with different bits or even NaNs.
"""

from typing import Any

import torch

from ..._torch import private
from ..._torch.tensors import autograd_nodes
from .dispatch import OpMode

_SENSITIVE = frozenset(
    {"ProdBackward0", "ProdBackward1", "CumprodBackward0", "MaskedFillBackward1"}
    | {"MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0"}
)


def step_aside_for_sensitive_nodes(mode: OpMode, roots: Any) -> None:
    if not mode.saw_sensitive_op or mode.observer:  # an observer must see every op, even at the cost of other bits
        return
    for node in autograd_nodes(list(roots)):
        if _is_sensitive(mode, node):
            _step_aside(mode, node)


def _is_sensitive(mode: OpMode, node: Any) -> bool:
    if node.name() != private.COPY_SLICES:
        return node.name() in _SENSITIVE
    mark = mode.position.marks.find(node)
    return mark is not None and mark[0].func is torch.ops.aten.masked_fill_.Tensor


def _step_aside(mode: OpMode, node: Any) -> None:
    popped = []

    def before(gradients: Any) -> None:
        popped.append(private.pop_mode(mode))

    def after(results: Any, gradients: Any) -> None:
        if popped and popped.pop():
            mode.follow_unseen(gradients, results)
            private.push_mode(mode)

    mode.context.hooks += [node.register_prehook(before), node.register_hook(after)]
