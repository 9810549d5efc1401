"""Draws events, curves and heat maps above one axis of steps."""

from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import quote

from ..._data.formats import printable
from ..style import INK, MUTED, WIRE, escape, label, text_width
from .curves import Panel, draw_panel
from .graph import Picture
from .heat import HeatMaps
from .marks import BOLD, END, line
from .peaks import Peaks
from .steps import AXIS_HEIGHT, StepAxis, StepSpan

_LANE, _LEAST_LEFT = 15, 76
_MOST_RULES = 8  # more lines than this across the charts would hide them


class LaneEvent(NamedTuple):
    """Something that happened at a step. `page` is the file that it links to."""

    step: int
    text: str
    page: str | None = None


class Lane(NamedTuple):
    """A row of marks above the charts, for events of one kind. With a `rule` colour, each has a line across them."""

    name: str
    shape: Callable[[float, float], str]
    events: list[LaneEvent]
    rule: str | None = None


class Callout(NamedTuple):
    """A line across the charts, with a text at its top. `name` becomes the id of its SVG group."""

    name: str
    step: int
    text: str
    colour: str
    dash: str


class Timeline(NamedTuple):
    """All that is drawn. Each curve has a value for each of the `spans`."""

    title: str
    spans: list[StepSpan]
    lanes: list[Lane]
    panels: list[Panel]
    peaks: Peaks
    callouts: tuple[Callout, ...] = ()


def link_to(page: str) -> str:
    """Returns the attribute for a link. The name is quoted, so that it can only be a path."""
    return f'href="{quote(printable(page).lstrip("/"))}"'


def draw_timeline(timeline: Timeline, width: float, for_script: bool = False) -> Picture:
    """Draws a timeline. With `for_script`, the picture also has the values that the page shows at each step."""
    lanes = [lane for lane in timeline.lanes if lane.events]
    panels = [panel for panel in timeline.panels if panel.has_values]
    steps = [step for span in (*timeline.spans[:1], *timeline.spans[-1:], *timeline.peaks.samples) for step in span]
    steps += [event.step for lane in lanes for event in lane.events]
    if not steps:
        return Picture(0, 0, "")
    heat = HeatMaps(timeline.peaks) if timeline.peaks.modules else None
    left = max([_LEAST_LEFT, heat.names_width + 6 if heat else 0, *(text_width(lane.name, 11) + 6 for lane in lanes)])
    axis = StepAxis(min(steps), max(steps + [each.step for each in timeline.callouts]), round(left), width - 8)

    top = 20.0 if timeline.title else 0.0
    parts = [label(0, 13, timeline.title, 13, INK, BOLD)] if timeline.title else []
    y = top + _LANE * (len(timeline.callouts) + len(lanes))
    plots = []  # the top and the bottom of each chart
    for panel in panels:
        drawn, y = draw_panel(panel, timeline.spans, axis, y + 2)
        parts += drawn
        plots.append((y - panel.height, y))
    if heat:
        if panels:  # the axis under the heat maps is too far from the curves
            parts += axis.draw(y)
            y += AXIS_HEIGHT
        drawn, y = heat.draw(axis, y)
        parts += drawn
        plots += [(each, each + heat.row_height * len(heat.rows)) for each in heat.tops.values()]
    for at, callout in enumerate(timeline.callouts):
        parts.append(_draw_callout(callout, axis, top + _LANE * at, plots))
    for at, lane in enumerate(lanes, len(timeline.callouts)):
        parts.append(_draw_lane(lane, axis, top + _LANE * (at + 0.5), plots))
    parts += axis.draw(y)
    data = (
        _values(timeline._replace(lanes=lanes, panels=panels), heat, axis, plots or [(top, y)]) if for_script else None
    )
    return Picture(width, y + AXIS_HEIGHT, "\n".join(parts), data=data)


def _rule(x: float, plots: list[tuple[float, float]], colour: str, dash: str) -> str:
    """Draws a vertical line that crosses the charts but not the texts between them."""
    return "".join(line(x, top, x, bottom, WIRE if colour == INK else colour, dash) for top, bottom in plots)


def _draw_callout(callout: Callout, axis: StepAxis, y: float, plots: list[tuple[float, float]]) -> str:
    x = axis.x(max(callout.step, axis.first))
    shift, style = (-5, f"{END} {BOLD}") if x > (axis.left + axis.right) / 2 else (5, BOLD)
    rule = (
        _rule(x, [(y + 1, y + _LANE - 2), *plots], callout.colour, callout.dash) if callout.step >= axis.first else ""
    )
    return f'<g id="{callout.name}">{rule}{label(x + shift, y + 11, callout.text, 11, callout.colour, style)}</g>'


def _draw_lane(lane: Lane, axis: StepAxis, y: float, plots: list[tuple[float, float]]) -> str:
    """Draws a lane's name and marks. Of the events on the same pixel, only the first gets a mark."""
    firsts = {round(axis.x(event.step)): event for event in reversed(lane.events)}
    parts = [label(axis.left - 5, y + 4, lane.name, 11, MUTED, END)]
    for event in reversed(firsts.values()):
        x = axis.x(event.step)
        if lane.rule and len(firsts) <= _MOST_RULES:
            parts.append(_rule(x, plots, lane.rule, "2 2"))
        mark = lane.shape(x, y)
        if event.page:
            mark = f"<a {link_to(event.page)}><title>Step {event.step:,}: {escape(event.text)}</title>{mark}</a>"
        parts.append(mark)
    return f'<g class="lane">{"".join(parts)}</g>'


def _values(
    timeline: Timeline, heat: HeatMaps | None, axis: StepAxis, plots: list[tuple[float, float]]
) -> dict[str, Any]:
    curves = [
        {
            "name": printable(", ".join(filter(None, (panel.name, curve.ranks)))),
            "values": "|".join(panel.texts(curve)),
            "missing": panel.missing,
            "isSampled": panel.is_sampled,
        }
        for panel in timeline.panels
        for curve in panel.curves
    ]
    events = [(event.step, printable(event.text)) for lane in timeline.lanes if lane.rule for event in lane.events]
    events += [(each.step, each.text) for each in timeline.callouts if each.step >= axis.first]
    return {
        "axis": {"first": axis.first, "last": axis.last, "x": axis.x(axis.first), "perStep": axis.pixels_per_step},
        "plots": plots,
        "spans": timeline.spans,
        "curves": curves,
        "events": sorted(events),
        "flags": {lane.name: [event.step for event in lane.events] for lane in timeline.lanes if not lane.rule},
        "heat": heat and heat.for_script(),
    }
