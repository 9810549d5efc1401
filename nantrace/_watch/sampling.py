"""Traces a forward pass from time to time, to warn early about the layers' peaks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._capture import Capture, is_tracing
from .._data.record import Record
from .._monitor import Replayer, Session
from .._replay import Outline
from .._torch import private
from .._torch.distributed import Ranks
from .._torch.model import ModelIndex
from .._wording import warning_for
from .trend import FLOOR, Trend


class Sampler:
    def __init__(self, every: int, session: Session) -> None:
        self._every, self._session = every, session
        self._trend = Trend(every)
        self._sampled = session.settings.first_step  # which is left alone, since any compiling begins there

    def is_due(self) -> bool:
        step = self._session.tally.steps
        return step % self._every == 0 and self._sampled != step and not is_tracing()

    def sample(self, forward: Callable[[], Any], outline: Outline, ranks: Callable[[], Ranks]) -> Any:
        """Traces the call itself, which changes nothing; or replays it, where tracing would switch compiling off."""
        session, model = self._session, self._session.names.model
        step = self._sampled = session.tally.steps
        build: Callable[[], Record]
        if private.anything_was_compiled() or ModelIndex(model).compiled:
            result = forward()
            build = partial(Replayer(session.names).sample, outline, ranks(), FLOOR)
        else:
            capture = Capture(model, floor=FLOOR)
            capture.start()
            try:
                result = forward()
            finally:
                build = capture.finish()
        with session.guard("sample the layers"):
            if climb := self._trend.add(step, build()):
                session.climbing.append(warning_for(climb))
                session.log.warning("%s", session.climbing[-1].message)
        return result
