"""Early warning: traces a forward pass now and then, for the layers' peaks."""

import functools
from collections.abc import Callable
from typing import Any

from .._capture import Capture, is_tracing
from .._data.diagnosis import StepWarning
from .._data.failures import Guard
from .._rerun import Remembered
from .._torch import private
from .._torch.model import Model, ModelIndex
from .._wording import warning_for
from .outcomes import logger
from .replay import Replayer
from .trend import FLOOR, Trend


class Sampler:
    def __init__(
        self, every: int, first_step: int, model: Model, index: ModelIndex, replayer: Replayer, guard: Guard
    ) -> None:
        self.every, self.model, self.index, self.replayer, self.guard = every, model, index, replayer, guard
        self.warnings: list[StepWarning] = []
        self._trend = Trend(every)
        self._sampled = first_step  # which is left alone, since any compiling begins there

    def is_due(self, step: int) -> bool:
        return step % self.every == 0 and self._sampled != step and not is_tracing()

    def sample(self, step: int, forward: Callable[[], Any], call: Remembered | None) -> Any:
        """Trace the call itself, which changes nothing; or run it again, where tracing would switch compiling off."""
        self._sampled = step
        build: Callable[[], Any] | None = None
        if self.index.compiled or private.anything_was_compiled():
            result = forward()
            build = functools.partial(self.replayer.sample, call, FLOOR) if call else None
        else:
            capture = Capture(self.model, floor=FLOOR)
            capture.start()
            try:
                result = forward()
            finally:
                build = capture.finish()
        with self.guard("sample the layers"):
            if build and (climb := self._trend.add(step, build())):
                self.warnings.append(warning_for(climb))
                logger.warning("%s", self.warnings[-1].message)
        return result
