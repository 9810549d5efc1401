"""The report as one offline page, and the HTML pieces that a notebook shows too."""

from importlib.resources import files

from .._data.diagnosis import Diagnosis, Module, Range, is_bad, peak_of
from .._data.formats import number
from .picture import Tree, accent, to_svg
from .style import escape, look_of, severity
from .text import headline, verdict_rows

COLUMNS = ("layer", "class", "risk", "calls", "activation", "gradient", "parameter gradient")
_CODE_ROWS = ("where", "from", "inside")
_LEFT = "text-align:left;vertical-align:top"


def verdict_html(diagnosis: Diagnosis) -> str:
    """Text takes the page's colour, so that it suits light and dark themes alike."""
    rows = "".join(
        f'<tr style="background:none"><th style="{_LEFT};padding:2px 12px 2px 0">{escape(name)}</th>'
        f'<td style="{_LEFT};padding:2px 0">'
        f"{f'<code>{escape(text)}</code>' if name in _CODE_ROWS else escape(text)}</td></tr>"
        for name, text in verdict_rows(diagnosis)
    )
    return (
        f'<div class="verdict tex2jax_ignore mathjax_ignore" '
        f'style="border-left:5px solid {accent(diagnosis)};padding-left:12px">'
        f'<p style="font-size:1.25em;font-weight:bold;margin:0 0 6px">{escape(headline(diagnosis))}</p>'
        f'<table style="table-layout:auto;margin:0">{rows}</table></div>'
    )


def badge(risk: str) -> str:
    look = look_of(risk)
    style = f"background-color:{look.fill};color:{look.ink};padding:1px 6px;border-radius:4px;white-space:nowrap"
    return f'<span style="{style}">{escape(f"{look.mark} {risk}".strip())}</span>'


def _range(values: Range | None) -> str:
    if values is None:
        return "–"
    parts = [] if values.min is None else [f"{number(values.min)} to {number(values.max)}"]
    parts += [f"{count:,} {kind}" for count, kind in ((values.nans, "NaN"), (values.infs, "inf")) if count]
    return ", ".join(parts) or "–"


def cells(module: Module) -> list[tuple[str, str | None]]:
    """For each of COLUMNS, its HTML and the number to sort by."""
    layer = module.layer
    ranges = (layer.activation, layer.gradient, layer.parameter_gradient)
    return [
        (escape(module.name or "(model)"), None),
        (escape(module.type), None),
        (badge(layer.risk), str(severity(layer.risk))),
        (f"{layer.calls:,}", str(layer.calls)),
        *((_range(r), "Infinity" if is_bad(r) else f"{peak_of(r) or 0:.6g}") for r in ranges),
    ]


def _table(diagnosis: Diagnosis) -> str:
    head = "".join(f'<th scope="col"><button type="button">{name}</button></th>' for name in COLUMNS)
    rows = [
        f'<tr data-name="{escape(module.name)}">'
        + "".join(f'<td data-key="{key}">{text}</td>' if key else f"<td>{text}</td>" for text, key in cells(module))
        + "</tr>"
        for module in diagnosis.modules
    ]
    return f'<table id="layers"><thead><tr>{head}</tr></thead><tbody>\n' + "\n".join(rows) + "\n</tbody></table>"


def _tree(diagnosis: Diagnosis) -> str:
    tree = Tree(diagnosis)
    worst = {module.name: module.layer.risk for module in diagnosis.modules}
    for module in sorted(diagnosis.modules, key=lambda module: -len(module.name)):  # children before parents
        if module.parent is not None:
            worst[module.parent] = max(worst[module.parent], worst[module.name], key=severity)
    parts: list[str] = []
    stack: list[str | None] = list(reversed(tree.children.get(None, [])))
    while stack:
        name = stack.pop()
        if name is None:
            parts.append("</details>")
            continue
        module = tree.modules[name]
        line = f"{badge(worst[name])} {escape(name or '(model)')} <small>{escape(module.type)}</small>"
        if name in tree.children:
            opened = " open" * (worst[name] == "origin" or not name)
            parts.append(f'<details data-name="{escape(name)}"{opened}><summary>{line}</summary>')
            stack += [None, *reversed(tree.children[name])]
        else:
            parts.append(f'<div data-name="{escape(name)}">{line}</div>')
    return "\n".join(parts)


def to_html(diagnosis: Diagnosis) -> str:
    style, script = ((files("nantrace._render") / name).read_text("utf-8") for name in ("page.css", "page.js"))
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>nantrace: {escape(headline(diagnosis))}</title>
<style>{style}</style>
</head>
<body>
{verdict_html(diagnosis)}
<p class="hint">Click a box to list the layers in it.</p>
<div id="picture">{to_svg(diagnosis, with_verdict=False)}</div>
<h2>Layers</h2>
<p><input id="search" type="search" placeholder="Search by name, class or risk" aria-label="Search the layers">
<button id="all" type="button">Show all</button> <span id="count" role="status"></span></p>
<div class="scroll">{_table(diagnosis)}</div>
<h2>Module tree</h2>
<div id="tree">{_tree(diagnosis)}</div>
<script>{script}</script>
</body>
</html>
"""
