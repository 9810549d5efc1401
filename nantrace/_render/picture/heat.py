"""Draws the heat maps of layers against steps: one for the activations and one for the gradients."""

import math
from itertools import groupby
from typing import Any, NamedTuple

from ..._data.formats import FP16, format_of, is_narrow, number, printable
from ..style import INK, MAGENTA, MUTED, NON_FINITE_TEXT, label, shorten, text_width, wrap
from .marks import BOLD, END, MIDDLE, plot_area
from .peaks import MISSING, Peaks
from .steps import StepAxis
from .view import Tree, group_title, merge

_MAP_HEIGHT, _NAME_WIDTH, _THINNEST_CELL = 324, 170, 4
_ENOUGH_ROWS, _MOST_NAMED_ROWS, _MOST_ROWS = 14, 29, 54
_SHADES = 32  # on each side of 1. The eye sees so many as a continuous scale.
# From 1 up to the top of the scale, and from 1 down to its bottom. Both get darker all the way.
_WARM = ((238, 241, 232), (252, 232, 140), (247, 176, 62), (224, 92, 38), (135, 14, 18))
_COLD = ((238, 241, 232), (214, 230, 238), (166, 203, 228), (92, 146, 204), (36, 62, 140))


class _HeatRow(NamedTuple):
    title: str
    modules: list[int]  # their places in the table of peaks


class _Colours:
    """A log scale over the range of a narrow format. A wide format gets fp16's range, or growth would not show."""

    def __init__(self, peaks: Peaks) -> None:
        limits = format_of(peaks.dtype) if is_narrow(peaks.dtype) else FP16
        self.low, self.high = limits.subnormal, limits.largest
        if not is_narrow(peaks.dtype):
            values = (value for module in peaks.modules for value in (*module.activations, *module.gradients))
            self.high = max(self.high, max((value for value in values if value < math.inf), default=0.0))

    def shade(self, peak: float) -> int:
        """Returns a number from -_SHADES at the bottom of the scale to _SHADES at its top."""
        if peak >= 1:
            return round(_SHADES * math.log(min(peak, self.high), self.high))
        return -round(_SHADES * math.log(max(peak, self.low), self.low))

    def of(self, peak: float) -> str | None:
        if peak == MISSING:
            return None
        return MAGENTA if peak == math.inf else _PALETTE[self.shade(peak)]


def _blend(shade: int) -> str:
    stops = _WARM if shade > 0 else _COLD
    place = abs(shade) / _SHADES * (len(stops) - 1)
    at = min(int(place), len(stops) - 2)
    return "#" + "".join(f"{round(a + (b - a) * (place - at)):02x}" for a, b in zip(stops[at], stops[at + 1]))


_PALETTE = {shade: _blend(shade) for shade in range(-_SHADES, _SHADES + 1)}


class HeatMaps:
    """Draws both maps with the same rows. A row that stands for several modules shows their largest value."""

    def __init__(self, peaks: Peaks) -> None:
        self.peaks, self.colours = peaks, _Colours(peaks)
        self.rows = _rows(peaks)
        self.row_height = min(_MAP_HEIGHT // len(self.rows), 16)
        self.names = [_short_name(row.title) for row in self.rows]
        self.tops: dict[str, float] = {}  # of each map that has been drawn

    @property
    def names_width(self) -> float:
        return max(text_width(name, 11) for name in self.names)

    def draw(self, axis: StepAxis, top: float) -> tuple[list[str], float]:
        """Returns the SVG elements of the colour key and the maps, and the y of their bottom."""
        parts, y = self._key(axis, top)
        maps = (
            ("activation", "largest activation of each layer", [each.activations for each in self.peaks.modules]),
            (
                "gradient",
                "largest gradient of each layer, with any scaling",
                [each.gradients for each in self.peaks.modules],
            ),
        )
        for kind, title, table in maps:
            if max(map(max, table)) == MISSING:
                continue
            parts.append(label(axis.left, y + 15, title, 11, INK, BOLD))
            self.tops[kind] = y = y + 20
            parts += [f'<g class="heat {kind}">{self._cells(table, axis, y)}</g>', *self._row_names(axis, y)]
            parts.append(plot_area(axis.left, y, axis.right, y + self.row_height * len(self.rows)))
            y += self.row_height * len(self.rows)
            ticks = sorted({round(axis.x(step)) for step, _ in self.peaks.samples})
            parts.append(f'<path d="{"".join(f"M{x},{y}v3" for x in ticks)}" stroke="{MUTED}"/>')
            y += 4
        return parts, y

    def for_script(self) -> dict[str, Any]:
        return {
            "tops": self.tops,
            "rowHeight": self.row_height,
            "rows": [{"title": printable(row.title), "modules": row.modules} for row in self.rows],
            "samples": self.peaks.samples,
            "modules": self.peaks.for_script(),
        }

    def _row_names(self, axis: StepAxis, top: float) -> list[str]:
        """Names the rows. If only some names fit, that of the row with the largest value is among them."""
        every = math.ceil(11 / self.row_height)
        highest = [max(self.peaks.modules[module].highest for module in row.modules) for row in self.rows]
        return [
            label(axis.left - 5, top + (at + 0.5) * self.row_height + 4, self.names[at], 11, MUTED, END)
            for at in range(highest.index(max(highest)) % every, len(self.rows), every)
        ]

    def _cells(self, table: list[list[float]], axis: StepAxis, top: float) -> str:
        """Draws one path for each colour. A cell begins at its sample, so that no change shows before it was seen."""
        xs = [axis.left if step == axis.first else axis.x(step - 0.5) for step, _ in self.peaks.samples]
        columns: list[list[int]] = []  # samples share a column if their cells would be too thin to see
        for at, x in enumerate(xs):
            if not columns or x - xs[columns[-1][0]] >= _THINNEST_CELL:
                columns.append([])
            columns[-1].append(at)
        edges = [*(round(xs[column[0]]) for column in columns), round(axis.right)]
        paths: dict[str, list[str]] = {}
        for at, row in enumerate(self.rows):
            values = [max(sample) for sample in zip(*(table[module] for module in row.modules))]
            colours = [self.colours.of(max(values[column[0] : column[-1] + 1])) for column in columns]
            y, start = top + (at + 0.5) * self.row_height, 0
            for colour, cells in groupby(colours):
                end = start + len(list(cells))
                if colour:
                    paths.setdefault(colour, []).append(f"M{edges[start]},{y:g}H{edges[end]}")
                start = end
        drawn = "".join(f'<path d="{"".join(path)}" stroke="{colour}"/>' for colour, path in paths.items())
        return f'<g stroke-width="{self.row_height}" shape-rendering="crispEdges">{drawn}</g>'

    def _key(self, axis: StepAxis, top: float) -> tuple[list[str], float]:
        colours, y = self.colours, top + 12
        width = (axis.right - axis.left - 90) // len(_PALETTE)
        bar = "".join(
            f'<rect x="{axis.left + at * width}" y="{y}" width="{width}" height="10" fill="{colour}"/>'
            for at, colour in enumerate(_PALETTE.values())
        )
        parts = [f'<g shape-rendering="crispEdges">{bar}</g>', label(axis.left - 5, y + 9, "log scale", 11, MUTED, END)]
        for value in (colours.low, _round_root(colours.low), 1.0, _round_root(colours.high), colours.high):
            x = axis.left + (colours.shade(value) + _SHADES + 0.5) * width
            parts.append(label(x, y + 23, number(value), 11, MUTED, MIDDLE))
        parts.append(f'<rect x="{axis.right - 58}" y="{y}" width="12" height="10" fill="{MAGENTA}"/>')
        parts.append(label(axis.right, y + 9, NON_FINITE_TEXT, 11, MUTED, END))
        y += 26
        for text in wrap(self._explanation(), axis.right - axis.left, 11):
            y += 14
            parts.append(label(axis.left, y, text, 11, MUTED))
        return parts, y + 2

    def _explanation(self) -> str:
        limits = format_of(self.peaks.dtype)
        if is_narrow(self.peaks.dtype):
            sentences = [f"Dark red is the largest value of {limits.short}, and dark blue is its smallest."]
        else:
            sentences = [f"The colours show size, not risk: {limits.short} overflows only at {number(limits.largest)}."]
        sentences.append("Ticks mark the sampled steps.")
        if len(self.peaks.histories) > 1:
            sentences.append("A cell shows the largest value on any rank.")
        if any(len(row.modules) > 1 for row in self.rows):
            sentences.append("A row includes the layers inside it that have no row.")
        if self.peaks.left_out:
            sentences.append(f"The {self.peaks.left_out:,} modules with the smallest values are left out.")
        return " ".join(sentences)


def _short_name(name: str) -> str:
    """Cuts a name to fit. It first drops the parts at its start that all the blocks share."""
    parts = name.split(".")
    while text_width(name, 11) > _NAME_WIDTH and len(parts) > 2 and parts[0].isidentifier() and parts[1].isidentifier():
        parts = parts[1:]
        name = f"…{'.'.join(parts)}"
    return shorten(name, _NAME_WIDTH, 11)


def _round_root(value: float) -> float:
    """Returns the power of ten that is about halfway between 1 and `value` on a log scale."""
    return 10.0 ** round(math.log10(value) / 2)


def _rows(peaks: Peaks) -> list[_HeatRow]:
    """Opens the model level by level while the rows fit. An opened module keeps a row for its own outputs."""
    tree = Tree(peaks.at_last_sample())
    shown = level = tree.children[None]
    while level := [child for name in level for child in tree.children.get(name, ())]:
        if len(shown) + len(level) > _MOST_NAMED_ROWS and len(shown) >= _ENOUGH_ROWS:
            break
        shown = shown + level
    place, has_a_row = {module.name: at for at, module in enumerate(peaks.modules)}, set(shown)
    rows = []
    for group in merge([[name] for name in sorted(shown, key=place.__getitem__)], _MOST_ROWS):
        hidden = [child for name in group for child in tree.children.get(name, ()) if child not in has_a_row]
        inside = [*group, *(module.name for module in tree.below(hidden))]
        rows.append(_HeatRow(group_title(group), [place[name] for name in inside]))
    return rows
