"""Runs torch's control-flow operators and flex attention in a block that runs eagerly, with the compiler off.

They need the compiler to find the tensors that their bodies close over. Without it, those would get no gradient.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch

from ..._torch import private
from ..._torch.patching import lift, patch
from .dispatch import OpMode


class _SetAside(threading.local):
    mode: OpMode | None = None  # while the compiler works, which it will not do under a mode


_set_aside = _SetAside()


def keep_control_flow_working(undo: ExitStack, mode: OpMode | None) -> None:
    def compile_(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        operator = private.operator_behind(args[0]) if args else None
        if operator is None:
            return original(*args, **options)
        if operator == "cond":
            return _branch
        return partial(_call, original(*args, **options | {"backend": _eagerly_under_the_mode}), mode)

    patch(undo, torch, "compile", compile_)


def _call(compiled: Callable[..., Any], mode: OpMode | None, /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as aside:
        aside.enter_context(torch.compiler.set_stance("default"))
        lift(aside, *private.MODULE_CALL)
        if mode is not None and private.is_top_mode(mode):
            mode.__exit__(None, None, None)  # some releases go by a flag that only this resets
            aside.callback(mode.__enter__)
            aside.callback(setattr, _set_aside, "mode", None)
            _set_aside.mode = mode
        return compiled(*args, **kwargs)


def _eagerly_under_the_mode(graph: torch.fx.GraphModule, example_inputs: Any) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        with _set_aside.mode or nullcontext():
            return torch.fx.Interpreter(graph).run(*inputs)  # generated code would pass for the user's line

    return run


def _branch(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """Runs `torch.cond` as a plain `if`, so that the ops inside it can be named."""
    return true_fn(*operands) if pred else false_fn(*operands)
