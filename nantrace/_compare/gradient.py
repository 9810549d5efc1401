"""Measures how far the gradient and the discrete choices are from fp32, with all or any part of the step rounding."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._data.comparison import FLIPS, GROWTH, INEVITABLE, MODULE, NOISE, NUDGE, WHOLE, Convergence, Symptom
from .._data.formats import format_of
from .._data.record import Site
from .step import Recording
from .tape import Choice, Memory, Op, Plan, Rounding, TapePlayer, View

_PATTERN = 4099  # a prime, so that no two rows of a weight are nudged alike
_FEWEST_FLIPS = 3
_SHORT_ROW = 8
_RMS_ROUNDING = 0.22  # of a value, in steps of the format at 1
Gauge = tuple[list[Op], Callable[[Rounding], float]]


class Errors(NamedTuple):
    """Squared norms of the gradient's error and of the true gradient, by module. The key None is the whole model."""

    off: dict[str | None, float]
    true: dict[str | None, float]

    def of(self, module: str | None) -> float:
        return _ratio(self.off[module], self.true[module])

    def by_module(self) -> dict[str, float]:
        """Returns each module's error. It skips those whose true gradient is 0, as before a norm, and so only noise."""
        little = WHOLE**2 * self.true[None]
        names = [name for name in self.true if name is not None and (self.of(name) < NOISE or self.off[name] > little)]
        return {name: min(self.of(name), sys.float_info.max) for name in names}


class Gradient:
    """Measures the error of the gradient, or of the outputs if the step has no loss."""

    def __init__(self, recording: Recording, tick: Callable[[], None]) -> None:
        self.tick, self.weights = tick, recording.weights
        self.owners: dict[View, set[str | None]] = {taped.view: {None} for taped in recording.outputs}
        for label, taped in recording.gradients.items():
            self.owners.setdefault(taped.view, {None}).add(label.module)
        wanted = [*self.owners, *(loss.view for loss in recording.losses)]
        self.plan = Plan(recording.recorder.tape, {view: view for view in wanted})
        # A choice that no gradient depends on still matters if it is stored, as a router's balancing bias is.
        stored = [taped.view for taped in recording.after.values()]
        self._with_state = Plan(recording.recorder.tape, {view: view for view in (*wanted, *stored)})
        self.flips: dict[Site, tuple[int, int]] = {}  # how many choices differ from the true ones, and of how many
        player = TapePlayer(Rounding())
        player.on_choice = self._count_flips
        truth = self._all_of(player, self._with_state)
        self.truth = {view: truth[view] for view in self.owners}
        self.losses = _losses_of(recording, truth)
        self.kept_narrow = player.kept_narrow
        measure = _spread if recording.outputs else _norm
        self._sizes = {view: measure(true) for view, true in self.truth.items()}
        made = (*recording.outputs, *recording.gradients.values())
        self.errors = self._pooled({view: _norm(self.truth[view] - value) for view, value in made}, self._sizes)

    def symptoms(self) -> list[Symptom]:
        """Returns the symptoms, the most important first.

        Flips lead, because after one the gradient is another step's.
        """
        flips = [
            Symptom("flips", count / size, site.module, site)
            for site, (count, size) in self.flips.items()
            if count > FLIPS * size and count >= _FEWEST_FLIPS
        ]
        whole = [Symptom("whole", self.errors.of(None))] if self.errors.of(None) > WHOLE else []
        modules = [Symptom("module", error, name) for name, error in self.errors.by_module().items() if error > MODULE]
        return flips + whole + sorted(modules, key=lambda symptom: -symptom.size)

    def size_of(self, symptom: Symptom) -> float:
        """Returns the size, in this step, of a symptom that another step had."""
        if symptom.site is None:
            return self.errors.of(symptom.module) if symptom.module in self.errors.true else math.inf
        place = _place(symptom.site)
        return max((count / size for site, (count, size) in self.flips.items() if _place(site) == place), default=0.0)

    def gauge(self, symptom: Symptom) -> Gauge:
        """Returns the ops that lead to the symptom, and a function for its size when only some of them round."""
        if symptom.site is not None:
            return self._flip_gauge(symptom.site)
        return self.plan.ops, lambda how: self._against(self.truth, self._sizes, TapePlayer(how)).of(symptom.module)

    def _flip_gauge(self, site: Site) -> Gauge:
        choosing = [step.op for step in self._with_state.steps if step.chooses and step.op.site == site]
        plan = Plan(self._with_state.ops, {view: view for op in choosing for view in op.pins})

        def choices(rounding: Rounding) -> dict[Op, Choice]:
            self.tick()
            player, made = TapePlayer(rounding), {}
            player.on_choice = lambda op, choice, recorded: made.update({op: choice} if op.site == site else {})
            player.play(plan, lambda key, value: None)
            return made

        def share(rounding: Rounding) -> float:
            flips = [truth[op].flips_in(choice.chosen) for op, choice in choices(rounding).items()]
            return sum(count for count, _ in flips) / sum(size for _, size in flips)

        truth = choices(Rounding())
        return plan.ops, share

    def _count_flips(self, op: Op, choice: Choice, recorded: Tensor) -> None:
        (count, size), earlier = choice.flips_in(recorded), self.flips.get(op.site, (0, 0))
        self.flips[op.site] = earlier[0] + count, earlier[1] + size

    def near_convergence(self, symptoms: list[Symptom], dtype: str) -> dict[Symptom, Convergence]:
        """Returns the symptoms of a tiny true gradient: rounded weights cause them, and they vanish nearby."""
        here, rounded = self.errors, self._nudged(format_of(dtype).step_at(1) * _RMS_ROUNDING)
        moved = self._against(self.truth, self._sizes, TapePlayer(Rounding(), rounded))
        shares = {s: _ratio(moved.off[s.module], here.off[s.module]) for s in symptoms if s.site is None}
        if max(shares.values()) < INEVITABLE:
            return {}
        nearby = self._nudged(NUDGE, 1 - NUDGE)
        truth = self._all_of(TapePlayer(Rounding(), nearby), self.plan)
        sizes = {view: _norm(truth[view]) for view in self.truth}
        there, found = self._against(truth, sizes, TapePlayer(Rounding(lambda op: True), nearby)), {}
        for symptom, share in shares.items():
            growth, error = _ratio(there.true[symptom.module], here.true[symptom.module]), there.of(symptom.module)
            is_tiny = share >= INEVITABLE and growth >= max(GROWTH, 1 / share)
            if is_tiny and error < max(symptom.limit * GROWTH, symptom.size / GROWTH):
                found[symptom] = Convergence(growth, error)
        return found

    def with_altered(self, altered: dict[Memory, Callable[[Tensor], None]]) -> float:
        """Returns how far the true gradient moves when those tensors start from other values."""
        return self._against(self.truth, self._sizes, TapePlayer(Rounding(), altered)).of(None)

    def with_rounded_weights(self, dtype: str) -> float:
        return self.with_altered(self._nudged(format_of(dtype).step_at(1) * _RMS_ROUNDING))

    def _nudged(self, share: float, mean: float = 1.0) -> dict[Memory, Callable[[Tensor], None]]:
        """Returns functions that multiply each weight by `mean`, plus or minus `share`."""
        noise = torch.randn(_PATTERN, generator=torch.Generator().manual_seed(0), device="cpu")
        pattern = mean + share * noise

        def nudge(flat: Tensor) -> None:
            whole, factors = len(flat) // _PATTERN * _PATTERN, pattern.to(flat.device).roll(len(flat))
            flat[:whole].view(-1, _PATTERN).mul_(factors)
            flat[whole:].mul_(factors[: len(flat) - whole])

        return dict.fromkeys((view.memory for view in self.weights), nudge)

    def _all_of(self, player: TapePlayer, plan: Plan) -> dict[View, Tensor]:
        self.tick()
        truth: dict[View, Tensor] = {}
        player.play(plan, truth.__setitem__)
        return truth

    def _against(self, truth: dict[View, Tensor], sizes: dict[View, Tensor], player: TapePlayer) -> Errors:
        self.tick()
        off = {}

        def measure(view: View, value: Tensor) -> None:
            if view in sizes:
                off[view] = _norm(truth[view] - value)

        player.play(self.plan, measure)
        return self._pooled(off, sizes)

    def _pooled(self, off: dict[View, Tensor], sizes: dict[View, Tensor]) -> Errors:
        errors = Errors(defaultdict(float), defaultdict(float))
        for view, owners in self.owners.items():
            for norms, sums in zip((off, sizes), errors):
                square = float(norms[view]) ** 2
                for owner in owners:
                    sums[owner] += square
        return errors


def _ratio(square: float, other: float) -> float:
    return math.sqrt(square / other) if other else math.inf if square else 0.0


def _place(site: Site) -> tuple[Any, ...]:
    return site.module, site.op, site.file, site.line


def _norm(tensor: Tensor) -> Tensor:
    """Returns the norm of the finite values. An output may hold a mask's -inf."""
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    norm: Tensor = torch.linalg.vector_norm(values)
    return norm if norm.isfinite() else torch.linalg.vector_norm(values.nan_to_num(0.0, 0.0, 0.0))


def _spread(output: Tensor) -> Tensor:
    """Returns the norm of the rows about their own means, so that an offset shared by all logits hides no error."""
    if output.dim() < 2 or output.size(-1) < _SHORT_ROW:
        return _norm(output)
    finite = output.where(output.isfinite(), torch.nan)
    return _norm(finite - finite.nanmean(-1, keepdim=True))


def _losses_of(recording: Recording, truth: dict[View, Tensor]) -> tuple[float, float] | None:
    """Returns the loss as the step ran, and in fp32."""
    if not recording.losses:
        return None
    as_it_ran = sum(float(loss.value) for loss in recording.losses)
    return as_it_ran / recording.factor, sum(float(truth[loss.view]) for loss in recording.losses) / recording.factor
