"""Early warning: traces a forward pass now and then, for the layers' peaks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._capture import Capture, is_tracing
from .._data.diagnosis import StepWarning
from .._data.failures import Guard
from .._data.record import Record
from .._monitor import Explainer, Ranks
from .._outline import Outline
from .._torch import private
from .._torch.model import Model, ModelIndex
from .._wording import warning_for
from .options import logger
from .trend import FLOOR, Trend


class Sampler:
    def __init__(self, every: int, first_step: int, model: Model, explainer: Explainer, guard: Guard) -> None:
        self.every, self.model, self.explainer, self.guard = every, model, explainer, guard
        self.warnings: list[StepWarning] = []
        self._trend = Trend(every)
        self._sampled = first_step  # which is left alone, since any compiling begins there

    def is_due(self, step: int) -> bool:
        return step % self.every == 0 and self._sampled != step and not is_tracing()

    def sample(self, step: int, forward: Callable[[], Any], outline: Outline, find_ranks: Callable[[], Ranks]) -> Any:
        """Trace the call itself, which changes nothing; or replay it, where tracing would switch compiling off."""
        self._sampled = step
        build: Callable[[], Record]
        if private.anything_was_compiled() or ModelIndex(self.model).compiled:
            result = forward()
            build = partial(self.explainer.sample, outline, find_ranks().are_voting, FLOOR)
        else:
            capture = Capture(self.model, floor=FLOOR)
            capture.start()
            try:
                result = forward()
            finally:
                build = capture.finish()
        with self.guard("sample the layers"):
            if climb := self._trend.add(step, build()):
                self.warnings.append(warning_for(climb))
                logger.warning("%s", self.warnings[-1].message)
        return result
