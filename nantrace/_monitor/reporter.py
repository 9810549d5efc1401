"""From an explained failure to a finished report: its onset, the search for its fix, and a rescue's part in it."""

import dataclasses
from typing import Any, NamedTuple

from .._data.diagnosis import Diagnosis, StepWarning
from .._data.findings import Findings, Proof
from .._data.verdict import Row
from .._flight import FlightRecorder
from .._outline import Outline
from .._report import Report
from .._rerun import names_to_paste
from .._torch.model import rank
from .._wording import describe_search_in_a_run, rescue
from .explainer import Explanation, Request
from .onsets import Onsets
from .outcomes import Attachments
from .prover import MOST_SECONDS, Searched, can_be_searched, search_for_a_fix
from .ranks import Ranks
from .run_log import RunLog


class _ProvenFix(NamedTuple):
    modules: list[str]
    scale: float | None


class Reporter:
    def __init__(self, run: RunLog, flight: FlightRecorder, outline: Outline) -> None:
        self.run, self.outcomes, self.flight = run, run.outcomes, flight
        self.onsets = Onsets(flight, run.explainer, outline)
        self.warnings: list[StepWarning] = []  # of the run so far, which go into each report
        self._incurable: set[Any] = set()  # origins that no precision cures

    def publish(
        self,
        diagnosis: Diagnosis,
        step: int,
        attachments: Attachments,
        is_last: bool = False,
        awaits_a_fix: bool = False,
    ) -> Report:
        history = diagnosis.history or self.flight.moments({})
        warnings = (*diagnosis.warnings, *self.warnings)
        diagnosis = dataclasses.replace(diagnosis, step=step, rank=rank(), history=history, warnings=warnings)
        return self.outcomes.add(diagnosis, attachments, is_last, awaits_a_fix)

    def publish_and_prove(
        self,
        diagnosis: Diagnosis,
        attachments: Attachments,
        explanation: Explanation,
        request: Request,
        is_last: bool = False,
    ) -> Report:
        """The verdict comes first, since the search takes time and may be cut short. Every rank that votes is here."""
        is_searchable = can_be_searched(explanation)
        report = self.publish(diagnosis, request.step, attachments, is_last, awaits_a_fix=is_searchable)
        is_new = report in self.outcomes.reports and report.fix is None
        searched = None
        if is_searchable and explanation.found and (is_new or self._may_rescue(explanation.found)):
            searched = search_for_a_fix(self.run.explainer, request, explanation.found)
            self._add_fix(report, searched, explanation.found)
        self._apply(_fixes_of_all(request.ranks, searched), report, request)
        return report

    def _may_rescue(self, found: Findings) -> bool:
        return self.run.rescue is not None and _place_of(found) not in self._incurable

    def _add_fix(self, report: Report, searched: Searched | None, found: Findings) -> None:
        diagnosis = report._diagnosis
        if searched is None or not isinstance(searched.result, Proof):
            self._incurable.add(_place_of(found))
        if searched is not None:
            pasted = names_to_paste(searched.model, searched.modules)
            fix = describe_search_in_a_run(searched.result, pasted, diagnosis.onset)
            diagnosis = dataclasses.replace(diagnosis, fix=fix)
        self.outcomes.amend(report, diagnosis)

    def _apply(self, fixes: list[_ProvenFix], report: Report, request: Request) -> None:
        """All the ranks' fixes on each, so that they stay alike. One that is on its own must not change its model."""
        is_alone_among_others = rank() is not None and not request.ranks.are_voting and request.outline.is_distributed()
        if self.run.rescue is None or not fixes or is_alone_among_others:
            return
        modules = list(dict.fromkeys(name for fix in fixes for name in fix.modules))
        scale = min((fix.scale for fix in fixes if fix.scale), default=None)
        model = self.run.explainer.model_of(request.entries())
        new_scale = self.run.rescue.apply(model, modules, request.scaler, scale)
        self.tell(report, rescue.applied(modules, new_scale))

    def tell(self, report: Report, news: Row, step: int | None = None) -> None:
        """Add a row to a report. If it only repeats another, and so is not kept, the row is logged all the same."""
        if report in self.outcomes.reports and step in (None, report.step):
            diagnosis = report._diagnosis
            self.outcomes.amend(report, dataclasses.replace(diagnosis, verdict=(*diagnosis.verdict, news)))
        else:
            self.outcomes.log_row(report.step if step is None else step, news)

    def note_buffers_restored(self, report: Report) -> None:
        """Its warning that they stay spoilt no longer holds."""
        diagnosis = report._diagnosis
        warnings = tuple(warning for warning in diagnosis.warnings if warning.kind != "poisoned_state")
        if warnings != diagnosis.warnings:
            self.outcomes.amend(report, dataclasses.replace(diagnosis, warnings=warnings))

    def note_stall(self, step: int) -> None:
        """The first of the skipped steps may have been reported before it was known that the rest would follow."""
        report = self.outcomes.latest
        if report is None or report.onset is not None:
            return
        diagnosis = self.onsets.add_a_stall(report._diagnosis, step)
        if diagnosis.onset is not None:
            self.outcomes.amend(report, diagnosis, since=step)


def _fixes_of_all(ranks: Ranks, searched: Searched | None) -> list[_ProvenFix]:
    """Those that keep a module in fp32. It waits for the ranks that are still searching."""
    own = None
    if searched is not None and isinstance(searched.result, Proof):
        own = _ProvenFix(searched.result.modules, searched.result.scale)
    fixes = [_ProvenFix(*each) for each in ranks.share(own, after=MOST_SECONDS) if each is not None]
    return [fix for fix in fixes if fix.modules]


def _place_of(found: Findings) -> Any:
    origin = found.origin
    if origin is None:
        return None
    return origin.module, origin.op, origin.cause, origin.line
