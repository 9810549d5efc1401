"""Gathers the layers' peaks from all ranks into one table of modules and sampled steps."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from ..._data.diagnosis import Diagnosis, Layer, Module, Range
from ..._data.formats import FP16, NEAR, format_of, is_narrow, number, printable
from ..._data.history import LayerHistory, RunHistory
from ..._data.record import Flow
from ..style import NON_FINITE_TEXT
from .steps import StepSpan

MISSING = -1.0  # below every peak, so that max() passes over it. An inf or NaN is stored as math.inf.
RUN_RISKS = ("ok", "safe_in_fp32", "near", "non_finite")
# These keep the page under 2 MB. The last one counts the characters of all names and classes.
_MOST_MODULES, _MOST_SAMPLES, _MOST_CELLS, _MOST_CHARACTERS = 1500, 200, 40_000, 100_000


@dataclass
class ModulePeaks:
    """One module's peaks, with an entry for each sample. Of several ranks, the largest value counts."""

    name: str
    type: str
    dtype: str
    activations: list[float]
    gradients: list[float]
    highest: float = MISSING
    highest_rank: int | None = None


class Peaks:
    """The table. A sample is one sampled step, or several neighbouring ones if the table would be too large."""

    def __init__(self, histories: Sequence[RunHistory]) -> None:
        self.histories = histories
        layers = [(history.rank, layer) for history in histories for layer in history.layers if layer.rows]
        count = len({layer.name for _, layer in layers})
        steps = sorted({row.step for _, layer in layers for row in layer.rows})
        columns = min(len(steps), _MOST_SAMPLES, _MOST_CELLS // min(count or 1, _MOST_MODULES))
        groups = [steps[len(steps) * at // columns : len(steps) * (at + 1) // columns] for at in range(columns)]
        self.samples: list[StepSpan] = [(group[0], group[-1]) for group in groups]
        modules = _gather(layers, {step: at for at, group in enumerate(groups) for step in group}, columns)
        self.modules = _those_that_fit(modules)
        self.left_out = len(modules) - len(self.modules)
        self.dtype = _format_at_risk({module.dtype for module in modules})

    @property
    def possible_risks(self) -> list[str]:
        return [risk for risk in RUN_RISKS if risk != "safe_in_fp32" or is_narrow(self.dtype)]

    def risks(self, module: ModulePeaks) -> list[str]:
        """Judges a module at each sample. An fp32 module in an fp16 run is judged by fp16, which its output meets."""
        limit = format_of(module.dtype if is_narrow(module.dtype) else self.dtype).largest
        is_wider = format_of(module.dtype).largest > limit

        def judge(peak: float) -> str:
            if peak < limit / NEAR:
                return "ok"
            if peak == math.inf:
                return "non_finite"
            return "safe_in_fp32" if is_wider and peak > limit else "near"

        return list(map(judge, map(max, module.activations, module.gradients)))

    def at_last_sample(self) -> Diagnosis:
        """Describes the model as a report does, so that the same code can draw its graph."""
        names, modules = {module.name for module in self.modules}, []
        for module in self.modules:
            activation, gradient = module.activations[-1], module.gradients[-1]
            ranges = _as_range(activation, module.dtype), _as_range(gradient, module.dtype)
            layer, parent = Layer(1, self.risks(module)[-1], *ranges, None), _nearest_ancestor(module.name, names)
            peak, gradient_peak = (each.max if each else None for each in ranges)
            modules.append(Module(module.name, module.type, parent, peak, layer, gradient_peak=gradient_peak))
        flow = _joined_flow((history.flow for history in self.histories), modules)
        return Diagnosis("healthy", "", (), self.dtype, modules=tuple(modules), flow=flow)

    def for_script(self) -> list[dict[str, Any]]:
        """Writes out the table for the page's script. A risk is a digit, which indexes `RUN_RISKS`."""
        digits = {risk: str(at) for at, risk in enumerate(RUN_RISKS)}
        return [
            {
                "name": printable(module.name or "(model)"),
                "dtype": format_of(module.dtype).short,
                "rank": module.highest_rank if len(self.histories) > 1 else None,
                "activation": " ".join(map(peak_text, module.activations)),
                "gradient": " ".join(map(peak_text, module.gradients)),
                "risks": "".join(digits[risk] for risk in self.risks(module)),
            }
            for module in self.modules
        ]


def peak_text(peak: float) -> str:
    return "–" if peak == MISSING else NON_FINITE_TEXT if peak == math.inf else number(peak)


def _gather(layers: list[tuple[int | None, LayerHistory]], column_of: dict[int, int], count: int) -> list[ModulePeaks]:
    modules: dict[str, ModulePeaks] = {}
    for rank, layer in layers:
        if layer.name not in modules:
            modules[layer.name] = ModulePeaks(layer.name, layer.type, layer.dtype, [MISSING] * count, [MISSING] * count)
        module = modules[layer.name]
        activations, gradients = module.activations, module.gradients
        for row in layer.rows:
            at = column_of[row.step]
            if row.activation is not None and row.activation > activations[at]:
                activations[at] = row.activation
            if row.gradient is not None and row.gradient > gradients[at]:
                gradients[at] = row.gradient
            if row.non_finite:
                (activations if row.non_finite == "activation" else gradients)[at] = math.inf
        if (highest := max(*activations, *gradients)) > module.highest:
            module.highest, module.highest_rank = highest, rank
    return list(modules.values())


def _those_that_fit(modules: list[ModulePeaks]) -> list[ModulePeaks]:
    """Keeps the modules with the largest values, in their order."""
    largest = sorted(modules, key=lambda module: -module.highest)[:_MOST_MODULES]
    totals = accumulate(len(module.name) + len(module.type) for module in largest)
    kept = {module.name for module, total in zip(largest, totals) if total <= _MOST_CHARACTERS}
    return [module for module in modules if module.name in kept]


def _format_at_risk(dtypes: set[str]) -> str:
    """Picks the narrowest format of the run. A few fp8 outputs do not set the limit for a whole fp16 model."""
    if any(format_of(dtype) == FP16 for dtype in dtypes):
        return "float16"
    return min(sorted(dtypes), key=lambda dtype: format_of(dtype).largest, default="float32")


def _as_range(peak: float, dtype: str) -> Range | None:
    if peak == MISSING:
        return None
    return Range(None, None, 1, 1, dtype) if peak == math.inf else Range(peak, peak, 0, 0, dtype)


def _nearest_ancestor(name: str, names: Collection[str]) -> str | None:
    while name:
        name = name.rpartition(".")[0]
        if name in names:
            return name
    return None


def _joined_flow(flows: Iterable[Flow], modules: list[Module]) -> Flow:
    """Joins the flows of ranks that run different modules. A call of a module with no peaks goes to its ancestor."""
    names = {module.name for module in modules}
    leaves = names - {module.parent for module in modules}
    joined: list[tuple[str | None, tuple[int, ...]]] = []
    seen: set[str | None] = set()
    for flow in flows:
        called = {name for name, _ in flow}
        if called <= seen:
            continue
        seen |= called
        owners = {
            name: name if name in names else _nearest_ancestor(name, leaves) for name in called if name is not None
        }
        start = len(joined)
        for name, feeders in flow:
            joined.append((None if name is None else owners[name], tuple(start + feeder for feeder in feeders)))
    return tuple(joined)
