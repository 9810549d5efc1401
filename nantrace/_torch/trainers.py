"""Asks a known trainer which step it is at."""

import sys
import traceback
from operator import attrgetter

_STEP_IN = {  # by the module that defines the trainer
    "transformers.trainer": attrgetter("state.global_step"),
    "lightning.pytorch.trainer.trainer": attrgetter("global_step"),
    "pytorch_lightning.trainer.trainer": attrgetter("global_step"),
}


def step_of_the_running_trainer() -> int | None:
    """Returns how many updates the running trainer has made, or None if no known trainer is on the stack."""
    frames = [
        frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_globals.get("__name__") in _STEP_IN
    ]
    for frame in reversed(frames):  # the outermost first: to read a frame's variables keeps them alive for longer
        if (trainer := frame.f_locals.get("self")) is not None:
            return int(_STEP_IN[frame.f_globals["__name__"]](trainer))
    return None
