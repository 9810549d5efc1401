"""An inf or NaN outside a training step: in a number that the script reads, a model's output, or its last moments."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._data.diagnosis import Diagnosis
from .._data.failures import is_out_of_memory
from .._measure import is_finite
from .._monitor import Attachments, Checkup, Explanation, Ranks, Request
from .._outline import Outline, Role
from .._torch import private
from .._torch.devices import is_device_failure
from .._torch.tensors import plain_storage
from .console import log

if TYPE_CHECKING:
    from .monitor import ScriptMonitor

_HELD = 4  # tensors that are followed up


class Numbers:
    def __init__(self, monitor: ScriptMonitor) -> None:
        self.monitor = monitor
        # Where a NaN was born that the script still holds, as in a running total. It is harm only once that is read.
        self._suspected: tuple[Diagnosis, Attachments] | None = None

    def look_at_what_is_held(self) -> None:
        """Before the entries that made it are forgotten."""
        monitor, outline = self.monitor, self.monitor.outline
        if self._suspected is not None or not outline.called or monitor.step.passes:
            return
        with monitor.guard("look at the script's tensors"):
            with private.Quiet():
                held = [tensor for tensor in outline.alive() if plain_storage(tensor) is not None and tensor.numel()]
                bad = [] if is_finite(held) else [tensor for tensor in held if not tensor.amax() < torch.inf]
                if bad:
                    outline.output_peaks.append(bad[0].amax())
            for tensor in bad[:_HELD]:
                outline.add(Role.READS, _read_total, (tensor,), {})
                _read_total(tensor)  # for a live trace

    def judge(self, request: Request, checkup: Checkup) -> None:
        monitor, outline = self.monitor, request.outline
        request = request._replace(only_evaluation=not checkup.bad_number)
        if not request.ranks.any(monitor.triage.spend_on_numbers(_places_in(outline))):
            return
        explanation = monitor.explain(request)
        if explanation.origin is None:
            self._judge_unexplained(explanation, request, checkup.bad_output)
        elif explanation.blames_the_scale:
            return
        elif outline.bad_reads or _harmed(explanation) != {"metric"}:
            diagnosis, attachments = monitor.attach_to(explanation)
            monitor.reporter.publish_and_prove(diagnosis, attachments, explanation, request._replace(ranks=Ranks()))
            monitor.training.keep_the_ledger()
        else:
            self._suspected = monitor.attach_to(explanation)

    def _judge_unexplained(self, explanation: Explanation, request: Request, bad_output: bool) -> None:
        monitor = self.monitor
        if explanation.is_the_step or not (request.outline.bad_reads or bad_output):
            return
        if self._suspected is not None:
            if request.outline.bad_reads:
                self._publish(*self._suspected, request.step)
                self._suspected = None
        elif not monitor.outcomes.failures and not monitor.triage.skipped_in_a_row:  # or it is left from that step
            self._publish(*monitor.attach_to(explanation), request.step)

    def _publish(self, diagnosis: Diagnosis, attachments: Attachments, step: int) -> None:
        self.monitor.reporter.publish(diagnosis, step, attachments)
        self.monitor.training.keep_the_ledger()

    def conclude(self, ending: BaseException | None) -> None:
        """Of the script, or of its thread."""
        monitor, error = self.monitor, _error_behind(ending)
        if error is not None and is_device_failure(error):
            command = f"nantrace run --from-step {monitor.triage.steps} {monitor.explainer.command}"
            log.error(
                "nantrace: The device failed, so nothing can be replayed. If a NaN did that, `%s` names it.", command
            )
            return
        reports_before, failed_before = len(monitor.outcomes.reports), monitor.triage.failed
        self.look_at_what_is_held()
        monitor.end_stretch(None if error is None or is_out_of_memory(error) else error)
        monitor.training.keep_the_ledger()
        if error is None or monitor.triage.failed > failed_before:  # a failed step's report says enough
            return
        if len(monitor.outcomes.reports) > reports_before:
            log.error("nantrace: The script died soon after that. Its %s may have come of it.", type(error).__name__)
        elif isinstance(error, OverflowError):
            self._explain_overflow_error()

    def _explain_overflow_error(self) -> None:
        """As when the script works out a perplexity."""
        monitor = self.monitor
        with monitor.judging("tell why the script died"):
            if (diagnosis := monitor.reporter.onsets.at_an_overflow_error()) is not None:
                self._publish(diagnosis, Attachments(), monitor.triage.steps - 1)
        if monitor.flight.track.history.episode is not None:
            log.error("nantrace: The script died of an OverflowError after the run had diverged, as reported above.")


def _places_in(outline: Outline) -> set[Hashable]:
    """Where the script read an inf or NaN, or met an exception. None stands for anywhere else."""
    places: set[Hashable] = {place[:2] if place else None for place in (*outline.bad_reads, *outline.raised_at)}
    return places or {None}


def _read_total(tensor: Tensor) -> float:
    return tensor.detach().sum().item()


def _harmed(explanation: Explanation) -> set[str]:
    damage = explanation.found.damage if explanation.found else None
    return set(damage.harmed) if damage else set()


def _error_behind(ending: BaseException | None) -> Exception | None:
    """A script may catch an error only to exit."""
    if isinstance(ending, SystemExit) and ending.code:
        ending = ending.__context__
    return ending if isinstance(ending, Exception) else None
