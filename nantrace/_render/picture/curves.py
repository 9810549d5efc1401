"""Draws one quantity against the steps, such as the loss."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from ..._data.formats import number, power
from ..style import INK, MUTED, RULE, label, shorten, text_width
from .marks import BOLD, END, dot, line, plot_area
from .steps import StepAxis, StepSpan, round_stride

ValueRange = tuple[float, float]  # the lowest and the highest value in a span of steps
_TITLE = 18
_HUGE = 1e300  # larger values are drawn at this one, so that the ticks around them stay finite


class Curve(NamedTuple):
    """`values` has an entry for each span of steps. It is None where the span has no finite value."""

    colour: str
    values: list[ValueRange | None]
    ranks: str = ""


class Panel(NamedTuple):
    """The curves of one quantity, and how to show them.

    Attributes:
        log_above: The axis is logarithmic if the highest value is more than this many times the lowest.
        is_sampled: The quantity is measured only at some steps. Those get dots, and the others make no gap.
        in_powers_of_two: The values are written as `2^10`, on a logarithmic axis.
        missing: What the reader is told about a step that has no value.
    """

    name: str
    curves: list[Curve]
    height: int = 72
    log_above: float = math.inf
    is_sampled: bool = False
    in_powers_of_two: bool = False
    missing: str = "not recorded"

    @property
    def has_values(self) -> bool:
        return any(any(curve.values) for curve in self.curves)

    def texts(self, curve: Curve) -> list[str]:
        """Writes out each value of a curve. A missing value is an empty string."""
        write = power if self.in_powers_of_two else number
        written: dict[ValueRange | None, str] = {None: ""}
        for low, high in set(filter(None, curve.values)):
            written[low, high] = write(low) if low == high else " to ".join(dict.fromkeys(map(write, (low, high))))
        return [written[each] for each in curve.values]


def extremes_by_span(
    steps: Sequence[int], values: Sequence[float | None], spans: list[StepSpan]
) -> list[ValueRange | None]:
    """Keeps the lowest and the highest value of each span, so that a spike survives. `steps` must be sorted."""
    cuts = [*(bisect_left(steps, first) for first, _ in spans), len(steps)]
    found: list[ValueRange | None] = []
    for start, end in pairwise(cuts):
        finite = [value for value in values[start:end] if value is not None and math.isfinite(value)]
        found.append((min(finite), max(finite)) if finite else None)
    return found


class _Scale(NamedTuple):
    """`place` turns a value into its place on the axis. The first and the last tick enclose all the values."""

    place: Callable[[float], float]
    ticks: dict[float, str]
    is_log: bool


def _scale_for(panel: Panel) -> _Scale:
    values = [each for curve in panel.curves for each in curve.values if each]
    low, high = _clamp(min(low for low, _ in values)), _clamp(max(high for _, high in values))
    most = panel.height // 18
    if low > 0 and panel.in_powers_of_two:
        exponents = _enclosing_ticks(math.floor(math.log2(low)), math.ceil(math.log2(high)), most, 1)
        return _Scale(math.log2, {each: f"2^{each:.0f}" for each in exponents}, True)
    if low > 0 and high > low * panel.log_above:
        exponents = _enclosing_ticks(math.floor(math.log10(low)), math.ceil(math.log10(high)), most, 1)
        return _Scale(math.log10, {each: number(10.0 ** min(each, 308)) for each in exponents}, True)
    if high - low <= abs(high) * 1e-6 + 1 / _HUGE:
        return _Scale(float, {low: number(low)}, False)
    ticks = _enclosing_ticks(low, high, most, max(abs(low), abs(high)) / 100)  # closer ticks would read the same
    return _Scale(float, {each: number(each) for each in ticks}, False)


def _clamp(value: float) -> float:
    return min(max(value, -_HUGE), _HUGE)


def _enclosing_ticks(low: float, high: float, most: int, least_stride: float) -> list[float]:
    """Returns round numbers from below `low` to above `high`, with at most `most` parts between them."""
    stride = round_stride(max(high - low, least_stride * most), most)
    first, last = math.floor(low / stride + 1e-9), math.ceil(high / stride - 1e-9)
    if last - first > most:
        return _enclosing_ticks(low, high, most, stride * 1.5)
    return [at * stride for at in range(first, last + 1)]


def draw_panel(panel: Panel, spans: list[StepSpan], axis: StepAxis, top: float) -> tuple[list[str], float]:
    """Returns the panel's SVG elements, and the y of its bottom."""
    scale, bottom = _scale_for(panel), top + _TITLE + panel.height
    low, high = min(scale.ticks), max(scale.ticks)

    def y_of(place: float) -> float:
        return bottom - 7 - ((place - low) / (high - low) if high > low else 0.5) * (panel.height - 14)

    parts = _title(panel, scale.is_log, axis, top + _TITLE - 5)
    for place, text in scale.ticks.items():
        parts.append(line(axis.left, y_of(place), axis.right, y_of(place), RULE, "2 3"))
        parts.append(label(axis.left - 5, y_of(place) + 4, text, 11, MUTED, END))
    parts.append(plot_area(axis.left, top + _TITLE, axis.right, bottom))
    xs = [axis.x((first + last) / 2) for first, last in spans]
    for curve in panel.curves:
        parts += _draw_curve(curve, xs, lambda value: y_of(scale.place(_clamp(value))), panel.is_sampled)
    return [f'<g class="panel">{"".join(parts)}</g>'], bottom


def _title(panel: Panel, is_log: bool, axis: StepAxis, y: float) -> list[str]:
    name = shorten(panel.name, axis.right - axis.left - 60, 11, True)
    parts = [label(axis.left, y, name, 11, panel.curves[0].colour if len(panel.curves) == 1 else INK, BOLD)]
    x = axis.left + text_width(name, 11, True) + 10
    for curve in panel.curves:
        if curve.ranks:
            parts.append(label(x, y, curve.ranks, 11, curve.colour))
            x += text_width(curve.ranks, 11) + 8
    return [*parts, label(axis.right, y, "log axis", 11, MUTED, END)] if is_log else parts


def _draw_curve(curve: Curve, xs: list[float], y_of: Callable[[float], float], is_sampled: bool) -> list[str]:
    """Draws a line that breaks at each missing value. Of the values on one pixel, it shows the extremes."""
    pieces: list[list[tuple[float, ValueRange]]] = [[]]
    for x, extremes in zip(xs, curve.values):
        if extremes:
            pieces[-1].append((x, extremes))
        elif pieces[-1] and not is_sampled:
            pieces.append([])
    path, dots = [], []
    for piece in filter(None, pieces):
        points = []
        for _, neighbours in groupby(piece, lambda point: int(point[0])):
            places, values = zip(*neighbours)
            x, low, high = places[0], min(low for low, _ in values), max(high for _, high in values)
            ends = [low] if low == high else [low, high] if values[0] < values[-1] else [high, low]
            points += [f"{x:.1f},{y_of(value):.1f}" for value in ends]
            if is_sampled or len(xs) == 1:
                dots.append(dot(x, y_of(high), curve.colour))
        path.append(f"M{points[0]}L{' '.join(points)}")
    paint = f'fill="none" stroke="{curve.colour}" stroke-width="1.6" stroke-linecap="round" stroke-linejoin="round"'
    return [f'<path class="curve" d="{"".join(path)}" {paint}/>', *dots]
