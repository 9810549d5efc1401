"""Searches for a fix when the trials need several ranks. One rank leads it, and the others make the same trials."""

from collections.abc import Callable
from typing import Any

from .._data import signals
from .._data.failures import Attempt, Refused
from .._rerun import Progress, Rerunnable
from .search import FixSearch
from .trials import Outcome

Exchange = Callable[[str, Any], list[Any]]  # returns the values that all the ranks give under a tag


class SharedSearch(FixSearch):
    def __init__(self, step: Rerunnable, current_scale: float | None, progress: Progress, exchange: Exchange) -> None:
        super().__init__(step, current_scale, progress)
        self._exchange = exchange

    def try_once(self, modules: list[str] | None, scale: float) -> Outcome:
        """Runs one trial on all ranks. Only the leader calls it."""
        self._exchange("trial", [modules, scale, self.draw])
        outcome, told = self._take_part(modules, scale)
        if any("signal" in each for each in told):
            raise signals.SignalArrived
        if (errors := [each["error"] for each in told if "error" in each]) or outcome is None:
            raise Refused(errors[0])
        outcome.elsewhere = [each["blames"] for each in told if "blames" in each]
        return outcome

    def end(self) -> None:
        """Tells the other ranks that the search is over. The leader calls it however its search has ended."""
        self._exchange("trial", None)

    def follow(self) -> None:
        while trials := self._exchange("trial", None):
            modules, scale, self.draw = trials[0]
            self._take_part(modules, scale)

    def _take_part(self, modules: list[str] | None, scale: float) -> tuple[Outcome | None, list[dict[str, Any]]]:
        outcome, own = None, dict[str, Any]()
        with Attempt() as attempt:
            outcome = super().try_once(modules, scale)
        if outcome is None:
            own["error"] = attempt.reason
        elif not outcome.is_healthy:
            own["blames"] = outcome.blamed
        if signals.is_one_waiting():
            own["signal"] = True
        return outcome, self._exchange("outcome", own)
