"""Traces the tensors of a step, and returns a Record that holds no tensors."""

from .intercept import Observer, Supervisor
from .session import Capture, is_tracing, step_in, when_the_user_steps_in
from .state import Location

__all__ = ["Capture", "Location", "Observer", "Supervisor", "is_tracing", "step_in", "when_the_user_steps_in"]
