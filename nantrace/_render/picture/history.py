"""The loss and the loss scale over the steps before a report."""

import math
from collections.abc import Callable

from ..._data.diagnosis import Moment
from ..._data.formats import number
from ..style import BLUE, GREEN, INK, MUTED, RULE, label
from .graph import Picture
from .marks import BOLD, END, MIDDLE, cross, line, plot_area

_LEFT, _PANEL, _WIDE_RANGE = 72, 96, 300


def _ticks(low: float, high: float, most: int, whole: bool) -> list[float]:
    """Round numbers from `low` to `high`."""
    if high - low <= abs(high) * 1e-6:
        return [low]
    unit = 10.0 ** math.floor(math.log10(high / most - low / most))
    stride = max(next(unit * k for k in (1, 2, 5, 10) if (high / k - low / k) / unit <= most), float(whole))
    return [at * stride for at in range(math.ceil(low / stride), math.floor(high / stride) + 1)] or [low]


def draw_history(history: tuple[Moment, ...], width: float) -> Picture:
    if not history:
        return Picture(0, 0, "")
    first, last, right = history[0].step, history[-1].step, width - 8

    def x_of(step: float) -> float:
        return _LEFT + 8 + (step - first) / max(last - first, 1) * (right - _LEFT - 24)

    def panel(top: float, name: str, colour: str, points: dict[int, float], ticks: dict[float, str]) -> list[str]:
        low, high = min(*points.values(), *ticks), max(*points.values(), *ticks)

        def y_of(value: float) -> float:
            return top + _PANEL - 8 - ((value - low) / (high - low) if high > low else 0.5) * (_PANEL - 16)

        path = [f"{x_of(step):.1f},{y_of(value):.1f}" for step, value in points.items()]
        return [
            *(line(_LEFT, y_of(value), right, y_of(value), RULE, "2 3") for value in ticks),
            *(label(_LEFT - 5, y_of(value) + 4, text, 11, MUTED, END) for value, text in ticks.items()),
            plot_area(_LEFT, top, right, top + _PANEL),
            f'<polyline points="{" ".join([path[0], *path])}" fill="none" stroke="{colour}" stroke-width="2" '
            'stroke-linecap="round"/>',
            label(0, 0, name, 11, colour, f'{MIDDLE} {BOLD} transform="translate(10,{top + _PANEL / 2}) rotate(-90)"'),
        ]

    parts = [label(0, 13, "The run so far", 13, INK, BOLD)]
    parts.append(cross(125, 9) + label(133, 13, "skipped step, or loss not finite", 11))
    parts += [cross(x_of(moment.step), 28) for moment in history if moment.skipped or moment.loss is None]
    losses = {moment.step: moment.loss for moment in history if moment.loss is not None}
    scales = {moment.step: math.log2(moment.scale) for moment in history if moment.scale and moment.scale > 0}
    series: list[tuple[str, str, dict[int, float], bool, Callable[[float], str]]] = [
        ("loss", BLUE, losses, False, number)
    ]
    if losses and 0 < min(losses.values()) < max(losses.values()) / _WIDE_RANGE:
        logs = {step: math.log10(loss) for step, loss in losses.items()}
        series = [("loss, log scale", BLUE, logs, True, lambda exponent: number(10.0**exponent))]
    series.append(("loss scale", GREEN, scales, True, "2^{:.0f}".format))
    top = 38.0
    for name, colour, points, whole, show in series:
        if points:
            ticks = _ticks(min(points.values()), max(points.values()), 4, whole)
            parts += panel(top, name, colour, points, {tick: show(tick) for tick in ticks})
            top += _PANEL + 8
    for step in _ticks(first, last, 5, True):
        parts += [line(x_of(step), top - 8, x_of(step), top - 3, MUTED)]
        parts.append(label(x_of(step), top + 9, f"{step:,.0f}", 11, MUTED, MIDDLE))
    parts.append(label((_LEFT + right) / 2, top + 25, "optimizer step", 11, MUTED, f"{MIDDLE} {BOLD}"))
    return Picture(width, top + 30, "\n".join(parts))
