"""Chooses what a timeline shows, for a whole run and for the steps before a report."""

import dataclasses
import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from operator import attrgetter

from ..._data.diagnosis import Diagnosis, Moment
from ..._data.history import Mark, RunHistory, StepRow
from ..style import BLUE, GREEN, INK, OCHRE, VERMILION
from .curves import Curve, Panel, extremes_by_span
from .marks import cross, large_dot, square, triangle, upright_bar
from .peaks import Peaks
from .steps import StepSpan, split_into_spans
from .timeline import Callout, Lane, LaneEvent, Timeline

_RANK_COLOURS = (BLUE, OCHRE, GREEN, VERMILION)
_MOST_VALUES = 9000  # of all the curves together
_MOST_MARKS, _LONGEST_TEXT = 80, 200
_LEAST_SAMPLES = 4
_RATE_JUMP = 20
StepRows = Sequence[StepRow] | Sequence[Moment]


def run_timeline(histories: Sequence[RunHistory]) -> Timeline:
    """Describes a whole run. Each rank's loss gets a curve, or shares one with its neighbours if there are many."""
    rows = _steps_of(histories)
    ranks = sorted((history for history in histories if history.steps), key=lambda history: history.rank or 0)
    count = min(len(ranks), len(_RANK_COLOURS))
    spans = split_into_spans({row.step for row in rows}, _MOST_VALUES // (count + 2))
    losses = []
    for at, colour in enumerate(_RANK_COLOURS[:count]):
        group = ranks[len(ranks) * at // count : len(ranks) * (at + 1) // count]
        name = f"rank {group[0].rank}" if len(group) == 1 else f"ranks {group[0].rank}–{group[-1].rank}"
        curve = _curve(rows if count == 1 else _steps_of(group), "loss", colour, spans)
        losses.append(curve._replace(ranks=name) if len(histories) > 1 else curve)
    marks = marks_of(histories)
    kinds = (("report", large_dot, VERMILION), ("rescue", triangle, GREEN), ("restart", square, INK))
    lanes = [
        Lane(kind, shape, [LaneEvent(mark.step, mark.text, mark.page) for mark in marks if mark.kind == kind], colour)
        for kind, shape, colour in kinds
    ]
    has_a_loss = [history for history in ranks if any(row.loss is not None for row in history.steps)]
    lanes += [_skips(rows, spans), _missing_losses((row for each in has_a_loss for row in each.steps), spans)]
    return Timeline("", spans, lanes, [_loss(losses), _rate(rows, spans), _scale(rows, spans)], Peaks(histories))


def marks_of(histories: Sequence[RunHistory]) -> list[Mark]:
    """Lists the marks of all ranks by step. Of too many of one kind, it keeps the first and the last ones."""
    ranks: dict[Mark, list[int | None]] = {}
    for history in histories:
        for mark in history.marks:
            ranks.setdefault(mark, []).append(history.rank)
    by_kind: dict[str, list[Mark]] = {}
    for mark in sorted(ranks, key=attrgetter("step")):
        by_kind.setdefault(mark.kind, []).append(mark)
    kept = []
    for marks in by_kind.values():
        if len(marks) > _MOST_MARKS:
            marks[_MOST_MARKS // 2 : -_MOST_MARKS // 2] = []
        for mark in marks:
            text = mark.text if len(mark.text) <= _LONGEST_TEXT else f"{mark.text[:_LONGEST_TEXT]}…"
            if len(histories) > 1 and len(ranks[mark]) == 1:
                text = f"{text} (rank {ranks[mark][0]})"
            kept.append(dataclasses.replace(mark, text=text))
    return sorted(kept, key=attrgetter("step"))


def report_timeline(diagnosis: Diagnosis) -> Timeline:
    """Describes the steps before a report. The rate and the evidence are shown only if it has an onset."""
    rows, onset = sorted(diagnosis.history, key=attrgetter("step")), diagnosis.onset
    spans = split_into_spans({row.step for row in rows}, _MOST_VALUES // 4)
    panels, callouts = [_loss([_curve(rows, "loss", BLUE, spans)])], []
    peaks = _recent_peaks(diagnosis, rows[0].step if rows else 0)
    first = min((step for step, _ in (*spans[:1], *peaks.samples[:1])), default=0)
    if diagnosis.step is not None and diagnosis.step >= first:
        callouts.append(Callout("reported", diagnosis.step, f"this report: step {diagnosis.step:,}", VERMILION, "2 2"))
    if onset is not None:
        text = (
            f"began at step {onset.step:,}, before this chart" if onset.step < first else f"began: step {onset.step:,}"
        )
        callouts.append(Callout("onset", onset.step, text, INK, "5 3"))
        evidence = Panel(diagnosis.evidence_name, [_curve(rows, "evidence", VERMILION, spans)], 96, 8, is_sampled=True)
        panels += [_rate(rows, spans), evidence]
    lanes = [_skips(rows, spans), _missing_losses(rows, spans)]
    return Timeline("The run so far", spans, lanes, [*panels, _scale(rows, spans)], peaks, tuple(callouts))


def _recent_peaks(diagnosis: Diagnosis, first: int) -> Peaks:
    """Leaves out the samples from before step `first`, but for the few that a heat map needs."""
    sampled = sorted({row.step for layer in diagnosis.layer_history for row in layer.rows})
    first = min([first, *sampled[-_LEAST_SAMPLES:]])
    layers = tuple(
        dataclasses.replace(layer, rows=tuple(row for row in layer.rows if row.step >= first))
        for layer in diagnosis.layer_history
    )
    return Peaks([RunHistory(layers=layers)])


def _steps_of(histories: Sequence[RunHistory]) -> list[StepRow]:
    return sorted((row for history in histories for row in history.steps), key=attrgetter("step"))


def _curve(rows: StepRows, field: str, colour: str, spans: list[StepSpan]) -> Curve:
    return Curve(colour, extremes_by_span([row.step for row in rows], list(map(attrgetter(field), rows)), spans))


def _loss(curves: list[Curve]) -> Panel:
    return Panel("loss", curves, 96, log_above=12, missing="no finite value")


def _rate(rows: StepRows, spans: list[StepSpan]) -> Panel:
    """Makes the rate's panel. A jump gets a log axis. A warm-up or a decay does not, though it comes near zero."""
    curve = _curve(rows, "rate", INK, spans)
    rates = sorted(high for _, high in filter(None, curve.values))
    has_a_jump = bool(rates) and rates[-1] > _RATE_JUMP * rates[len(rates) // 4]
    return Panel("learning rate", [curve], 56, log_above=1 if has_a_jump else math.inf)


def _scale(rows: StepRows, spans: list[StepSpan]) -> Panel:
    return Panel("loss scale", [_curve(rows, "scale", GREEN, spans)], 56, in_powers_of_two=True)


def _skips(rows: StepRows, spans: list[StepSpan]) -> Lane:
    return Lane("update skipped", upright_bar, _first_in_each_span([row.step for row in rows if row.skipped], spans))


def _missing_losses(rows: Iterable[StepRow | Moment], spans: list[StepSpan]) -> Lane:
    return Lane("no finite loss", cross, _first_in_each_span([row.step for row in rows if row.loss is None], spans))


def _first_in_each_span(steps: list[int], spans: list[StepSpan]) -> list[LaneEvent]:
    starts = [first for first, _ in spans]
    return [
        LaneEvent(step, "") for step in sorted({bisect_right(starts, step): step for step in reversed(steps)}.values())
    ]
