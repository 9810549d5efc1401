"""Intercepts module calls, ops, backward passes and optimizer steps, and passes them to a tracker."""

from .backward import BackwardInterceptor
from .control_flow import keep_control_flow_working
from .dispatch import Observer, OpMode, Supervisor
from .exits import ExitInterceptor
from .gradients import GradientHook
from .kernels import Kernel, Kernels
from .modules import ModuleInterceptor
from .stored import StoredState

__all__ = [
    "BackwardInterceptor",
    "ExitInterceptor",
    "GradientHook",
    "Kernel",
    "Kernels",
    "ModuleInterceptor",
    "Observer",
    "OpMode",
    "StoredState",
    "Supervisor",
    "keep_control_flow_working",
]
