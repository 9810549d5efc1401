"""Makes the table of layers: the HTML of each cell, and the order in which each column sorts."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from .._data.diagnosis import Diagnosis, Module, Range, is_bad, peak_of
from .._data.formats import number, percent
from .picture import Tree
from .style import HARMED, RISKS, escape, is_comparison, look_of, severity, size_of

_FP32_MARK = "<small>in&nbsp;fp32</small>"
_FP32_HINT = "A gradient that is marked “in fp32” is not held in fp16, so it does not count for its layer's risk."


class Column(NamedTuple):
    """One column. `key` returns None for a cell with no value. A column with no `key` sorts by its text."""

    name: str
    cell: Callable[[Module], str]
    key: Callable[[Module], Any] | None = None


def badge(risk: str, suffix: str = "") -> str:
    look, name = look_of(risk), risk if risk in RISKS else "ok"
    style = f"background-color:{look.fill};color:{look.ink};padding:1px 6px;border-radius:4px;white-space:nowrap"
    return f'<span class="badge {name}" style="{style}">{escape(f"{look.mark} {risk} {suffix}".strip())}</span>'


def _with_notes(html: str, *notes: str | None) -> str:
    return html + "".join(f"<div><small>{escape(note)}</small></div>" for note in notes if note)


def _range(values: Range | None) -> str:
    if values is None:
        return "–"
    parts = [] if values.min is None else [f"{number(values.min)} to {number(values.max)}"]
    parts += [f"{count:,}&nbsp;{kind}" for count, kind in ((values.nans, "NaN"), (values.infs, "inf")) if count]
    return ", ".join(parts) or "–"


class Table:
    """The columns of one report. A row of a module that has others inside it agrees with its folded box."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis, self.tree = diagnosis, Tree(diagnosis)
        self.is_comparison = is_comparison(diagnosis)
        self.origin = None if self.is_comparison else diagnosis.origin
        self.returned = {name: at for at, name in enumerate(self.tree.in_order_of_return())}
        self.has_fp16_gradients = any(module.gradient_peak for module in diagnosis.modules)
        self.worst_inside = self.tree.largest_inside(lambda module: (severity(module.layer.risk), self._size(module)))
        self.largest_inside = self.tree.largest_inside(lambda module: self._value(module) or 0.0)
        self.columns = self._columns()

    def _columns(self) -> list[Column]:
        returned, called = self.returned, {module.name: at for at, module in enumerate(self.diagnosis.modules)}
        return [
            Column("layer", lambda module: escape(module.name or "(model)").replace(".", ".<wbr>")),
            Column("class", lambda module: re.sub("(?<=[a-z])(?=[A-Z][a-z])", "<wbr>", escape(module.type))),
            Column("risk", self._risk_cell, self._risk_key),
            Column("error" if self.is_comparison else "peak", self._value_cell, self._value),
            Column(
                "activation",
                lambda module: _range(module.layer.activation),
                lambda module: self._range_key(module, module.layer.activation, "forward", returned[module.name]),
            ),
            Column(
                "gradient",
                self._gradient_cell,
                lambda module: self._range_key(module, module.layer.gradient, "backward", -returned[module.name]),
            ),
            Column(
                "parameter gradient",
                lambda module: self._marked_range(module, module.layer.parameter_gradient),
                lambda module: self._range_key(
                    module, module.layer.parameter_gradient, "backward", -called[module.name]
                ),
            ),
            Column("calls", lambda module: f"{module.layer.calls:,}", lambda module: module.layer.calls),
        ]

    def _size(self, module: Module) -> float:
        return size_of(self.diagnosis, module)

    def _worse_inside(self, module: Module) -> Module | None:
        worst = self.worst_inside[module.name]
        return worst if severity(worst.layer.risk) > severity(module.layer.risk) else None

    def searched_risk(self, module: Module) -> str:
        """Returns the risk by which a search finds a module. It is not "ok" if a module inside it is not."""
        return "" if module.layer.risk == "ok" and self._worse_inside(module) else module.layer.risk

    def _risk_cell(self, module: Module) -> str:
        if (worse := self._worse_inside(module)) is None:
            return _with_notes(badge(module.layer.risk), module.note)
        own = "" if module.layer.risk == "ok" else f" Its own risk is {module.layer.risk}."
        return _with_notes(
            badge(worse.layer.risk, "inside"), f"The worst layer in it is {worse.name}.{own}", module.note
        )

    def _risk_key(self, module: Module) -> tuple[int, bool, float, bool, int]:
        """Sorts by risk, then in the order that an inf or NaN spread, or by size. A layer comes before its parents."""
        shown = self._worse_inside(module) or module
        risk, order = shown.layer.risk, -self.returned[module.name]
        if risk == "downstream":
            return severity(risk), shown is module, 0.0, False, order
        return severity(risk), shown is module, self._size(shown), module.name not in self.tree.children, order

    def _value(self, module: Module) -> float | None:
        """Returns the error from `compare`, or else the peak. The origin's peak is the value that did not fit."""
        if self.is_comparison:
            return module.layer.error
        if self.origin and self.origin.magnitude and module.layer.risk == "origin":
            return max(self.origin.magnitude, module.highest or 0.0)
        return module.highest

    def _value_cell(self, module: Module) -> str:
        write = percent if self.is_comparison else number
        own, inside = write(self._value(module)), self._value(self.largest_inside[module.name])
        return _with_notes(own, f"{write(inside)} inside" if inside and write(inside) != own else None)

    def _is_origin_in(self, module: Module, phase: str) -> bool:
        return self.origin is not None and self.origin.phase == phase and module.layer.risk == "origin"

    def _range_key(self, module: Module, values: Range | None, phase: str, order: int) -> tuple[int, float] | None:
        """Sorts the origin first, then the harmful infs and NaNs in the `order` that they spread, then the rest."""
        risk = module.layer.risk
        if self._is_origin_in(module, phase) or (risk == "origin" and is_bad(values)):
            return 2, 0.0
        is_a_mask = phase == "forward" and risk not in HARMED
        if is_bad(values) and not is_a_mask:
            return 1, -order
        return None if values is None else (0, peak_of(values) or 0.0)

    def _gradient_cell(self, module: Module) -> str:
        layer = module.layer
        is_unseen = self._is_origin_in(module, "backward") and not is_bad(layer.gradient, layer.parameter_gradient)
        note = "The inf or NaN is in the gradient that it passed back." if is_unseen else None
        return _with_notes(self._marked_range(module, layer.gradient), note)

    def _marked_range(self, module: Module, gradient: Range | None) -> str:
        """Writes a gradient's range, with a mark if it is in fp32 and does not count for the risk as others do."""
        if not self.has_fp16_gradients or gradient is None or gradient.dtype != "float32" or is_bad(gradient):
            return _range(gradient)
        counts = (peak_of(gradient) or 0.0) <= (module.gradient_peak or 0.0)
        return _range(gradient) if counts else f"{_range(gradient)} {_FP32_MARK}"

    def non_finite_words(self, module: Module) -> str:
        """Returns "nan", "inf" or both, for the search. Either word finds an origin, whatever its outputs hold."""
        layer = module.layer
        if layer.risk in ("origin", "later_origin") and not self.is_comparison:
            return "nan inf"
        ranges = [each for each in (layer.activation, layer.gradient, layer.parameter_gradient) if each]
        counts = {"nan": sum(each.nans for each in ranges), "inf": sum(each.infs for each in ranges)}
        return " ".join(word for word, count in counts.items() if count)


def table_html(diagnosis: Diagnosis) -> str:
    """Returns the page's table. A cell that sorts by a key carries its place in that order."""
    table = Table(diagnosis)
    columns, modules, places = table.columns, diagnosis.modules, []
    for column in columns:
        keys = [column.key(module) for module in modules] if column.key else []
        ranks = {key: at for at, key in enumerate(sorted({key for key in keys if key is not None}))}
        places.append([f' data-place="{ranks.get(key, "")}"' for key in keys] or [""] * len(modules))
    head = "".join(f'<th scope="col"><button type="button">{column.name}</button></th>' for column in columns)
    rows = "\n".join(
        f'<tr data-risk="{escape(table.searched_risk(module))}" data-holds="{table.non_finite_words(module)}">'
        + "".join(f"<td{place[at]}>{column.cell(module)}</td>" for column, place in zip(columns, places))
        + "</tr>"
        for at, module in enumerate(modules)
    )
    caption = f'<caption class="hint">{_FP32_HINT}</caption>' if _FP32_MARK in rows else ""
    opening = f'<table id="layers" data-risks="{" ".join(RISKS)}">{caption}'
    return f"{opening}<thead><tr>{head}</tr></thead><tbody>\n{rows}\n</tbody></table>"
