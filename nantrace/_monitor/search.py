"""Searches for the fix of a failed step on its outline, within a bounded time."""

import sys
import time
from contextlib import AbstractContextManager, nullcontext

import torch

from .._data.experiments import Experiments, Repeats, WithoutSamples
from .._data.failures import Attempt
from .._data.findings import NoFix, Proof, Unproven
from .._data.incident import Search
from .._data.signals import SignalArrived
from .._fix import FixSearch, Remedy, SharedSearch, experiment, names_to_paste, repeat, try_fixes
from .._replay import OutlineStep, Slot, batch_of
from .._rerun import OutOfTime, Progress
from .._torch import private
from .._torch.distributed import rank, shortest_timeout
from .._torch.model import Model, ModelIndex
from .diagnosis import Explanation, Request, obstacle_to, replay_lock

LEAST_SECONDS, MOST_SECONDS = 60.0, 300.0
_RERUNS = 150  # between those bounds, there is time for so many of the first rerun


def can_be_searched(explanation: Explanation) -> bool:
    """Returns whether a fix can be searched for. An update, or another rank's step, cannot be run again here."""
    origin = explanation.origin
    if origin is None or explanation.found is None or not explanation.is_the_step:
        return False
    return origin.phase != "optimizer" and origin.cause != "other_rank"


def search_for_a_fix(
    model: Model, request: Request, explanation: Explanation, earlier: Remedy | None, is_wanted: bool
) -> Search | None:
    """Returns None where reruns could tell nothing. The `earlier` fix of this run is tried first.

    Every rank of the meeting comes here. If the trials need them all, the first for which it `is_wanted` leads.
    """
    meeting, is_possible = request.meeting, not (obstacle_to(request) or request.outline.gap)
    is_shared = meeting.is_joined and bool(request.group.others) and ModelIndex(model).engine is None
    leader = rank()
    if is_shared:
        told = meeting.exchange("search", [rank(), is_possible] if is_wanted or not is_possible else None)
        if not told or not all(possible for _, possible in told) or not meeting.is_joined:
            return None
        leader = min(number for number, _ in told)
    elif not (is_wanted and is_possible) or ModelIndex(model).is_sharded():
        return None

    # Without a scaler, a factor below 1 is a weight on the loss.
    scale = request.scale or explanation.scale_used
    together = meeting.ranks if is_shared else frozenset()
    step = OutlineStep(request.entries(), request.outline.state, model, scale, not is_shared, together)
    progress = Progress("nantrace, searching for a fix", is_shown=sys.stderr is not None and sys.stderr.isatty())
    current_scale = scale if request.scale or scale > 1 else None
    if earlier is not None and not ModelIndex(model).modules.keys() >= set(earlier.modules):
        earlier = None  # it is another model's
    tried = Experiments()
    if not is_shared:
        batch = _failing_rows(request, explanation)
        alone = FixSearch(step, current_scale, progress)
        result = _within_the_time_limit(alone, earlier)
        if isinstance(result, NoFix):
            with Attempt(), replay_lock:
                tried = try_fixes(step, progress, alone.as_it_is())
        if batch is not None and not isinstance(result, Unproven):
            with Attempt(), replay_lock:
                outcome = experiment(step.without_rows(*batch), progress, "without the bad samples", _unchanged)
                tried = tried._replace(samples=WithoutSamples(batch[2], outcome.is_finite))
    else:
        search = SharedSearch(step, current_scale, progress, meeting.exchange)
        if leader != rank():
            with replay_lock:
                search.follow()
            return None
        result = _within_the_time_limit(search, earlier)
        search.end()
    if isinstance(result, Proof) and not result.changes:  # the reruns did not fail
        return None
    return Search(result, names_to_paste(model, [] if isinstance(result, NoFix) else result.modules), tried)


def _failing_rows(request: Request, explanation: Explanation) -> tuple[list[Slot], int, tuple[int, ...]] | None:
    """Returns the batch's tensors, its size and the bad rows, if only some rows are bad.

    Call it before any other rerun.
    """
    with Attempt(), torch.inference_mode(False):
        batch, origin = batch_of(request.outline, explanation.order), explanation.origin
        rows = () if origin is None else origin.samples or batch.rows_of(origin)
        if rows and max(rows) < batch.size and len(rows) < batch.size:
            return batch.slots, batch.size, rows
    return None


def _unchanged(trial: object) -> AbstractContextManager[None]:
    return nullcontext()


def is_fixed_by(fix: Remedy, model: Model, request: Request) -> bool:
    """Returns whether one rerun with a fix that was verified on other inputs is healthy."""
    if obstacle_to(request) or request.outline.gap or request.group.ranks:
        return False
    step = OutlineStep(request.entries(), request.outline.state, model, None, gives_way=True)
    with Attempt(), replay_lock:
        return FixSearch(step, None, Progress("nantrace", is_shown=False)).attempt(fix.modules).is_healthy
    return False


def repeat_the_step(model: Model, request: Request, loss: float) -> Repeats | None:
    """Reruns a step whose replay was finite. Returns None if a known limit of the replay may be the reason."""
    outline, scale = request.outline, request.scale or 1.0
    has_a_reason = outline.gap or outline.changed_by_a_hook or outline.has_lost_a_unit() or outline.has_a_collective()
    if has_a_reason or request.group.others or outline.has_received or private.anything_was_compiled():
        return None
    step = OutlineStep(request.entries(), outline.state, model, scale, gives_way=True)
    with Attempt(), replay_lock:
        return repeat(step, Progress("nantrace", is_shown=False), scale, loss)
    return None


def _within_the_time_limit(search: FixSearch, earlier: Remedy | None) -> Proof | NoFix | Unproven:
    with Attempt() as attempt, replay_lock:
        start = time.monotonic()
        search.attempt(None)
        first_rerun = time.monotonic() - start
        # Other ranks may be waiting for this one in a collective.
        seconds = min(max(_RERUNS * first_rerun, LEAST_SECONDS), MOST_SECONDS, shortest_timeout() / 2 - first_rerun)
        search.progress.deadline = start + seconds
        return (earlier and search.confirm(earlier)) or search.run()
    return search.best_guess(_why_it_ended(attempt))


def _why_it_ended(attempt: Attempt) -> str:
    if attempt.kind is OutOfTime:
        return "ran out of time"
    if attempt.kind is SignalArrived:
        return "was interrupted by a signal"
    return "ran out of memory" if attempt.lacks_memory else f"could not continue ({attempt.reason})"
