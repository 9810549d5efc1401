"""Puts a report or a run together as one SVG: the text on top, and the graph and the charts below it."""

import math
from collections.abc import Callable, Sequence

from ..._data.diagnosis import Diagnosis
from ..._data.failures import Guard
from ..._data.formats import printable
from ..._data.history import RunHistory
from ..._data.verdict import plain
from ..style import (
    FONT,
    INK,
    MUTED,
    PAPER,
    RISKS,
    RULE,
    VERMILION,
    accent,
    escape,
    label,
    legend,
    run_accent,
    shorten,
    text_width,
    wrap,
)
from ..text import first_lines_of_code, headline, run_headline, run_summary, verdict_rows
from .charts import draw_layers
from .graph import Picture, draw_graph, swatch
from .history import marks_of, report_timeline, run_timeline
from .marks import BOLD
from .peaks import Peaks
from .steps import span_text
from .timeline import draw_timeline

MAX_SIDE = 1600
_MARGIN, _GUTTER, _SIDE, _TIMELINE = 24, 32, 420, 760
_MIN_WIDTH = 1000
_VERDICT_LINES, _REPORT_LINES = 22, 3
_EMPTY = Picture(0, 0, "")
Placed = tuple[float, float, Picture]  # a picture, after the x and y of its corner


class Drawing:
    """Holds a report's graph, so that it is laid out only once, however often it is shown or saved."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis, self.guard = diagnosis, Guard()  # a picture that fails must not take the verdict with it
        top = _MARGIN + _verdict(diagnosis, _MIN_WIDTH - 2 * _MARGIN).height
        self.graph = self.attempt("graph", lambda: self._graph(MAX_SIDE - top - _MARGIN - 4))

    def attempt(self, what: str, draw: Callable[[], Picture]) -> Picture:
        with self.guard(f"draw the {what}"):
            return draw()
        return _EMPTY

    def _graph(self, height: float) -> Picture:
        width = MAX_SIDE - 2 * _MARGIN - _GUTTER - _side_width(self.diagnosis) - 4
        picture, note = draw_graph(self.diagnosis, width, height)
        if note:
            self.guard.add_note(note)
        return picture


def to_svg(drawing: Drawing, with_verdict: bool = True) -> str:
    """Returns the picture of a report."""
    diagnosis, graph, attempt = drawing.diagnosis, drawing.graph, drawing.attempt
    side_width = _side_width(diagnosis)
    legend_and_chart = [
        _legend(*legend(diagnosis), graph.damage) if graph.body else _EMPTY,
        attempt("chart", lambda: draw_layers(diagnosis, _SIDE)),
    ]
    history = attempt("history", lambda: draw_timeline(report_timeline(diagnosis), side_width))
    history_leads = diagnosis.onset or diagnosis.layer_history
    side = [history, *legend_and_chart] if history_leads else [*legend_and_chart, history]
    side.append(note_picture(" ".join(drawing.guard.notes), side_width))
    width = max(_MIN_WIDTH, math.ceil(graph.width) + 2 * _MARGIN + (_GUTTER if graph.body else 0) + side_width)
    verdict = _verdict(diagnosis, width - 2 * _MARGIN) if with_verdict else _EMPTY
    top = _MARGIN + verdict.height
    left = width - _MARGIN - side_width
    placed: list[Placed] = [(_MARGIN, _MARGIN, verdict), ((left - _GUTTER + _MARGIN - graph.width) / 2, top, graph)]
    y = top
    for picture in side:
        if picture.body and (y == top or y + picture.height <= MAX_SIDE - _MARGIN):
            placed.append((left, y, picture))
            y += picture.height + _MARGIN
    return _document(headline(diagnosis), width, placed)


def _side_width(diagnosis: Diagnosis) -> int:
    """Returns the width of the charts beside the graph. A heat map needs space for the names of its rows."""
    if not diagnosis.modules:
        return _MIN_WIDTH - 2 * _MARGIN
    return _TIMELINE if diagnosis.layer_history else _SIDE


def run_to_svg(histories: Sequence[RunHistory]) -> str:
    """Returns the picture of a run: its timeline, and the model's graph at the last sampled step."""
    timeline = run_timeline(histories)
    peaks = timeline.peaks
    chart = draw_timeline(timeline, _TIMELINE if peaks.modules else _MIN_WIDTH - 2 * _MARGIN)
    side = _graph_of_a_run(peaks, chart.height) if peaks.modules else []
    side_width = max((picture.width for picture in side), default=0)
    width = max(_MIN_WIDTH, math.ceil(chart.width + (_GUTTER + side_width if side else 0)) + 2 * _MARGIN)
    lines = [line for text in run_summary(histories) for line in wrap(text, width - 2 * _MARGIN, 13)[:3]]
    reports = [mark for mark in marks_of(histories) if mark.kind == "report"][:_REPORT_LINES]
    lines += [shorten(f"Report at step {mark.step:,}: {mark.text}", width - 2 * _MARGIN, 13) for mark in reports]
    title = run_headline(histories)
    heading = _heading(title, run_accent(histories), [("", line) for line in lines], width - 2 * _MARGIN, 0)
    y = _MARGIN + heading.height
    placed: list[Placed] = [(_MARGIN, _MARGIN, heading), (_MARGIN, y, chart)]
    for picture in side:
        placed.append((width - _MARGIN - side_width, y, picture))
        y += picture.height + 12
    return _document(title, width, placed)


def _graph_of_a_run(peaks: Peaks, height: float) -> list[Picture]:
    """Returns the title, the graph, the legend and any note, from top to bottom."""
    model, guard = peaks.at_last_sample(), Guard()
    title = Picture(_SIDE, 14, label(0, 13, f"The model at {span_text(peaks.samples[-1])}", 13, INK, BOLD))
    with guard("draw the graph"):
        graph, note = draw_graph(model, MAX_SIDE - 2 * _MARGIN - _GUTTER - _TIMELINE - 4, max(height - 100, 900))
        return [title, graph, _legend(*legend(model, peaks.possible_risks), None), note_picture(note or "", _SIDE)]
    return [note_picture(" ".join(guard.notes), _SIDE)]


def _document(title: str, width: int, placed: list[Placed]) -> str:
    height = math.ceil(max((y + picture.height for _, y, picture in placed if picture.body), default=0)) + _MARGIN
    groups = [f'<g transform="translate({x:.0f},{y:.0f})">\n{p.body}\n</g>' for x, y, p in placed if p.body]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="{FONT}" role="img">',
            f"<title>{escape(title)}</title>",
            f'<rect width="{width}" height="{height}" fill="{PAPER}"/>',
            *groups,
            "</svg>\n",
        ]
    )


def _verdict(diagnosis: Diagnosis, width: float) -> Picture:
    rows = []
    for row in verdict_rows(diagnosis):
        if row.text:
            first, *rest = wrap(printable(plain(row.text, quote="")), width - 70, 13)[:4]
            rows += [(row.label, first), *(("", line) for line in rest)]
        else:
            rows += [("", shorten(line, width - 70, 13)) for line in first_lines_of_code(row)]
    if len(rows) > _VERDICT_LINES:
        rows[_VERDICT_LINES - 1 :] = [("", "The HTML report has the rest.")]
    return _heading(headline(diagnosis), accent(diagnosis), rows, width, 70)


def _heading(title: str, colour: str, rows: list[tuple[str, str]], width: float, indent: float) -> Picture:
    """Draws a title, and under it rows of a label and a line of text."""
    size = 18 if max(text_width(word, 18, True) for word in title.split() or [""]) < width else 11
    parts, y = [], -4.0
    for line in wrap(title, width, size, True)[:4]:
        y += 23
        parts.append(label(0, y, line, size, colour, BOLD))
    y += 6
    for name, line in rows:
        y += 20 if name else 17
        if name:
            parts.append(label(0, y, name[:9], 13, MUTED, BOLD))
        parts.append(label(indent, y, line, 13))
    parts.append(f'<line x1="0" y1="{y + 14:.1f}" x2="{width:.1f}" y2="{y + 14:.1f}" stroke="{RULE}"/>')
    return Picture(width, y + 32, "\n".join(parts))


def _legend(title: str, meanings: dict[str, str], damage: str | None) -> Picture:
    parts, y = [label(0, 13, f"Legend: {title}", 13, INK, BOLD)], 24
    for risk, meaning in meanings.items():
        look = RISKS[risk]
        parts += [swatch(risk, 1, y, 30, 16), label(16, y + 12, look.mark, 11, look.ink, 'text-anchor="middle"')]
        parts.append(label(42, y + 12, f"{risk}: {meaning}"))
        y += 22
    parts += [
        swatch("ok", 1, y, 27, 13, True),
        label(42, y + 12, "a folded block shows the worst layer in it"),
    ]
    if damage:
        y += 22
        backward = damage == "backward"
        arrow = f"M32,{y + 8}h-24m2,-3l-6,3l6,3z" if backward else f"M1,{y + 8}h24m-2,-3l6,3l-6,3z"
        parts.append(f'<path d="{arrow}" stroke="{VERMILION}" stroke-width="2" fill="{VERMILION}"/>')
        way = "backward, in the gradients" if backward else "forward, with the data"
        parts.append(label(42, y + 12, f"the inf/NaN spread {way}"))
    return Picture(_SIDE, y + 18, "\n".join(parts))


def note_picture(text: str, width: float) -> Picture:
    """Draws a paragraph of small grey text."""
    lines = wrap(text, width, 12) if text else []
    texts = [label(0, 12 + 16 * at, line, 12, MUTED) for at, line in enumerate(lines)]
    return Picture(width, 16 * len(lines), "\n".join(texts))
