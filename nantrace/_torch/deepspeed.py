"""Wraps a DeepSpeed engine: its gradients, its steps, its loss scale, and how to rerun it without side effects."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from . import private
from .patching import patch


class Engine:
    def __init__(self, engine: Any) -> None:
        self.engine = engine

    @property
    def shards_weights(self) -> bool:
        return bool(self.engine.zero_optimization_partition_weights())

    @property
    def scaler(self) -> "LossScaler | None":
        """Returns the engine's own scaler, if that backs off. Some releases do not scale the loss under ZeRO 0."""
        engine, optimizer = self.engine, self.engine.optimizer
        scales = hasattr(optimizer, "scale_if_loss") or not hasattr(engine, "_backward_prologue")
        backs_off = scales and getattr(optimizer, "dynamic_loss_scale", False) and hasattr(optimizer, "loss_scale")
        return LossScaler(optimizer) if backs_off else None

    @property
    def may_skip(self) -> bool:
        """Returns whether the engine checks for overflow before an update: always in fp16, on request in bf16."""
        is_fp16 = getattr(self.engine, "fp16_enabled", lambda: True)()
        return bool(is_fp16 or getattr(self.engine.optimizer, "check_grad_overflow", False))

    def hide_backward(self, undo: ExitStack) -> None:
        """Hides a rerun's backward pass, so that the engine does not reduce, count or divide its gradients."""
        if hasattr(self.engine, "_backward_prologue"):
            patch(undo, self.engine, "_backward_prologue", lambda original: None)
            patch(undo, self.engine, "_backward_prologue_per_tensor", lambda original, gradient: gradient)


class LossScaler:
    """Gives DeepSpeed's loss scaler the part of GradScaler's interface that nantrace uses."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def get_scale(self) -> float:
        return float(self.optimizer.loss_scale)

    def get_backoff_factor(self) -> float:
        return 0.5

    def get_growth_interval(self) -> int:
        return int(getattr(getattr(self.optimizer, "loss_scaler", None), "scale_window", 1000))


def engine_among(wrappers: Iterable[Any]) -> Engine | None:
    return next((Engine(wrapper) for wrapper in wrappers if isinstance(wrapper, private.engine_types())), None)


def on_each_gradient(parameter: Tensor, take: Callable[[Tensor], object]) -> Any:
    """Calls `take` on each gradient before ZeRO removes it from `.grad`. Returns the hook's handle."""

    def hook(gradient: Tensor) -> None:
        take(gradient)

    return parameter.register_hook(hook)


def own_part(parameter: Tensor) -> Tensor:
    """Returns this rank's part of a parameter. Under ZeRO 3 the parameter itself is empty between its uses."""
    part = getattr(parameter, "ds_tensor", None)
    return parameter if part is None else part
