"""The whole report as one picture: the verdict on top, then the graph, the legend and the charts."""

import math
from collections.abc import Callable

from ..._data.diagnosis import Diagnosis
from ..._data.failures import Guard
from ..._data.formats import printable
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
    shorten,
    text_width,
    wrap,
)
from ..text import first_lines_of_code, headline, verdict_rows
from .charts import draw_layers
from .graph import Picture, draw_graph, swatch
from .history import draw_history

MAX_SIDE = 1600
_MARGIN, _GUTTER, _SIDE = 24, 32, 420
_MIN_WIDTH = 1000
_VERDICT_LINES = 22
_EMPTY = Picture(0, 0, "")


class Drawing:
    """A report's picture. Its graph is laid out once, however often it is shown or saved."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis, self.guard = diagnosis, Guard()  # the verdict is worth more than any picture
        top = _MARGIN + _verdict(diagnosis, _MIN_WIDTH - 2 * _MARGIN).height
        self.graph = self.attempt("graph", lambda: self._graph(MAX_SIDE - top - _MARGIN - 4))

    def attempt(self, what: str, draw: Callable[[], Picture]) -> Picture:
        with self.guard(f"draw the {what}"):
            return draw()
        return _EMPTY

    def _graph(self, height: float) -> Picture:
        picture, note = draw_graph(self.diagnosis, MAX_SIDE - 2 * _MARGIN - _GUTTER - _SIDE - 4, height)
        if note:
            self.guard.note(note)
        return picture


def to_svg(drawing: Drawing, with_verdict: bool = True) -> str:
    diagnosis, graph, attempt = drawing.diagnosis, drawing.graph, drawing.attempt
    side_width = _SIDE if diagnosis.modules else _MIN_WIDTH - 2 * _MARGIN
    legend_and_chart = [
        _legend(diagnosis, graph.damage) if graph.body else _EMPTY,
        attempt("chart", lambda: draw_layers(diagnosis, _SIDE)),
    ]
    history = attempt("history", lambda: draw_history(diagnosis, side_width))
    side = [history, *legend_and_chart] if diagnosis.onset else [*legend_and_chart, history]
    side.append(_paragraph(" ".join(drawing.guard.notes), side_width))
    width = max(_MIN_WIDTH, math.ceil(graph.width) + 2 * _MARGIN + _GUTTER + _SIDE)
    verdict = _verdict(diagnosis, width - 2 * _MARGIN) if with_verdict else _EMPTY
    top = _MARGIN + verdict.height
    left = width - _MARGIN - side_width
    placed = [(_MARGIN, float(_MARGIN), verdict), ((left - _GUTTER + _MARGIN - graph.width) / 2, top, graph)]
    y = top
    for picture in side:
        if picture.body and y + picture.height <= MAX_SIDE - _MARGIN:
            placed.append((left, y, picture))
            y += picture.height + _MARGIN
    height = math.ceil(max(y, top + graph.height + _MARGIN))
    groups = [f'<g transform="translate({x:.1f},{y:.1f})">\n{p.body}\n</g>' for x, y, p in placed if p.body]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="{FONT}" role="img">',
            f"<title>{escape(headline(diagnosis))}</title>",
            f'<rect width="{width}" height="{height}" fill="{PAPER}"/>',
            *groups,
            "</svg>\n",
        ]
    )


def _verdict(diagnosis: Diagnosis, width: float) -> Picture:
    title = headline(diagnosis)
    size = 18 if max(text_width(word, 18, True) for word in title.split() or [""]) < width else 11
    parts, y = [], -4.0
    for line in wrap(title, width, size, True)[:4]:
        y += 23
        parts.append(label(0, y, line, size, accent(diagnosis), 'font-weight="bold"'))
    y += 6
    rows = []
    for row in verdict_rows(diagnosis):
        if row.text:
            first, *rest = wrap(printable(plain(row.text, quote="")), width - 70, 13)[:4]
            rows += [(row.label, first), *(("", line) for line in rest)]
        else:
            rows += [("", shorten(line, width - 70, 13)) for line in first_lines_of_code(row)]
    if len(rows) > _VERDICT_LINES:
        rows[_VERDICT_LINES - 1 :] = [("", "… and more, in the HTML report.")]
    for name, line in rows:
        y += 20 if name else 17
        if name:
            parts.append(label(0, y, name[:9], 13, MUTED, 'font-weight="bold"'))
        parts.append(label(70, y, line, 13))
    parts.append(f'<line x1="0" y1="{y + 14:.1f}" x2="{width:.1f}" y2="{y + 14:.1f}" stroke="{RULE}"/>')
    return Picture(width, y + 32, "\n".join(parts))


def _legend(diagnosis: Diagnosis, damage: str | None) -> Picture:
    title, meanings = legend(diagnosis)
    parts, y = [label(0, 13, f"Legend: {title}", 13, INK, 'font-weight="bold"')], 24
    for risk, meaning in meanings.items():
        look = RISKS[risk]
        parts += [swatch(risk, 1, y, 30, 16), label(16, y + 12, look.mark, 11, look.ink, 'text-anchor="middle"')]
        parts.append(label(42, y + 12, f"{risk}: {meaning}"))
        y += 22
    parts += [
        swatch("ok", 1, y, 27, 13, True),
        label(42, y + 12, "folded block: shows the worst inside"),
    ]
    if damage:
        y += 22
        backward = damage == "backward"
        arrow = f"M32,{y + 8}h-24m2,-3l-6,3l6,3z" if backward else f"M1,{y + 8}h24m-2,-3l6,3l-6,3z"
        parts.append(f'<path d="{arrow}" stroke="{VERMILION}" stroke-width="2" fill="{VERMILION}"/>')
        way = "backward, in the gradients" if backward else "forward, with the data"
        parts.append(label(42, y + 12, f"the way the damage ran: {way}"))
    return Picture(_SIDE, y + 18, "\n".join(parts))


def _paragraph(text: str, width: float) -> Picture:
    lines = wrap(text, width, 12) if text else []
    texts = [label(0, 12 + 16 * at, line, 12, MUTED) for at, line in enumerate(lines)]
    return Picture(width, 16 * len(lines), "\n".join(texts))
