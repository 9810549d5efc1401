"""Draws the chart of the layers in order of first call. It shows their peaks, or their errors from `compare`."""

import math
from collections.abc import Callable

from ..._data.comparison import MODULE, WHOLE
from ..._data.diagnosis import Diagnosis, Module, is_bad, peak_of
from ..._data.formats import format_of, number, percent
from ..style import INK, MUTED, VERMILION, escape, is_comparison, label, range_text, shorten
from .graph import Picture
from .marks import BOLD, END, MIDDLE, cross, diamond, dot, hollow_dot, large_dot, line, plot_area
from .order import in_drawing_order, later_calls

_LEFT, _TOP, _COLUMNS = 60, 100, 110
_CROSSES = _TOP - 22  # the y of the first row of crosses
_MASK = 2**10  # a harmless value that is this many times the format's limit is left off the chart
Shape = Callable[[float, float], str]


def draw_layers(diagnosis: Diagnosis, width: float, height: float = 400) -> Picture:
    parents, compared = {module.parent for module in diagnosis.modules}, is_comparison(diagnosis)
    shown = [
        module
        for module in in_drawing_order(diagnosis)
        if module.layer.risk == "origin" or (module.layer.error is not None if compared else module.name not in parents)
    ]
    if not shown:
        return Picture(0, 0, "")
    chart = _Chart(diagnosis, shown, width - 4, height - 40)
    parts = (_errors if compared else _peaks)(chart, diagnosis)
    half, below = (chart.right - _LEFT) / 2 - 12, chart.bottom + 15
    order = "in order of call" if later_calls(diagnosis) else "in order of first call"
    count = "1 layer" if len(shown) == 1 else f"{len(shown):,} layers {order}"
    captions = [count, *(row.caption for row in diagnosis.verdict if row.caption)]
    parts += [
        label(_LEFT, below, shorten(shown[0].name, half, 11), 11, MUTED),
        label(chart.right, below, shorten(shown[-1].name, half, 11), 11, MUTED, END),
    ]
    for at, caption in enumerate(captions, 1):
        parts.append(label((_LEFT + chart.right) / 2, below + 16 * at, caption, 11, MUTED, MIDDLE))
    return Picture(width, height + 16 * (len(captions) - 1), "\n".join(parts), data=chart.places)


class _Chart:
    """Places layers and values on a log axis. If layers share a column, only the largest gets a mark."""

    def __init__(self, diagnosis: Diagnosis, layers: list[Module], right: float, bottom: float) -> None:
        count = min(len(layers), _COLUMNS)
        self.columns = [layers[len(layers) * at // count : len(layers) * (at + 1) // count] for at in range(count)]
        self.rows = {module.name: at for at, module in enumerate(diagnosis.modules)}
        self.right, self.bottom, self.low, self.high = right, bottom, 0.0, 1.0
        found = ((at, m) for at, column in enumerate(self.columns) for m in column if m.layer.risk == "origin")
        self.origin = next(found, None)
        self.places: dict[str, tuple[float, float]] = {}  # of each layer's value, by its row of the table

    def y(self, value: float) -> float:
        share = (min(max(math.log2(value), self.low), self.high) - self.low) / (self.high - self.low)
        return self.bottom - share * (self.bottom - _TOP)

    def x(self, column: int) -> float:
        return _LEFT + (column + 0.5) / len(self.columns) * (self.right - _LEFT)

    def frame(self, ticks: dict[float, str], limits: dict[float, str], rise: int = 31) -> list[str]:
        """Draws the axes, the limits, and the origin's line, which ends `rise` pixels above the plot."""
        parts = [plot_area(_LEFT, _TOP, self.right, self.bottom)]
        parts += [label(_LEFT - 5, self.y(value) + 4, text, 11, MUTED, END) for value, text in ticks.items()]
        turned = f'{MIDDLE} transform="translate(8,{(_TOP + self.bottom) / 2}) rotate(-90)"'
        parts.append(label(0, 0, "log axis", 11, MUTED, turned))
        early = self.origin is not None and self.origin[0] < len(self.columns) / 2
        x, anchor = (self.right - 4, END) if early else (_LEFT + 4, "")  # clear of the origin's line
        for at, (value, text) in enumerate(limits.items()):
            colour, dash = (INK, "") if at == 0 else (MUTED, "4 3")
            parts.append(line(_LEFT, self.y(value), self.right, self.y(value), colour, dash))
            parts.append(label(x, self.y(value) - 3, text, 11, MUTED, anchor))
        if self.origin:
            x = self.x(self.origin[0])
            parts.append(line(x, _TOP - rise, x, self.bottom, VERMILION, "2 2"))
            x = min(max(x, _LEFT + 16), self.right - 18)
            parts.append(label(x, _TOP - rise - 3, "origin", 11, VERMILION, f"{MIDDLE} {BOLD}"))
        return parts

    def mark(self, shape: Shape, column: int, y: float, module: Module, text: str) -> str:
        """Draws a mark, with its rows of the page's table and with a title that any SVG viewer shows."""
        rows = " ".join(str(self.rows[each.name]) for each in self.columns[column])
        return (
            f'<g class="mark" data-row="{self.rows[module.name]}" data-rows="{rows}">'
            f"<title>{escape(module.name or '(model)')}: {escape(text)}</title>{shape(self.x(column), y)}</g>"
        )

    def record_places(self, y_of: Callable[[Module], float | None]) -> None:
        """Records where each layer's value lies, so that the page can show a layer that has no mark of its own."""
        for at, column in enumerate(self.columns):
            for module in column:
                if (y := y_of(module)) is not None:
                    self.places[str(self.rows[module.name])] = round(self.x(at), 1), round(y, 1)

    def series(self, shape: Shape, value: Callable[[Module], float | None], text: Callable[[Module], str]) -> list[str]:
        largest = (max(column, key=lambda module: value(module) or 0.0) for column in self.columns)
        return [self.mark(shape, at, self.y(size), m, text(m)) for at, m in enumerate(largest) if (size := value(m))]


def _gradients(module: Module) -> tuple:
    return module.layer.gradient, module.layer.parameter_gradient


def _at_risk(module: Module) -> float | None:
    return None if module.layer.risk == "safe_in_fp32" else module.peak


def _values(module: Module) -> str:
    activation = range_text(module.layer.activation) if is_bad(module.layer.activation) else number(module.highest)
    return f"activation {activation}, gradient {range_text(*_gradients(module))}"


def _peaks(chart: _Chart, diagnosis: Diagnosis) -> list[str]:
    needed, limits = diagnosis.origin and diagnosis.origin.magnitude, format_of(diagnosis.dtype)

    def at_no_risk(module: Module) -> float | None:
        value = module.highest or 0.0
        return value if _at_risk(module) != value and value < limits.largest * _MASK else None

    layers = [module for column in chart.columns for module in column]
    peaks = [p for m in layers for p in (_at_risk(m), at_no_risk(m), peak_of(*_gradients(m)), needed) if p]
    low, high = chart.low, chart.high = math.log2(limits.subnormal) - 3, math.log2(max([limits.largest, *peaks])) + 4
    stride = 2 ** max(1, math.ceil(math.log2((high - low) / 8)))
    exponents = range(math.ceil(low / stride) * stride, min(int(high - (high - low) / 30), 1023) + 1, stride)
    lines = {"largest": limits.largest, "smallest normal": limits.normal, "smallest subnormal": limits.subnormal}
    parts = [
        label(0, 13, f"Each layer's peak values, and the limits of {limits.short}", 13, INK, BOLD),
        dot(5, 29) + label(13, 33, "activation", 11),
        diamond(85, 29) + label(93, 33, "gradient, with any scaling", 11),
        cross(255, 29) + label(263, 33, "holds inf/NaN", 11),
        *chart.frame({2.0**e: f"2^{e}" for e in exponents}, {v: f"{name} {number(v)}" for name, v in lines.items()}),
        *chart.series(dot, _at_risk, _values),
        *chart.series(hollow_dot, at_no_risk, _values),
        *chart.series(diamond, lambda module: peak_of(*_gradients(module)), _values),
    ]
    if any(map(at_no_risk, layers)):
        parts.append(hollow_dot(5, 45) + label(13, 49, "harmless activation: it stays in fp32, or is a mask", 11))
    parts += _crosses(chart)

    def y_of(module: Module) -> float | None:
        if value := (needed if module.layer.risk == "origin" else None) or at_no_risk(module) or module.peak:
            return chart.y(value)
        return _CROSSES if is_bad(module.layer.activation) else None

    chart.record_places(y_of)
    if chart.origin and needed:
        column, origin = chart.origin
        parts.append(chart.mark(large_dot, column, chart.y(needed), origin, f"needs {number(needed)}"))
    return parts


def _crosses(chart: _Chart) -> list[str]:
    """Draws two rows of crosses above the plot, for the activations and the gradients that hold an inf or NaN."""
    parts: list[str] = []
    for row, (name, ranges) in enumerate((("act", lambda module: [module.layer.activation]), ("grad", _gradients))):
        firsts = (next((m for m in column if is_bad(*ranges(m))), None) for column in chart.columns)
        crosses = [chart.mark(cross, at, _CROSSES + 13 * row, m, _values(m)) for at, m in enumerate(firsts) if m]
        parts += [*crosses, label(_LEFT - 5, _CROSSES + 4 + 13 * row, name, 11, MUTED, END)] if crosses else []
    return parts


def _errors(chart: _Chart, diagnosis: Diagnosis) -> list[str]:
    errors = [min(max(module.layer.error or WHOLE, 1e-4), 1e3) for column in chart.columns for module in column]
    decades = range(math.floor(math.log10(min(*errors, 0.01))), math.ceil(math.log10(max(*errors, 1.0))) + 1)
    chart.low, chart.high = math.log2(10.0 ** decades[0]) - 0.5, math.log2(10.0 ** decades[-1]) + 0.5
    ticks = {10.0**e: f"{10.0 ** (e + 2):,g}%" for e in decades} | {WHOLE: f"{WHOLE:.0%}"}
    chart.record_places(lambda module: chart.y(module.layer.error) if module.layer.error else None)
    return [
        label(0, 13, "Each layer's gradient error, against fp32", 13, INK, BOLD),
        dot(5, 29)
        + label(13, 33, f"one layer's own weights. The whole gradient is {percent(diagnosis.error)} off.", 11),
        label(0, 49, f"The limits are {MODULE:.0%} for one layer and {WHOLE:.0%} for the whole gradient.", 11, MUTED),
        *chart.frame(ticks, {MODULE: "", WHOLE: ""}, rise=8),
        *chart.series(dot, lambda module: module.layer.error, lambda module: f"error {percent(module.layer.error)}"),
    ]
