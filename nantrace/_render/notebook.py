"""Shows a report or a run in Jupyter. It uses no script and no stylesheet, so it works in an untrusted notebook."""

import base64
from collections.abc import Sequence

from .._data.history import RunHistory
from .markup import verdict_html
from .picture import Drawing, riskiest, run_to_svg, to_svg
from .style import escape
from .table import Table
from .text import headline, run_headline, to_text

_LAYERS = 6
_CELL = 'style="text-align:left"'


def to_mimebundle(drawing: Drawing) -> dict[str, str]:
    """Returns a report's verdict, picture and riskiest layers for Jupyter."""
    diagnosis = drawing.diagnosis
    columns = Table(diagnosis).columns
    head = "".join(f"<th {_CELL}>{column.name}</th>" for column in columns)
    rows = "".join(
        f"<tr>{''.join(f'<td {_CELL}>{column.cell(module)}</td>' for column in columns)}</tr>"
        for module in riskiest(diagnosis)[:_LAYERS]
    )
    html = verdict_html(diagnosis)
    if diagnosis.modules or diagnosis.layer_history:
        html += _image(to_svg(drawing, with_verdict=False), headline(diagnosis))
    if diagnosis.modules:
        html += (
            "<p><b>Riskiest layers</b></p>"
            '<table class="tex2jax_ignore mathjax_ignore" style="table-layout:auto;margin:0">'
            f"<thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>"
        )
    return {"text/plain": to_text(diagnosis), "text/html": f"<div>{html}</div>", "image/svg+xml": to_svg(drawing)}


def run_to_mimebundle(histories: Sequence[RunHistory]) -> dict[str, str]:
    """Returns the run's picture for Jupyter."""
    svg = run_to_svg(histories)
    return {"text/html": f"<div>{_image(svg, run_headline(histories))}</div>", "image/svg+xml": svg}


def _image(svg: str, description: str) -> str:
    """Wraps an SVG in an image. JupyterLab removes inline SVG from HTML that is not trusted, but keeps an image."""
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    return f'<p><img src="{source}" alt="{escape(description)}" style="max-width:100%"></p>'
