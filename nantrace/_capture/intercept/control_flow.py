"""Torch's control-flow operators need the compiler, which is off in a block that runs compiled code eagerly."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ..._torch import private
from ..._torch.patching import lift, patch
from .dispatch import OpMode


def keep_control_flow_working(undo: ExitStack, mode: OpMode | None) -> None:
    def compile_and_call(original: Callable[..., Any], function: Any, args: Any, *more: Any) -> Any:
        """The compiler finds the tensors that a body closes over. Without it they would get no gradient."""
        if function.__module__ == torch.cond.__module__:
            return _branch(None, *args)
        with ExitStack() as aside:
            aside.enter_context(torch.compiler.set_stance("default"))
            lift(aside, *private.MODULE_CALL)
            if mode is None or not private.pop_mode(mode):
                return original(function, args, *more)
            aside.callback(private.push_mode, mode)
            result = original(function, args, *more)
            mode.follow_unseen(args, result)
            return result

    if (place := private.control_flow_compiler()) is not None:
        patch(undo, *place, compile_and_call)
    else:
        patch(undo, torch, "cond", _branch)


def _branch(cond: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """What `torch.cond` means. As a plain `if`, the ops inside it can be named."""
    return true_fn(*operands) if pred else false_fn(*operands)
