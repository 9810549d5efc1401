"""Searches for the fix of a failed step on its outline, within a bounded time."""

import sys
import time
from typing import NamedTuple

from .._data.failures import Attempt
from .._data.findings import Findings, NoFix, Proof, Unproven
from .._outline import OutlineStep
from .._rerun import FixSearch, OutOfTime, Progress
from .._torch.model import Model, ModelIndex
from .explainer import Explainer, Explanation, Request, replay_lock

LEAST_SECONDS, MOST_SECONDS = 60.0, 300.0
_RERUNS = 150  # between those bounds, there is time for so many of the first rerun


class Searched(NamedTuple):
    result: Proof | NoFix | Unproven
    model: Model

    @property
    def modules(self) -> list[str]:
        return [] if isinstance(self.result, NoFix) else self.result.modules


def can_be_searched(explanation: Explanation) -> bool:
    """An update, or another rank's step, cannot be run again here."""
    origin = explanation.origin
    if origin is None or explanation.found is None or not explanation.is_the_step:
        return False
    return origin.phase != "optimizer" and origin.cause != "other_rank"


def search_for_a_fix(explainer: Explainer, request: Request, found: Findings) -> Searched | None:
    """None where reruns could tell nothing."""
    entries = request.entries()
    model = explainer.model_of(entries)
    if explainer.obstacle(request) or request.outline.gap or ModelIndex(model).is_sharded():
        return None
    # Without a scaler, a factor below 1 is a weight on the loss.
    scale = request.scale or max(found.record.scale_used or 1.0, 1.0)
    step = OutlineStep(entries, request.outline.state, model, scale)
    progress = Progress("nantrace, searching for a fix", is_shown=sys.stderr is not None and sys.stderr.isatty())
    is_scaled = bool(request.scale) or scale > 1
    search = FixSearch(step, scale if is_scaled else None, progress)
    with Attempt() as attempt, replay_lock:
        start = time.monotonic()
        search.attempt(None)
        first_rerun = time.monotonic() - start
        progress.deadline = start + min(max(_RERUNS * first_rerun, LEAST_SECONDS), MOST_SECONDS)
        result = search.run()
        if isinstance(result, Proof) and not result.changes:  # the reruns did not fail
            return None
        return Searched(result, model)
    return Searched(search.best_guess(_why_it_ended(attempt)), model)


def _why_it_ended(attempt: Attempt) -> str:
    if attempt.kind is OutOfTime:
        return "ran out of time"
    return "ran out of memory" if attempt.lacks_memory else f"could not go on ({attempt.reason})"
