"""The engine behind `run`, `watch` and the callbacks: it records each step, checks it, and explains a bad one."""

from .diagnosis import Replayer
from .meeting import wait_before_ending
from .monitor import Monitor
from .responder import Stop
from .session import Session, Settings
from .step import Phase, Step, WatchedCall
from .updaters import Updater

__all__ = ["Monitor", "Phase", "Replayer", "Session", "Settings", "Step", "Stop", "Updater", "WatchedCall"]
__all__ += ["wait_before_ending"]
