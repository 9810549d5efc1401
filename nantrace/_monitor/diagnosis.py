"""Replays a bad step's outline under the tracer, and returns the result or the reason that it cannot be trusted."""

import copy
import threading
from contextlib import ExitStack
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._analysis import analyse, without_read_outs
from .._capture import Capture, is_tracing
from .._data.diagnosis import Origin
from .._data.failures import Attempt
from .._data.findings import Findings
from .._data.incident import FromAnotherRank, IncidentEvidence, Traced, Unexplained
from .._data.record import Event, Record
from .._hooks import compiler
from .._replay import Entry, Outline, Player, Role, objects_in
from .._rerun import Rerun
from .._torch import private
from .._torch.distributed import Ranks, world_size
from .._torch.model import NamedRoots, gradient_of
from .._torch.tensors import covers_storage
from .group import Group
from .meeting import Meeting
from .names import Names

replay_lock = threading.RLock()  # a replay's patches are the whole process's
_PATIENCE = 30.0  # seconds. The replay that holds it may be waiting for this very thread.
_FROM_OUTSIDE = ("input", "outside", "python", "unseen")
_ALONE: Ranks = frozenset()
_LEAST_SCALE = 2.0**-100  # a smaller one would leave no gradient in any format


class Request(NamedTuple):
    outline: Outline
    step: int
    meeting: Meeting
    scaler: Any = None
    scale: float | None = None  # if the scaler is about to skip the step
    in_training: bool = True  # a loss, a gradient or a buffer is bad, and not only a number that was read
    error: BaseException | None = None  # which has ended the step
    only_evaluation: bool = False  # leave out the training that stands beside it
    step_is_over: bool = False
    group: Group = Group()  # of the ranks that train this model, whether or not they have met

    def entries(self) -> list[Entry]:
        return self.outline.evaluation() if self.only_evaluation else self.outline.to_play()


class Explanation(NamedTuple):
    evidence: IncidentEvidence
    found: Findings | None = None  # None if the step could not be played to its end
    is_the_step: bool = True  # the replay did what the step had done, as far as can be told
    differs: bool = False  # its loss was another
    drew: bool = False
    is_the_scale: bool = False  # a replay with no loss scale was finite

    @staticmethod
    def of_record(record: Record, request: Request) -> "Explanation":
        found = analyse(without_read_outs(record) if request.in_training else record)
        if request.in_training and not found.culprits:
            found = analyse(record)
        if record.raised and not found.raised_on_it:  # so the outputs count again
            found = analyse(record._replace(raised=False, cut_short=None))
        return Explanation(Traced(found), found)

    @property
    def origin(self) -> Origin | None:
        return self.evidence.origin

    @property
    def order(self) -> int | None:
        """Returns the position of the origin in the trace."""
        if self.origin is None or self.found is None or not self.found.culprits:
            return None
        return self.found.culprits[0].event.order

    @property
    def largest_scale(self) -> float | None:
        if self.found is None or not self.is_the_step or self.found.safe_scale is None:
            return None
        return self.found.safe_scale.largest

    @property
    def is_conclusive(self) -> bool:
        """Returns whether the explanation is complete, so that a replay could add nothing."""
        origin = self.origin
        if origin is None or _may_be_the_scale(self):
            return False
        return origin.cause == "other_rank" or (origin.op is not None and origin.cause != "unknown")

    @property
    def blames_the_scale(self) -> bool:
        return self.is_the_scale or (self.origin is not None and self.origin.cause == "loss_scale")

    @property
    def blames_this_rank(self) -> bool:
        return self.origin is not None and self.origin.cause != "other_rank" and not self.blames_the_scale

    @property
    def scale_used(self) -> float:
        """Returns the constant that the loss was multiplied by, or 1.

        A value over 1 shows that the script scales it.
        """
        return max(self.found.record.scale_used or 1.0, 1.0) if self.found else 1.0

    def scale_may_help(self, scale: float | None) -> bool:
        """Returns whether a loss scale below `scale` might make the gradients finite."""
        origin = self.origin
        if scale is not None and scale < _LEAST_SCALE:
            return False
        if origin is None or not self.blames_this_rank:
            return True
        return origin.phase == "backward" and origin.cause in ("overflow", "unknown")


def obstacle_to(request: Request) -> str | None:
    if is_tracing():
        return "it could not be replayed: the step is inside a trace block"
    if request.outline.obstacle:
        return f"it could not be replayed: {request.outline.obstacle}"
    return None


def _unexplained(reason: str, request: Request) -> Explanation:
    return Explanation(Unexplained(reason, request.in_training), is_the_step=False)


class Replayer:
    def __init__(self, names: Names) -> None:
        self._names = names

    def explain(self, request: Request) -> Explanation:
        """Replays the step and explains its failure. Every rank of the request's meeting must call this together."""
        meeting, obstacle = request.meeting, obstacle_to(request)
        if meeting.any("obstacle", obstacle is not None):
            return _unexplained(obstacle or "another rank could not replay it", request)
        units = sum(entry.unit is not None for entry in request.entries())
        together = meeting.ranks if len(meeting.exchange("units", [units])) == 1 else _ALONE
        if not replay_lock.acquire(timeout=-1 if meeting.is_joined else _PATIENCE):
            return _unexplained("another thread was replaying a step of its own", request)
        with ExitStack() as undo:
            undo.callback(replay_lock.release)
            explanation, compiled = self._eager_or_compiled(request, together)
            # An overflow that the scale caused can stand in front of one that it did not.
            scale = request.scale or explanation.scale_used
            if meeting.any("scale", _may_be_the_scale(explanation) and bool(request.scale or scale > 1)):
                unscaled = self._replay(request, together, compiled, divisor=scale)
                if not unscaled.origin:
                    return explanation._replace(is_the_scale=_may_be_the_scale(explanation))
                return unscaled if explanation.blames_the_scale else explanation
            return explanation if together else self._with_writes_to_weights(explanation, request)

    def _eager_or_compiled(self, request: Request, together: Ranks) -> tuple[Explanation, bool]:
        eager = self._replay(request, together)
        if eager.differs and not together:
            eager = self._through_own_calls(request) or eager
        may_differ = private.anything_was_compiled() and compiler.region_frame() is None
        explained, compiles = request.meeting.any_of_each("compiled", eager.origin is not None, may_differ)
        if explained or not compiles or (eager.is_the_step and not request.in_training):
            return eager, False
        compiled = self._replay(request, together, compiled=True)
        if not compiled.origin or compiled.found is None:
            return eager, False
        if eager.found is not None and not eager.found.culprits:
            evidence = Traced(compiled.found, only_when_compiled=True, eager_had_other_masks=eager.drew)
            compiled = compiled._replace(evidence=evidence)
        return compiled, True

    def _through_own_calls(self, request: Request) -> Explanation | None:
        """Replays the step through each subclass's own `__call__`, and uses the result if it gives the step's loss.

        What such a method computes has its own entries, so the first replay skips it. But the method may also set a
        context that the layers read, such as whether they are training.
        """
        modules = [entry for entry in request.entries() if isinstance(entry.unit, torch.nn.Module)]
        plain = {
            entry: entry.function for entry in modules if type(entry.unit).__call__ is not torch.nn.Module.__call__
        }
        if not plain:
            return None
        for entry in plain:
            entry.function = cast(torch.nn.Module, entry.unit)
        explanation = self._replay(request, together=_ALONE)
        if explanation.found is not None and not explanation.differs:
            return explanation
        for entry, function in plain.items():
            entry.function = function
        return None

    def _with_writes_to_weights(self, explanation: Explanation, request: Request) -> Explanation:
        """Replays the script's writes to a bad weight too, because one of them may have corrupted it."""
        origin, outline = explanation.origin, request.outline
        if origin is None or origin.phase != "parameter":
            return explanation
        if not any(entry.role is Role.WRITES_A_WEIGHT for entry in outline.entries):
            return explanation
        written = [weight for weight in outline.loose_weights.values() if not weight.isfinite().all()]
        if not written:
            return explanation
        again = self._replay(request, together=_ALONE, rewritten=written)
        return again if again.origin and again.origin.op else explanation

    def _replay(
        self, request: Request, together: Ranks, compiled: bool = False, divisor: float = 1.0, rewritten: Any = ()
    ) -> Explanation:
        scaler = request.scaler if divisor == 1 else None
        with Attempt() as attempt:
            entries = request.entries()
            if compiled:
                _own_the_gradients(request.outline.trained_weights())
            with torch.inference_mode(False), self._rerun(entries, together) as rerun:
                if world_size() > 1 and not together and rerun.index.is_sharded():
                    return _unexplained("its weights are sharded, and one rank cannot replay alone", request)
                player = Player(entries, rerun, divisor, rewritten)
                record = self._trace(player, request.outline, rerun, request, scaler=scaler, compiled=compiled)
                is_exact = not rewritten and (compiled or not private.anything_was_compiled())
                differs = player.differs(is_exact)
        if attempt.kind:
            return _unexplained(_why_cut_short(attempt), request)
        explanation = Explanation.of_record(record, request)._replace(drew=rerun.drew, differs=differs)
        if player.cut_short_by is not None:
            # What the forward pass made is certain, whatever the rest would have shown.
            if explanation.origin is None or explanation.origin.phase == "backward":
                return _unexplained(_why_cut_short(player.cut_short_by), request)
        if _was_received(explanation, player):
            return Explanation(FromAnotherRank(player.received_in))
        reason = _doubt_about(explanation, player, request)
        if reason is None:
            return explanation
        ranges = explanation.found if explanation.origin is None else None  # those of a finite replay are still of use
        return explanation._replace(evidence=Unexplained(reason, request.in_training, ranges), is_the_step=False)

    def sample(self, outline: Outline, together: Ranks, floor: float) -> Record:
        """Measures the layers' peaks by replaying a forward pass that has just run."""
        entries = outline.to_play()
        if not any(entry.role is Role.BACKWARD for entry in entries):
            entries = list(map(copy.copy, entries))
            for entry in entries:
                entry.modes = entry.modes._replace(grad=False)
        with replay_lock, self._rerun(entries, together) as rerun:
            return self._trace(Player(entries, rerun), outline, rerun, None, floor=floor)

    def _rerun(self, entries: list[Entry], together: Ranks) -> Rerun:
        return Rerun(self._names.model_of(entries), objects_in(entries), together)

    def _trace(self, player: Player, outline: Outline, rerun: Rerun, request: Request | None, **options: Any) -> Record:
        player.prepare(outline.state)
        capture = Capture(self._names.model, supervisor=rerun, hosted=True, **options)
        capture.start()
        error = None
        try:
            if capture.finder:
                for root in cast(NamedRoots, rerun.model).values():
                    capture.adopt(root, True)
            player.play(capture, may_end_early=request is not None and not rerun.together)
            if request is not None and not request.in_training and player.cut_short_by is None:
                error = player.error or request.error
        finally:
            build = capture.finish(error)
            player.error = None
        return build()


def _own_the_gradients(weights: list[Tensor]) -> None:
    """Replaces each gradient that owns its memory with a copy.

    A CUDA graph's `.grad` is that graph's own output, which its next call overwrites. DDP's is a view.
    """
    with private.Quiet():
        for weight in weights:
            gradient = gradient_of(weight)
            if type(gradient) is Tensor and gradient.layout is torch.strided and covers_storage(gradient):
                weight.grad = gradient.clone()


def _why_cut_short(attempt: Attempt) -> str:
    return f"the replay {'ran out of memory' if attempt.lacks_memory else 'could not be completed'} ({attempt.reason})"


def _was_received(explanation: Explanation, player: Player) -> bool:
    """Returns whether the origin is a tensor that another rank had sent, as a pipeline's stages do."""
    if explanation.found is None or not explanation.found.culprits:
        return False
    event = explanation.found.culprits[0].event
    is_from_outside = event.source is not None and event.source.role in _FROM_OUTSIDE
    return is_from_outside and bool(event.stats.kinds & player.in_received & ~player.in_data)


def _may_be_the_scale(explanation: Explanation) -> bool:
    origin = explanation.origin
    if origin is None:
        return False
    if origin.cause == "loss_scale":
        culprits = explanation.found.culprits if explanation.found else ()
        return explanation.largest_scale is None or any(each.origin.cause != "loss_scale" for each in culprits)
    return origin.cause == "unknown" and origin.phase == "backward"


def _doubt_about(explanation: Explanation, player: Player, request: Request) -> str | None:
    """Returns the reason that this replay does not explain the step, or None."""
    outline, found = request.outline, explanation.found
    assert found is not None
    if not found.culprits:
        return _doubt_about_a_finite_replay(explanation, player, request)
    culprit = found.culprits[0]
    if doubt := _doubt_about_a_source(culprit.event, player, outline):
        return doubt
    if culprit.origin.phase == "parameter" and player.writes_a_bad_weight:
        return (
            "the replay found it in a weight that the step writes to, so the step itself may have corrupted that weight"
        )
    if explanation.differs:
        return "the replay gave a different loss from the original step: the step may use state that was not recorded"
    if outline.changed_by_a_hook and culprit.origin.phase == "backward":
        return "one of the script's hooks changed a gradient, and a replay does not run those hooks"
    return None


def _doubt_about_a_finite_replay(explanation: Explanation, player: Player, request: Request) -> str | None:
    if request.outline.has_lost_a_unit() or player.in_the_unseen:
        return "it was made outside the recorded part of the step"
    if request.in_training or explanation.differs:
        return (
            f"the replay did not reproduce it: {request.outline.gap or 'the step may use state that was not recorded'}"
        )
    return None


def _doubt_about_a_source(event: Event, player: Player, outline: Outline) -> str | None:
    """Returns the reason to doubt an origin that no op of the replay made, or None."""
    if event.source is None or event.source.role not in _FROM_OUTSIDE:
        return None
    if (outline.gap and event.between is None) or event.stats.kinds & player.in_the_unseen:
        return (
            "it was made in code that was not recorded: "
            f"{outline.gap or 'that code ran before the recorded part of the step'}"
        )
    if event.source.role == "outside" and not event.stats.kinds & player.in_data:
        return "the replay found it in model state that the step itself may have corrupted"
    return None
