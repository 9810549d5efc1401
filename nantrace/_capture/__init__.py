"""Tensors in, a tensor-free Record out."""

from .intercept import Observer, Supervisor
from .session import Capture, is_tracing
from .state import Spot

__all__ = ["Capture", "Observer", "Spot", "Supervisor", "is_tracing"]
