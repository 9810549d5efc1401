"""The steps before a report: the loss and the loss scale, and around an onset the rate and the evidence."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..._data.diagnosis import Diagnosis
from ..._data.formats import number
from ..style import BLUE, GREEN, INK, MUTED, RULE, VERMILION, label
from .graph import Picture
from .marks import BOLD, END, MIDDLE, cross, large_dot, line, plot_area

_LEFT, _PANEL, _WIDE_RANGE = 72, 96, 300


def _ticks(low: float, high: float, most: int, whole: bool) -> list[float]:
    """Round numbers from `low` to `high`."""
    if high - low <= abs(high) * 1e-6:
        return [low]
    unit = 10.0 ** math.floor(math.log10(high / most - low / most))
    stride = max(next(unit * k for k in (1, 2, 5, 10) if (high / k - low / k) / unit <= most), float(whole))
    return [at * stride for at in range(math.ceil(low / stride), math.floor(high / stride) + 1)] or [low]


class _Series(NamedTuple):
    name: str
    colour: str
    points: dict[int, float]  # by step
    has_whole_ticks: bool
    tick_text: Callable[[float], str]


def _as_series(name: str, colour: str, points: dict[int, float]) -> _Series:
    """On a log scale, if its values are far apart."""
    if points and 0 < min(points.values()) < max(points.values()) / _WIDE_RANGE:
        logs = {step: math.log10(value) for step, value in points.items()}
        return _Series(f"{name}, log scale" if name == "loss" else name, colour, logs, True, lambda n: number(10.0**n))
    return _Series(name, colour, points, False, number)


def _series(diagnosis: Diagnosis) -> list[_Series]:
    """The rate and the evidence are shown where there is an onset to see in them."""
    history = diagnosis.history
    scales = {moment.step: math.log2(moment.scale) for moment in history if moment.scale and moment.scale > 0}
    found = [_as_series("loss", BLUE, {each.step: each.loss for each in history if each.loss is not None})]
    if diagnosis.onset is not None:
        rates = {each.step: each.rate for each in history if each.rate is not None}
        evidence = {each.step: each.evidence for each in history if each.evidence is not None}
        found += [_as_series("learning rate", INK, rates), _as_series(diagnosis.evidence_name, VERMILION, evidence)]
    return [*found, _Series("loss scale", GREEN, scales, True, "2^{:.0f}".format)]


def _pointer(step: int, x: float, bottom: float, width: float) -> str:
    """Tells the step of the report from the other skipped ones."""
    shift, style = (4, f"{END} {BOLD}") if x > width / 2 else (-4, BOLD)
    text = label(x + shift, 33, f"this report: step {step:,}", 11, VERMILION, style)
    return f'<g id="reported">{line(x, 37, x, bottom, VERMILION, "2 2")}{large_dot(x, 46)}{text}</g>'


def _onset_mark(step: int, is_earlier: bool, x: float, bottom: float, width: float) -> str:
    """`is_earlier`: it lies before the first step that the history still holds."""
    shift, style = (-5, f"{END} {BOLD}") if x > width / 3 else (5, BOLD)
    text = f"began at step {step:,}, before this chart" if is_earlier else f"began: step {step:,}"
    rule = "" if is_earlier else line(x, 54, x, bottom, INK, "5 3")
    return f'<g id="onset">{rule}{label(x + shift, 68, text, 11, INK, style)}</g>'


def draw_history(diagnosis: Diagnosis, width: float) -> Picture:
    history, reported, onset = diagnosis.history, diagnosis.step, diagnosis.onset
    if not history:
        return Picture(0, 0, "")
    first, last, right = history[0].step, max(history[-1].step, reported or 0), width - 8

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
    if crosses := [cross(x_of(moment.step), 46) for moment in history if moment.skipped or moment.loss is None]:
        parts += [cross(125, 9) + label(133, 13, "skipped step, or loss not finite", 11), *crosses]
    top = 56.0 if onset is None else 74.0
    for name, colour, points, whole, show in _series(diagnosis):
        if points:
            ticks = _ticks(min(points.values()), max(points.values()), 4, whole)
            parts += panel(top, name, colour, points, {tick: show(tick) for tick in ticks})
            top += _PANEL + 8
    if reported is not None and reported >= first:
        parts.append(_pointer(reported, x_of(reported), top - 8, width))
    if onset is not None:
        parts.append(_onset_mark(onset.step, onset.step < first, x_of(max(onset.step, first)), top - 8, width))
    for step in _ticks(first, last, 5, True):
        parts += [line(x_of(step), top - 8, x_of(step), top - 3, MUTED)]
        parts.append(label(x_of(step), top + 9, f"{step:,.0f}", 11, MUTED, MIDDLE))
    parts.append(label((_LEFT + right) / 2, top + 25, "optimizer step", 11, MUTED, f"{MIDDLE} {BOLD}"))
    return Picture(width, top + 30, "\n".join(parts))
