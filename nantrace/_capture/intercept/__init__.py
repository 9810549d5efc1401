"""Sees what happens, and tells a tracker: module calls, ops, backward passes, optimizer steps."""

from .backward import BackwardInterceptor
from .dispatch import CompiledOps, ObservedOps, Observer, OpInterceptor, Supervisor
from .exits import ExitInterceptor
from .gradients import GradientHook
from .kernels import Kernel
from .modules import ModuleInterceptor
from .stored import StoredState

__all__ = [
    "BackwardInterceptor",
    "CompiledOps",
    "ExitInterceptor",
    "GradientHook",
    "Kernel",
    "ModuleInterceptor",
    "ObservedOps",
    "Observer",
    "OpInterceptor",
    "StoredState",
    "Supervisor",
]
