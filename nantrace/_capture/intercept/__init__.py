"""Sees what happens, and tells a tracker: module calls, ops, backward passes, optimizer steps."""

from .backward import BackwardInterceptor
from .dispatch import ObservedOps, Observer, OpInterceptor, Supervisor
from .exits import ExitInterceptor
from .gradients import GradientHook
from .modules import ModuleInterceptor
from .stored import StoredState

__all__ = [
    "BackwardInterceptor",
    "ExitInterceptor",
    "GradientHook",
    "ModuleInterceptor",
    "ObservedOps",
    "Observer",
    "OpInterceptor",
    "StoredState",
    "Supervisor",
]
