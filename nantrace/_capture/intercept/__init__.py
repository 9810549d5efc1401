"""Sees what happens, and tells a tracker: module calls, ops, backward passes, optimizer steps."""

from .backward import BackwardInterceptor
from .control_flow import keep_control_flow_working
from .dispatch import Observer, Supervisor
from .exits import ExitInterceptor
from .gradients import GradientHook
from .kernels import Kernel, OpsAndKernels
from .modules import ModuleInterceptor
from .stored import StoredState
from .variants import CompiledOps, ObservedOps

__all__ = [
    "BackwardInterceptor",
    "CompiledOps",
    "ExitInterceptor",
    "GradientHook",
    "Kernel",
    "ModuleInterceptor",
    "ObservedOps",
    "Observer",
    "OpsAndKernels",
    "StoredState",
    "Supervisor",
    "keep_control_flow_working",
]
