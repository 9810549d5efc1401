"""Draws the folded model graph, folding further until it fits."""

import math
import time
from typing import Any, NamedTuple

from ..._data.diagnosis import Diagnosis
from ..style import MUTED, PAPER, RISKS, RULE, VERMILION, WIRE, label, look_of, shorten, text_width
from .edges import Edge, damage_along, find_edges, find_reused_modules
from .layout import GraphLayout, LayoutError, Point, Rectangle, in_rows, lay_out, to_dot
from .view import Box, Frame, GraphView, Tree, build_view

TIMEOUT = 10.0  # seconds, for all layouts together
# (boxes on each level, levels opened), from the most detail to the least.
_DETAIL = ((14, 6), (10, 6), (7, 5), (5, 4), (3, 3), (3, 1))
_RANK_HEIGHT = 62
_MIDDLE = 'text-anchor="middle"'


class Picture(NamedTuple):
    """SVG elements with their top left corner at (0, 0)."""

    width: float
    height: float
    body: str
    damage: str | None = None  # for a graph, the way that its damage arrows point
    data: dict[str, Any] | None = None  # for a chart, what the page's script needs to know about it


def draw_graph(diagnosis: Diagnosis, width: float, height: float) -> tuple[Picture, str | None]:
    """Returns the picture, and a note on anything that it leaves out."""
    deadline, note = time.monotonic() + TIMEOUT, "the graph is too large"
    for detail in _DETAIL:
        view = build_view(diagnosis, *detail)
        if not view.boxes:
            return Picture(0, 0, ""), None
        if reused := find_reused_modules(diagnosis, Tree(diagnosis), view):
            view = build_view(diagnosis, *detail, without=reused)
        edges = find_edges(diagnosis, view)
        if _longest_chain(edges) * _RANK_HEIGHT > height and detail != _DETAIL[-1]:
            continue
        rows = [_rows(box, width) for box in view.boxes]
        titles = [_fitted(frame.title) for frame in view.frames]
        try:
            dot = to_dot(view, edges, list(map(_size, rows)), [text_width(title, 12) for title in titles])
            layout = lay_out(dot, view, edges, max(deadline - time.monotonic(), 0.0))
        except (LayoutError, ImportError) as error:
            note = str(error)
            break
        if layout.width <= width and layout.height <= height:
            names = ", ".join(sorted(reused)[:4])
            left_out = f"These reused modules have no weights, and are left out: {names}." if reused else None
            return _draw(diagnosis, view, edges, rows, layout), left_out
    view = build_view(diagnosis, 5, 3)
    rows = [_rows(box, width) for box in view.boxes]
    note = f"No layout was made ({note}). The boxes are in order of first call, with no edges."
    return _draw(diagnosis, view, [], rows, in_rows(list(map(_size, rows)), min(width, 900))), note


def _longest_chain(edges: list[Edge]) -> int:
    length: dict[int, int] = {}
    for _ in edges:
        for tail, head, kind in edges:
            if kind == "main":
                length[head] = max(length.get(head, 1), length.get(tail, 1) + 1)
    return max(length.values(), default=1)


BoxRow = tuple[str, int, bool]  # text, size, bold


def _rows(box: Box, width: float) -> list[BoxRow]:
    mark = look_of(box.risk).mark
    if box.risk == "origin":
        title = shorten(box.title, width - 120, 13, True)
        return [
            (title, 13, True),
            (shorten(f"{mark} {box.kind}", 520, 12), 12, False),
            (shorten(box.figures, 520, 12), 12, False),
        ]
    title = f"{mark} {shorten(box.title, 210, 12, True)}".lstrip()
    return [(title, 12, True), (shorten(box.kind, 190, 11), 11, False), (box.figures, 11, False)]


def _size(rows: list[BoxRow]) -> Point:
    return max(text_width(*row) for row in rows) + 20, sum(size + 2 for _, size, _ in rows) + 8


def _draw(
    diagnosis: Diagnosis, view: GraphView, edges: list[Edge], rows: list[list[BoxRow]], layout: GraphLayout
) -> Picture:
    parts = [
        f'<rect x="{x:.1f}" y="{y:.1f}" width="{w:.1f}" height="{h:.1f}" rx="8" fill="none" stroke="{RULE}"/>'
        for x, y, w, h in layout.frames
    ]
    damage = [damage_along(diagnosis, view.boxes[edge.tail], view.boxes[edge.head]) for edge in edges]
    for edge, curve, way in zip(edges, layout.curves, damage):
        parts.append(_edge(curve[::-1] if way == "backward" else curve, edge.kind, way is not None))
    for frame, place in zip(view.frames, layout.frames):
        parts.append(_frame_title(frame, place, layout))
    parts += map(_box, view.boxes, rows, layout.boxes)
    return Picture(layout.width + 4, layout.height + 4, "\n".join(parts), next(filter(None, damage), None))


def _fitted(title: str) -> str:
    return shorten(title, 340, 12)


def _frame_title(frame: Frame, place: Rectangle, layout: GraphLayout) -> str:
    """Draws a frame's title on white, in the top corner that the fewest edges cross. It may drop the class."""
    x, y, w, _ = place

    def crossings(option: tuple[str, float, float]) -> int:
        _, left, width = option
        return sum(
            left - 4 <= ax + (bx - ax) * (row - ay) / (by - ay) <= left + width + 4
            for curve in layout.curves
            for (ax, ay), (bx, by) in zip(curve, curve[1:])
            for row in (y + 4, y + 18)
            if min(ay, by) <= row < max(ay, by)
        )

    texts = [(text, text_width(text, 12) * 0.93) for text in map(_fitted, (frame.title, frame.name))]
    options = [(text, left, width) for text, width in texts for left in (x + 8, max(x + 8, x + w - 8 - width))]
    title, left, width = min(options, key=crossings)
    patch = f'<rect x="{left - 2:.1f}" y="{y + 3:.1f}" width="{width + 4:.1f}" height="15" fill="{PAPER}"/>'
    return patch + label(left, y + 15, title, 12, MUTED)


def _edge(curve: list[Point], kind: str, damaged: bool) -> str:
    colour, thickness = (VERMILION, 2.0) if damaged else (WIRE, 1.2)
    (x, y), before = curve[-1], next((p for p in curve[-2::-1] if math.dist(p, curve[-1]) > 3), curve[0])
    angle = math.atan2(y - before[1], x - before[0])
    wings = [(x - 9 * math.cos(angle + turn), y - 9 * math.sin(angle + turn)) for turn in (0.42, -0.42)]
    path = [f"{a:.1f},{b:.1f}" for a, b in (*curve[:-1], (x - 5 * math.cos(angle), y - 5 * math.sin(angle)))]
    dash = ' stroke-dasharray="2 3"' if kind == "loop" else ""
    head = " ".join(f"{a:.1f},{b:.1f}" for a, b in ((x, y), *wings))
    return (
        f'<path d="M{path[0]} C{" ".join(path[1:])}" fill="none" stroke="{colour}" stroke-width="{thickness}"{dash}/>'
        f'<polygon points="{head}" fill="{colour}"/>'
    )


def swatch(risk: str, x: float, y: float, w: float, h: float, stacked: bool = False) -> str:
    look = look_of(risk)
    paint = f'rx="4" fill="{look.fill}" stroke="{look.stroke}" stroke-width="{2.5 if risk == "origin" else 1}"'
    paint += f' stroke-dasharray="{look.dash}"' if look.dash else ""
    offsets = (3, 0) if stacked else (0,)
    return "".join(f'<rect x="{x + o:.1f}" y="{y + o:.1f}" width="{w:.1f}" height="{h:.1f}" {paint}/>' for o in offsets)


def _box(box: Box, rows: list[BoxRow], place: Rectangle) -> str:
    x, y, w, h = place
    parts = [
        f'<g class="node {box.risk if box.risk in RISKS else "ok"}">',
        swatch(box.risk, x, y, w, h, box.folded),
    ]
    baseline = y + 2
    for text, size, bold in rows:
        baseline += size + 2
        style = f'{_MIDDLE} font-weight="bold"' if bold else _MIDDLE
        parts.append(label(x + w / 2, baseline, text, size, look_of(box.risk).ink, style))
    return "".join(parts) + "</g>"
