"""Defines the colours, the marks and the text widths that all the pictures share."""

import html
import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .._data.comparison import MODULE, WHOLE
from .._data.diagnosis import Diagnosis, Module, Range, peak_of
from .._data.formats import format_of, number, printable
from .._data.history import RunHistory

FONT = "Helvetica, Arial, 'Liberation Sans', sans-serif"

INK, MUTED, RULE, PAPER = "#1b1f24", "#555e68", "#c5ccd3", "#ffffff"
WIRE = "#7a8591"  # a grey that shows on both light and dark
BLUE, VERMILION, GREEN, OCHRE, MAGENTA = "#0072b2", "#b83a00", "#00694e", "#8a5a00", "#c000c0"


class Look(NamedTuple):
    """How a risk is drawn. The colours are from the Okabe-Ito palette, and the mark repeats what they say."""

    fill: str
    stroke: str
    ink: str
    mark: str
    dash: str
    meaning: str


# From least to most serious.
RISKS = {
    "ok": Look("#f2f5f7", "#8a96a1", INK, "", "", "its values fit"),
    "safe_in_fp32": Look("#d8f0e7", GREEN, INK, "✓", "", "its values are too large, but stay in fp32"),
    "downstream": Look("#f3dfeb", "#9c4a78", INK, "○", "5 3", "it only passed an inf/NaN on"),
    "off": Look("#faf3a8", "#8a7d00", INK, "△", "", f"its gradient is over {WHOLE:.0%} off"),
    "far_off": Look(
        "#f2b441", "#7d5400", INK, "▲", "", f"its gradient is over {MODULE:.0%} off, or its update is lost"
    ),
    "near": Look("#faf3a8", "#8a7d00", INK, "△", "", "a value is within 4x of the limit"),
    "over": Look("#f2b441", "#7d5400", INK, "▲", "", "a value would not fit"),
    # The history of a run does not tell an origin from the layers after it.
    "non_finite": Look(MAGENTA, "#5c005c", PAPER, "✖", "", "it holds an inf/NaN"),
    "later_origin": Look("#f0b9a0", "#4d1800", INK, "✕", "", "another inf/NaN was born here later"),
    "origin": Look(VERMILION, "#4d1800", PAPER, "✖", "", "the inf/NaN was born here"),
}
NON_FINITE_TEXT = "inf/NaN"
HARMED = ("origin", "later_origin", "downstream")
_USUAL_RISKS = ("origin", "downstream", "over", "near", "ok")


def look_of(risk: str) -> Look:
    return RISKS.get(risk, RISKS["ok"])


def severity(risk: str) -> int:
    return list(RISKS).index(risk) if risk in RISKS else 0


def is_comparison(diagnosis: Diagnosis) -> bool:
    return diagnosis.error is not None or diagnosis.status == "imprecise"


def size_of(diagnosis: Diagnosis, module: Module) -> float:
    """Returns the figure that ranks layers of the same risk: the error from `compare`, or else the largest value."""
    if is_comparison(diagnosis):
        return module.layer.error or 0.0
    return max(module.peak or 0.0, module.gradient_peak or 0.0)


def accent(diagnosis: Diagnosis) -> str:
    by_status = {"non_finite": VERMILION, "imprecise": OCHRE, "diverging": OCHRE, "healthy": GREEN}
    return by_status.get(diagnosis.status, MUTED)


def run_accent(histories: Sequence[RunHistory]) -> str:
    """Returns the colour of a run's title. It is never green, since a run with no report may still be going."""
    return VERMILION if any(mark.kind == "report" for history in histories for mark in history.marks) else BLUE


def legend(diagnosis: Diagnosis, always: Collection[str] = _USUAL_RISKS) -> tuple[str, dict[str, str]]:
    """Returns the legend's title, and the meaning of each risk that the model has or that is in `always`."""
    if is_comparison(diagnosis):
        meanings = {risk: RISKS[risk].meaning for risk in ("far_off", "off")}
        fine = f"its gradient is within {WHOLE:.0%}, or it has no weights"
        return "gradient error against fp32", {"origin": "precision is lost here", **meanings, "ok": fine}
    limits, present = format_of(diagnosis.dtype), {module.layer.risk for module in diagnosis.modules}
    order = ("origin", "later_origin", "non_finite", "downstream", "over", "near", "safe_in_fp32", "ok")
    risks = [risk for risk in order if risk in always or risk in present]
    return f"risk in {limits.short}, limit {number(limits.largest)}", {risk: RISKS[risk].meaning for risk in risks}


def escape(text: str, quote: bool = True) -> str:
    return html.escape(printable(text), quote)


def text_width(text: str, size: float, bold: bool = False) -> float:
    """Estimates the width in pixels. It errs on the wide side, since the reader's fonts are unknown."""

    def width(character: str) -> float:
        if not character.isascii():
            return 1.05 if unicodedata.east_asian_width(character) in "WFA" and character not in "–·…" else 0.8
        if character in " .,:;'|!iljtfrI()[]-/":
            return 0.34
        return 0.95 if character in "mwMW@%" else 0.74 if character.isupper() else 0.58

    return sum(map(width, printable(text))) * size * (1.08 if bold else 1.0)


def shorten(text: str, width: float, size: float, bold: bool = False) -> str:
    """Cuts a text to fit `width`. It cuts from the middle, where names differ least."""
    text = printable(text)
    keep = min(len(text), int(width / (0.3 * size)))
    cut = text
    while keep > 4 and text_width(cut, size, bold) > width:
        keep -= 1
        cut = f"{text[: keep // 2]}…{text[-(keep - keep // 2) :]}"
    return cut


def wrap(text: str, width: float, size: float, bold: bool = False) -> list[str]:
    """Breaks a text into lines. A word stays whole unless it is wider than a line."""
    lines, used, space = [""], 0.0, text_width(" ", size, bold)
    for word in text.split():
        word = shorten(word, width, size, bold)
        length = text_width(word, size, bold)
        if lines[-1] and used + length > width:
            lines.append("")
            used = 0.0
        lines[-1] = f"{lines[-1]} {word}".lstrip()
        used += length + space
    return lines


def label(x: float, y: float, text: str, size: int = 12, fill: str = INK, extra: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}" fill="{fill}" {extra}>{escape(text)}</text>'


def range_text(*ranges: Range | None) -> str:
    """Writes the peak of these ranges, or the kind of non-finite value that they hold."""
    has_nan, has_inf = any(r.nans for r in ranges if r), any(r.infs for r in ranges if r)
    if has_nan or has_inf:
        return NON_FINITE_TEXT if has_nan and has_inf else "NaN" if has_nan else "inf"
    return number(peak_of(*ranges))
