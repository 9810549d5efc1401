"""The flight recorder: a few figures of every step, taken on the device and fetched with the step's one sync."""

from .recorder import FlightRecorder

__all__ = ["FlightRecorder"]
