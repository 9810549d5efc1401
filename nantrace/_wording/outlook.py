"""What is said of a step with no origin: how much room it has left."""

from collections.abc import Iterator

from .._data.diagnosis import Module
from .._data.findings import Findings
from .._data.formats import NEAR, Format, format_of, number, power
from .._data.verdict import Code, Row, row
from .phrases import has_half_precision, listed, module_name


def describe_outlook(found: Findings) -> Iterator[Row]:
    limits, by_peak = format_of(found.record.dtype), _highest_first(found.modules)
    openings = {"over": f"Would not fit {limits.short}", "near": f"Within {NEAR}x of {limits.short}'s limit"}
    for risk, opening in openings.items():
        if at_risk := [module for module in by_peak if module.layer.risk == risk]:
            yield row(risk, f"{opening}: {_with_their_peaks(at_risk)}")
    if by_peak and (top := by_peak[0]).layer.risk == "ok":
        yield row("peak", f"Activations reach {_room(top.peak or 1, top.name, limits)}.{_gradient_peak(found)}")
    yield from _room_for_the_scale(found, limits)
    if found.status == "healthy" and found.record.passes and has_half_precision(found):
        compare = Code("nantrace.compare(compute_loss, model)")
        yield row("next", "Finite is not yet precise. If it trains worse than in fp32: ", compare, ".")


def _highest_first(modules: tuple[Module, ...]) -> list[Module]:
    """Of those with one peak, a leaf comes before its parents."""
    parents = {module.parent for module in modules}
    measured = [module for module in modules if module.peak]
    return sorted(measured, key=lambda module: (-(module.peak or 0), module.name in parents))


def _with_their_peaks(modules: list[Module]) -> str:
    """A parent or a dropout that only hands a value on is counted, but not named."""
    makers: dict[float | None, str] = {}
    for module in modules:
        makers.setdefault(module.peak, module.name)
    text = listed([f"{module_name(name)} ({number(peak)})" for peak, name in makers.items()]) + "."
    if others := len(modules) - len(makers):
        text += f" The same {'values pass' if len(makers) > 1 else 'value passes'} through {others:,} more."
    return text


def _room_for_the_scale(found: Findings, limits: Format) -> Iterator[Row]:
    safe = found.safe_scale
    if safe is None or (safe.predicted and "bfloat16" in found.formats):
        return
    fit = f"The gradients {'would fit' if safe.predicted else 'fit'} {limits.short}"
    yield row("scale", f"{fit} up to a loss scale of {power(safe.largest)}; this step used {power(safe.used)}.")


def _room(peak: float, module: str, limits: Format) -> str:
    return f"{number(peak)} in {module_name(module)}, {number(limits.largest / peak)}x below {limits.short}'s limit"


def _gradient_peak(found: Findings) -> str:
    """Where the gradients are in the narrow format, and have less room than the activations."""
    limits, fits = format_of(found.record.dtype), [each.fits for each in found.record.passes if each.fits]
    peak = max((module.peak or 0.0 for module in found.modules), default=0.0)
    if not fits or found.record.dtype != "float16" or limits.largest / min(fits) <= peak:
        return ""
    return f" The scaled gradients reach {number(limits.largest / min(fits))}, {number(min(fits))}x below it."
