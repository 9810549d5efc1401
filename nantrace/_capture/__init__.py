"""Tensors in, a tensor-free Record out."""

from .intercept import Supervisor
from .session import Capture, is_tracing

__all__ = ["Capture", "Supervisor", "is_tracing"]
