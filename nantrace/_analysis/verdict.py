"""The answer in words: a headline, then a few labelled lines."""

from __future__ import annotations

import os
from collections.abc import Iterator

from .._diagnosis import Module
from .._formats import format_of, number, power
from .._record import NAN, Record, Site
from .advice import about_the_scale, explain
from .blame import Blame
from .origin import Culprit, fed_by
from .scale import SafeScale
from .words import bad_values, counted, listed, module_name, span, tensor_name

Line = tuple[str, str]
_CAUSES = {
    "loss_scale": "loss scale too high",
    "division_by_zero": "division by zero",
    "domain": "argument out of domain",
    "masked_row": "fully masked row",
    "inf_arithmetic": "arithmetic on infinity",
    "empty_reduction": "empty reduction",
    "infeasible_target": "infeasible target",
    "unknown": "cause unknown",
}


class Verdict:
    def __init__(
        self, record: Record, blame: Blame, culprits: list[Culprit], modules: tuple[Module, ...], safe: SafeScale | None
    ) -> None:
        self.record, self.blame, self.culprits, self.modules, self.safe = record, blame, culprits, modules, safe
        self.limits = format_of(record.dtype)
        self.gap = record.cut_short
        if not record.layers:
            self.gap = self.gap or (
                "the model never ran inside the block. Call the module that you passed to trace there, as model(x), "
                "on the thread that entered the block"
            )
        elif record.unseen and not any(
            layer.activation and layer.activation.low is not None for layer in record.layers
        ):
            self.gap = self.gap or "none of the model's values could be read"
        self.status = "non_finite" if culprits else "incomplete" if self.gap else "healthy"

    def headline(self) -> str:
        if not self.culprits:
            if self.gap:
                return f"Incomplete: no harmful inf/NaN was seen, but {self.gap}."
            over = [module for module in self.modules if module.layer.risk == "over"]
            more = f", but {counted(len(over), 'layer')} would not fit {self.limits.short}" if over else ""
            if any(layer.activation and layer.activation.dtype == self.record.dtype for layer in self.record.layers):
                more = ""  # the step ran in that format, so those layers are wider on purpose, or get a warning
            return f"Healthy: no inf/NaN reached the loss, the gradients or the weights{more}."
        culprit = self.culprits[0]
        origin, what = culprit.origin, "NaN" if culprit.kind == NAN else "inf"
        if origin.cause == "other_rank":
            return f"{what} came from another rank."
        if origin.phase == "input":
            return f"{what} came in with the data{f': {origin.tensor}' if origin.tensor else ''}"
        if origin.phase == "parameter":
            return f"{what} was already in {'.'.join(filter(None, (origin.module, origin.tensor)))} before the step"
        cause = _CAUSES.get(origin.cause) or f"{format_of(culprit.event.stats.dtype).short} overflow"
        op = f" in {origin.op}" if origin.op else ""
        if origin.phase == "optimizer":
            victim = ".".join(filter(None, (origin.module, origin.tensor)))
            return f"{what} born in the optimizer's update of {victim}: {cause}{op}"
        return f"{what} born in {module_name(origin.module)} ({origin.phase}): {cause}{op}"

    def lines(self) -> tuple[Line, ...]:
        return (*(self._failure() if self.culprits else self._outlook()), *self._notes())

    def _code(self, site: Site, label: str) -> Iterator[Line]:
        if site.file and site.line:
            source = self.record.sources.get((site.file, site.line), "")
            yield label, f"{os.path.basename(site.file)}:{site.line}  {source}".rstrip()

    def _failure(self) -> Iterator[Line]:
        culprit = self.culprits[0]
        origin = culprit.origin
        why, fix = explain(self.record, culprit, self.safe)
        yield from self._code(Site(file=origin.file, line=origin.line), "where")
        if culprit.event.inner is not None:
            yield from self._code(culprit.event.inner, "inside")
        calls = next((module.layer.calls for module in self.modules if module.name == origin.module), 1)
        if origin.call is not None and calls > 1:
            why += f" This was call {origin.call} of that module's {calls}, counting from 0."
        yield "why", why
        if values := self._values(culprit):
            yield "values", values
        yield "damage", self._damage(culprit)
        if scale := about_the_scale(self.record, self.culprits, self.safe):
            yield "scale", scale
        yield "fix", fix

    def _values(self, culprit: Culprit) -> str:
        operands = culprit.event.operands
        parts = [f"{tensor_name(label) if label else 'operand'} {span(stats)}" for label, stats in operands[:3]]
        named = {label.name for label, _ in operands if label}
        for layer in self.record.layers:
            if layer.name == culprit.origin.module and culprit.origin.phase in ("forward", "backward"):
                parts += [f"{name} {span(stats)}" for name, stats in layer.parameters[:2] if name not in named]
        return "; ".join(parts)

    def _damage(self, culprit: Culprit) -> str:
        stats = culprit.event.stats
        harmed: dict[str, set[object]] = {}
        for sighting, _ in self.blame.harms:
            harmed.setdefault(sighting.label.role, set()).add(sighting.label)
        parts = ["the loss"] if "loss" in harmed else []
        outputs = sum(sighting.label.role == "output" for sighting in self.record.sightings)
        if outputs and culprit.origin.phase != "backward":
            parts.insert(0, f"{outputs} of {self.record.outputs} outputs" if self.record.outputs > 1 else "the output")
        nouns = {"gradient": "gradient", "parameter": "parameter", "buffer": "buffer", "state": "optimizer tensor"}
        parts += [counted(len(harmed[role]), noun) for role, noun in nouns.items() if role in harmed]
        text = f"{bad_values(stats)} of {stats.size:,} values, " if culprit.event.source is None else ""
        text += f"{'reaching' if text else 'It reached'} {', '.join(parts)}."
        if culprit.origin.phase not in ("forward", "backward") or culprit.origin.cause == "other_rank":
            return text
        if (first := self._first_victim(culprit)) is not None:
            text += f" The next layer, {first}, only passed it on."
        if 0 < outputs < self.record.outputs and culprit.origin.phase == "forward":
            text += " The other outputs are finite because it does not feed them."
        elsewhere = list(
            dict.fromkeys(c.origin.module for c in self.culprits if c.origin.module != culprit.origin.module)
        )
        if elsewhere:
            text += f" More was born later, in {listed([module_name(name) for name in elsewhere], 1)}."
        return text

    def _first_victim(self, culprit: Culprit) -> str | None:
        """The next layer that the value reached: often a norm, and the one that gets the blame."""
        events, parents = self.record.events, {module.parent for module in self.modules}
        start = next(index for index, event in enumerate(events) if event is culprit.event)
        victims = {m.name for m in self.modules if m.layer.risk == "downstream" and m.name not in parents}
        reached = (events[index].site.module for index in fed_by(self.record, start))
        first = next((name for name in reached if name in victims), None)
        return None if any(other.origin.module == first for other in self.culprits) else first

    def _outlook(self) -> Iterator[Line]:
        if not self.modules:
            return
        limits, parents = self.limits, {module.parent for module in self.modules}
        by_peak = sorted((m for m in self.modules if m.peak), key=lambda m: (-(m.peak or 0), m.name in parents))
        for risk, text in (("over", f"Would not fit {limits.short}"), ("near", f"Within 4x of {limits.short}'s limit")):
            # A parent or a dropout that only hands a value on adds nothing.
            distinct = {m.peak: m for m in reversed(by_peak) if m.layer.risk == risk}
            names = [f"{module_name(m.name)} ({number(m.peak)})" for m in reversed(distinct.values())]
            if names:
                yield risk, f"{text}: {listed(names)}."
        if by_peak and by_peak[0].layer.risk == "ok":
            top = by_peak[0]
            room = number(limits.largest / (top.peak or 1))
            yield "peak", f"{number(top.peak)} in {module_name(top.name)}, {room}x below {limits.short}'s limit."
        if self.safe is not None:
            verb = "would fit" if self.safe.predicted else "fit"
            yield (
                "scale",
                (
                    f"The gradients {verb} {limits.short} up to a loss scale of {power(self.safe.largest)}; "
                    f"this step used {power(self.safe.used)}."
                ),
            )
        elif not self.record.passes:
            yield "note", "No backward pass ran, so the model's outputs stood for the loss."

    def _notes(self) -> Iterator[Line]:
        if self.record.eager:
            yield "note", "Seen in eager mode: compiled code ran uncompiled, and fused kernels can round differently."
        if self.culprits and self.record.cut_short:
            yield "note", f"This is only part of the step: {self.record.cut_short}."
        if self.record.unseen:
            yield "unseen", f"{listed(self.record.unseen, 2)}."
