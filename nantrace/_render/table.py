"""The table of layers: each cell's HTML, and the order that its column sorts in."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from .._data.diagnosis import Diagnosis, Module, Range, is_bad, peak_of
from .._data.formats import number, percent
from .picture import Tree
from .style import HARMED, RISKS, escape, is_comparison, look_of, severity, size_of


class Column(NamedTuple):
    """`key` is None for a cell with no value. A column with no key at all sorts by its text."""

    name: str
    cell: Callable[[Module], str]
    key: Callable[[Module], Any] | None = None


def badge(risk: str) -> str:
    look = look_of(risk)
    style = f"background-color:{look.fill};color:{look.ink};padding:1px 6px;border-radius:4px;white-space:nowrap"
    return f'<span class="badge" style="{style}">{escape(f"{look.mark} {risk}".strip())}</span>'


def _range(values: Range | None) -> str:
    if values is None:
        return "–"
    parts = [] if values.min is None else [f"{number(values.min)} to {number(values.max)}"]
    parts += [f"{count:,}&nbsp;{kind}" for count, kind in ((values.nans, "NaN"), (values.infs, "inf")) if count]
    return ", ".join(parts) or "–"


def _order_of_return(diagnosis: Diagnosis) -> dict[str, int]:
    """A module's output comes after those of all that are inside it."""
    tree = Tree(diagnosis)
    stack, last_first = list(tree.children.get(None, [])), []
    while stack:
        last_first.append(name := stack.pop())
        stack += tree.children.get(name, [])
    return {name: -at for at, name in enumerate(last_first)}


def columns_of(diagnosis: Diagnosis) -> list[Column]:
    returned, origin = _order_of_return(diagnosis), diagnosis.origin
    called = {module.name: at for at, module in enumerate(diagnosis.modules)}
    parents = {module.parent for module in diagnosis.modules}
    needed = origin.magnitude if origin and not is_comparison(diagnosis) else None

    def peak(module: Module) -> float | None:
        return max(needed, module.highest or 0.0) if needed and module.layer.risk == "origin" else module.highest

    def ranges(
        name: str, values: Callable[[Module], Range | None], order: Callable[[str], int], masks: bool = False
    ) -> Column:
        """Harmful infs and NaNs come first: the origin, then the others in the order that it reached them."""

        def key(module: Module) -> Any:
            mask = masks and module.layer.risk not in HARMED
            if is_bad(values(module)) and not mask:
                return 1, module.layer.risk == "origin", -order(module.name)
            return None if values(module) is None else (0, 0, peak_of(values(module)) or 0.0)

        return Column(name, lambda module: _range(values(module)), key)

    def risk(module: Module) -> str:
        return badge(module.layer.risk) + (f"<br><small>{escape(module.note)}</small>" if module.note else "")

    def seriousness(module: Module) -> tuple[int, float, bool, int]:
        """Damage goes in the order that it spread, and the rest by size. A layer leads those that hand its value on."""
        if module.layer.risk == "downstream":
            return severity(module.layer.risk), 0.0, False, -returned[module.name]
        is_leaf = module.name not in parents
        return severity(module.layer.risk), size_of(diagnosis, module), is_leaf, -returned[module.name]

    size = Column("peak", lambda module: number(peak(module)), peak)
    if is_comparison(diagnosis):
        size = Column("error", lambda module: percent(module.layer.error), lambda module: module.layer.error)
    return [
        Column("layer", lambda module: escape(module.name or "(model)").replace(".", ".<wbr>")),
        Column("class", lambda module: re.sub("(?<=[a-z])(?=[A-Z][a-z])", "<wbr>", escape(module.type))),
        Column("risk", risk, seriousness),
        size,
        ranges("activation", lambda module: module.layer.activation, returned.__getitem__, masks=True),
        ranges("gradient", lambda module: module.layer.gradient, lambda name: -returned[name]),
        ranges("parameter gradient", lambda module: module.layer.parameter_gradient, lambda name: -called[name]),
        Column("calls", lambda module: f"{module.layer.calls:,}", lambda module: module.layer.calls),
    ]


def _holds(module: Module) -> str:
    """The words by which a search finds a layer's non-finite values."""
    layer = module.layer
    ranges = [each for each in (layer.activation, layer.gradient, layer.parameter_gradient) if each]
    counts = {"nan": sum(each.nans for each in ranges), "inf": sum(each.infs for each in ranges)}
    return " ".join(word for word, count in counts.items() if count)


def table_html(diagnosis: Diagnosis) -> str:
    """A cell that sorts by a key carries its place in that order."""
    columns, modules, places = columns_of(diagnosis), diagnosis.modules, []
    for column in columns:
        keys = [column.key(module) for module in modules] if column.key else []
        ranks = {key: at for at, key in enumerate(sorted({key for key in keys if key is not None}))}
        places.append([f' data-place="{ranks.get(key, "")}"' for key in keys] or [""] * len(modules))
    head = "".join(f'<th scope="col"><button type="button">{column.name}</button></th>' for column in columns)
    rows = "\n".join(
        f'<tr data-risk="{escape(module.layer.risk)}" data-holds="{_holds(module)}">'
        + "".join(f"<td{place[at]}>{column.cell(module)}</td>" for column, place in zip(columns, places))
        + "</tr>"
        for at, module in enumerate(modules)
    )
    opening = f'<table id="layers" data-risks="{" ".join(RISKS)}">'
    return f"{opening}<thead><tr>{head}</tr></thead><tbody>\n{rows}\n</tbody></table>"
