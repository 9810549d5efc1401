"""The range chart, and the history of a watched run."""

import math

from ..._data.diagnosis import Diagnosis, Module, Moment, Range, is_bad, peak_of
from ..._data.formats import format_of, number, power
from ..style import BLUE, GREEN, INK, MUTED, RULE, VERMILION, label, shorten
from .graph import Picture

_BOLD, _END, _MIDDLE = 'font-weight="bold"', 'text-anchor="end"', 'text-anchor="middle"'
_LEFT, _COLUMNS = 46, 110


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, dash: str = "") -> str:
    dashed = f' stroke-dasharray="{dash}"' if dash else ""
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" stroke="{colour}"{dashed}/>'


def _plot_area(top: float, right: float, height: float) -> str:
    return f'<rect x="{_LEFT}" y="{top}" width="{right - _LEFT}" height="{height}" fill="none" stroke="{RULE}"/>'


def _dot(x: float, y: float) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.6" fill="{BLUE}"/>'


def _diamond(x: float, y: float) -> str:
    return f'<path d="M{x:.1f},{y - 3.4:.1f}l3.4,3.4l-3.4,3.4l-3.4,-3.4z" fill="none" stroke="{GREEN}"/>'


def _cross(x: float, y: float) -> str:
    return f'<path d="M{x - 2.5:.1f},{y - 2.5:.1f}l5,5m0,-5l-5,5" stroke="{VERMILION}" stroke-width="1.3"/>'


def draw_ranges(diagnosis: Diagnosis, width: float, height: float = 400) -> Picture:
    """Each layer's peak activation and gradient, against the format's limits. Many layers share a column."""
    parents = {module.parent for module in diagnosis.modules}
    layers = [m for m in diagnosis.modules if m.name not in parents or m.layer.risk == "origin"]
    if not layers:
        return Picture(0, 0, "")
    count = min(len(layers), _COLUMNS)
    columns = [layers[len(layers) * at // count : len(layers) * (at + 1) // count] for at in range(count)]
    needed = diagnosis.origin.magnitude if diagnosis.origin else None
    limits = format_of(diagnosis.dtype)
    lines = (("largest", limits.largest), ("smallest normal", limits.normal), ("smallest subnormal", limits.subnormal))
    series = [[_peak(column, gradient) for column in columns] for gradient in (False, True)]
    peaks = [math.log2(peak) for values in (*series, [needed]) for peak in values if peak]
    high = max(math.log2(limits.largest), *peaks, 0) + 4
    low = math.log2(limits.subnormal) - 3
    top, bottom, right = 84, height - 40, width - 4

    def y_of(value: float) -> float:
        return bottom - (max(math.log2(value), low) - low) / (high - low) * (bottom - top)

    def x_of(column: int) -> float:
        return _LEFT + (column + 0.5) / count * (right - _LEFT)

    parts = [
        label(0, 13, f"Peak values through the model, against {limits.short}", 13, INK, _BOLD),
        _dot(5, 29) + label(13, 33, "activation", 11),
        _diamond(85, 29) + label(93, 33, "gradient, as scaled", 11),
        _cross(210, 29) + label(218, 33, "holds inf/NaN", 11),
        _plot_area(top, right, bottom - top),
    ]
    stride = 2 ** max(1, math.ceil(math.log2((high - low) / 8)))
    for exponent in range(math.ceil(low / stride) * stride, min(int(high - (high - low) / 30), 1023) + 1, stride):
        parts.append(label(_LEFT - 5, y_of(2.0**exponent) + 4, f"2^{exponent}", 11, MUTED, _END))
    early = any(module.layer.risk == "origin" for module in layers[: (len(layers) + 1) // 2])
    x, anchor = (right - 4, _END) if early else (_LEFT + 4, "")  # clear of the origin's line
    for at, (name, value) in enumerate(lines):
        y = y_of(value)
        parts.append(_line(_LEFT, y, right, y, INK if at == 0 else MUTED, "" if at == 0 else "4 3"))
        parts.append(label(x, y - 3, f"{name} {number(value)}", 11, MUTED, anchor))
    for row, (values, mark) in enumerate(zip(series, (_dot, _diamond))):
        parts += [mark(x_of(at), y_of(peak)) for at, peak in enumerate(values) if peak]
        bad = [at for at, column in enumerate(columns) if is_bad(*_ranges(column, bool(row)))]
        parts += [_cross(x_of(at), top - 22 + 13 * row) for at in bad]
        if bad:
            parts.append(label(_LEFT - 5, top - 18 + 13 * row, ("act", "grad")[row], 11, MUTED, _END))
    for at, column in enumerate(columns):
        if any(module.layer.risk == "origin" for module in column):
            x = x_of(at)
            parts.append(_line(x, top - 31, x, bottom, VERMILION, "2 2"))
            parts.append(
                label(min(max(x, _LEFT + 16), right - 18), top - 34, "origin", 11, VERMILION, f"{_MIDDLE} {_BOLD}")
            )
            if needed:
                parts.append(f'<circle cx="{x:.1f}" cy="{y_of(needed):.1f}" r="4.5" fill="{VERMILION}"/>')
    half = (right - _LEFT) / 2 - 12
    parts.append(label(_LEFT, bottom + 15, shorten(layers[0].name, half, 11), 11, MUTED))
    parts.append(label(right, bottom + 15, shorten(layers[-1].name, half, 11), 11, MUTED, _END))
    caption = f"{len(layers):,} layers in order of first call"
    if diagnosis.max_loss_scale:
        caption += f"; largest loss scale {power(diagnosis.max_loss_scale)}"
    parts.append(label((_LEFT + right) / 2, bottom + 32, caption, 11, MUTED, _MIDDLE))
    return Picture(width, height, "\n".join(parts))


def _ranges(column: list[Module], gradient: bool) -> list[Range | None]:
    layers = [module.layer for module in column]
    return [r for a in layers for r in ((a.gradient, a.parameter_gradient) if gradient else (a.activation,))]


def _peak(column: list[Module], gradient: bool) -> float | None:
    if gradient:
        return peak_of(*_ranges(column, True))
    return max((module.peak for module in column if module.peak), default=None)  # which leaves masks out


def draw_history(history: tuple[Moment, ...], width: float) -> Picture:
    """The loss and the loss scale over the steps before a report."""
    if not history:
        return Picture(0, 0, "")
    first, last = history[0].step, history[-1].step
    right = width - 8

    def x_of(moment: Moment) -> float:
        return _LEFT + 6 + (moment.step - first) / max(last - first, 1) * (right - _LEFT - 12)

    parts = [label(0, 13, "The run so far", 13, INK, _BOLD)]
    parts.append(_cross(125, 9) + label(133, 13, "skipped step, or loss not finite", 11))
    parts += [_cross(x_of(moment), 28) for moment in history if moment.skipped or moment.loss is None]
    losses = [(moment, moment.loss) for moment in history if moment.loss is not None]
    scales = [(moment, math.log2(moment.scale)) for moment in history if moment.scale and moment.scale > 0]
    top = 38.0
    for name, points, colour, show in (
        ("loss", losses, BLUE, "{:.2g}".format),
        ("scale", scales, GREEN, "2^{:.0f}".format),
    ):
        if not points:
            continue
        low, high = min(value for _, value in points), max(value for _, value in points)
        spots = [(x_of(m), top + 62 - ((v - low) / (high - low) if high > low else 0.5) * 54) for m, v in points]
        parts += [
            _plot_area(top, right, 70),
            f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in spots)}" '
            f'fill="none" stroke="{colour}" stroke-width="1.5"/>',
            label(_LEFT - 5, top + 12, show(high), 11, MUTED, _END),
            label(_LEFT - 5, top + 39, name, 11, colour, f"{_END} {_BOLD}"),
            label(_LEFT - 5, top + 66, show(low), 11, MUTED, _END),
        ]
        top += 78
    parts += [
        label(_LEFT, top + 7, f"step {first:,}", 11, MUTED),
        label(right, top + 7, f"step {last:,}", 11, MUTED, _END),
    ]
    return Picture(width, top + 14, "\n".join(parts))
