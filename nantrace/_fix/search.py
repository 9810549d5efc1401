"""Searches by trials for the modules to keep in fp32, and the loss scale to use."""

import math
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from .._analysis import build_graph
from .._data.diagnosis import Origin
from .._data.findings import MAX_RERUNS, MAX_SCALE, NoFix, Proof, Unproven
from .._data.formats import FP16, FP32, is_narrow, power, power_below
from .._rerun import Progress, Rerunnable
from .._torch.model import ModelIndex, is_within
from .trials import Outcome, try_step

_DRAWS, _MAX_DRAWS = 16, 96  # a remedy must hold under so many in a row


class Remedy(NamedTuple):
    modules: list[str]  # to keep in fp32
    scale: float | None


class FixSearch:
    def __init__(self, step: Rerunnable, current_scale: float | None, progress: Progress) -> None:
        self.step, self.model, self.current_scale, self.progress = step, step.model, current_scale, progress
        self.trials: dict[tuple[frozenset[str] | None, float, int], Outcome] = {}
        self.draw = 0  # the step's own random numbers
        self.base = 1.0  # the loss scale at which modules are searched for
        self._latest: list[str] = []  # the modules that were tried last

    @property
    def spent(self) -> int:
        return sum(draw == self.draw for _, _, draw in self.trials)

    def attempt(self, modules: list[str] | None, scale: float | None = None) -> Outcome:
        """Tries the step with these modules in fp32, or with everything in fp32 if `modules` is None."""
        scale = scale or self.base
        key = (None if modules is None else frozenset(modules), scale, self.draw)
        if key not in self.trials:
            self.progress.tick("all in fp32" if modules is None else f"{len(modules)} in fp32, scale {power(scale)}")
            self.trials[key] = self.try_once(modules, scale)
        if modules and (self.trials[key].is_healthy or len(modules) > len(self._latest)):
            self._latest = modules
        return self.trials[key]

    def try_once(self, modules: list[str] | None, scale: float) -> Outcome:
        return try_step(self.step, modules, scale, self.draw)

    def as_it_is(self) -> Outcome:
        """Tries the step in its own precision and with its own random numbers."""
        self.draw, self.base = 0, 1.0
        return self.attempt([])

    def confirm(self, remedy: Remedy) -> Proof | None:
        """Tries a fix that was verified on another batch, which takes two reruns where a search takes dozens."""
        result = self._prove(remedy, draws=0)
        return result if isinstance(result, Proof) else None

    def run(self) -> Proof | NoFix:
        remedy = self._search(Remedy([], None))
        draws = 1 if self.attempt(None).drew else 0  # under which the remedy has held
        while isinstance(remedy, Remedy) and 0 < draws < _DRAWS:
            self.draw += 1
            if self.attempt(*remedy).is_healthy:
                draws += 1
            elif self.draw < _MAX_DRAWS:
                earlier, remedy = remedy, self._search(remedy)
                # What was finite at one scale is finite at a lower one, so those draws still count.
                draws = draws + 1 if isinstance(remedy, Remedy) and remedy.modules == earlier.modules else 1
            else:
                remedy = self._failed(self.attempt(*remedy))
        return self._prove(remedy, draws) if isinstance(remedy, Remedy) else remedy

    def best_guess(self, reason: str) -> Unproven:
        """Returns the partial result after `run` was cut short."""
        return Unproven(self._latest, reason, len(self.trials))

    def _prove(self, remedy: Remedy, draws: int) -> Proof | NoFix:
        at_limit = max(Counter(draw for _, _, draw in self.trials).values()) >= MAX_RERUNS
        self.draw = 0
        trial, reference = self.attempt(*remedy), self.attempt(None)
        if not trial.is_healthy:
            return self._failed(trial)
        order = {layer.name: position for position, layer in enumerate(reference.found.record.layers)}
        return Proof(
            modules=sorted(remedy.modules, key=lambda name: order.get(name, 0)),
            scale=remedy.scale,
            current_scale=self.current_scale,
            scaler_device=scaler_device(ModelIndex(self.model)),
            loss=trial.loss,
            fp32_loss=reference.loss,
            output_error=_error_of(trial.outputs, reference.outputs),
            same_choices=_agreement_of(trial.outputs, reference.outputs),
            reruns=len(self.trials),
            at_limit=at_limit,
            draws=draws,
            ran_eagerly=trial.found.record.eager,
        )

    def _search(self, earlier: Remedy) -> Remedy | NoFix:
        """Searches with the current random numbers, for a fix that includes the one for the earlier draws."""
        if earlier.scale is not None and self.attempt(earlier.modules).is_healthy:
            return Remedy(earlier.modules, self._largest_scale(earlier.modules, earlier.scale / 2))
        reference = self.attempt(None)
        origin = reference.found.origin
        # A half weight's gradient, or a cast in the user's code, can overflow although the rerun computes in fp32.
        if origin is not None and not (origin.magnitude and origin.magnitude < FP32.largest):
            return NoFix(reference.found, fails_in_fp32=True, reruns=len(self.trials), other_draw=self.draw > 0)
        modules = self._grow(earlier.modules, reference)
        if not self.attempt(modules).is_healthy:
            return self._failed(self.attempt(modules))
        modules = outermost(self._shrink(modules, earlier.modules, reference) + earlier.modules)
        return Remedy(modules, self._largest_scale(modules, earlier.scale or MAX_SCALE))

    def _failed(self, last: Outcome) -> NoFix:
        return NoFix(last.found, fails_in_fp32=False, reruns=len(self.trials), other_draw=self.draw > 0)

    def _blamed(self) -> set[str | None]:
        origins = {trial.found.origin.module for trial in self.trials.values() if trial.found.origin}
        return origins | {name for trial in self.trials.values() for name in (*trial.absorbed, *trial.elsewhere)}

    def _predicted(self, reference: Outcome) -> tuple[list[str], dict[str, list[str]]]:
        """Returns the modules that handle a value beyond fp16 in the fp32 rerun.

        The first result is those that autocast always runs in fp16. The second is, by class, those like one that
        failed.
        """
        activations = [layer.activation for layer in self.attempt([]).found.record.layers]
        if not any(activation and is_narrow(activation.dtype) for activation in activations):
            return [], {}
        layers, blamed, limit = reference.found.record.layers, self._blamed(), FP16.largest
        alike: dict[str, list[str]] = {layer.type: [] for layer in layers if layer.name in blamed}
        for layer in layers:
            if layer.name and layer.type in alike and layer.matmul_peak <= limit < layer.any_peak:
                alike[layer.type].append(layer.name)
        return [layer.name for layer in layers if layer.matmul_peak > limit], alike

    def _grow(self, modules: list[str], reference: Outcome) -> list[str]:
        """Adds modules until a rerun is healthy."""
        while not (trial := self.attempt(modules)).is_healthy:
            origin = trial.found.origin
            if origin and origin.magnitude and self._is_half_gradient(origin) and self.spent < MAX_RERUNS:
                self.base = power_below(self.base * FP16.largest / origin.magnitude)
                continue
            if "" in modules:
                break
            # A hidden overflow comes first, since what fails after it may fail only because of it.
            hidden = [name for name in trial.absorbed if name and not any(is_within(name, kept) for kept in modules)]
            more = hidden or self._candidates(trial, trial.blamed, modules)
            if len(modules) >= 3:  # one layer at a time would take too long
                sure, alike = self._predicted(reference)
                more += sure + [name for names in alike.values() for name in names]
            modules = outermost(modules + more) if self.spent <= MAX_RERUNS // 2 else [""]
        return modules

    def _is_half_gradient(self, origin: Origin) -> bool:
        """Returns whether the origin is an fp16 weight's `.grad`, which only a scale below 1 can fix."""
        named = ModelIndex(self.model).parameters()
        return any(
            (owner, f"{name}.grad", parameter.dtype) == (origin.module, origin.tensor, torch.float16)
            for owner, name, parameter in named
        )

    def _candidates(self, trial: Outcome, blamed: str | None, modules: list[str]) -> list[str]:
        """Returns the modules to try next: the origin's module, or else those that feed it, or else its parent."""

        def is_new(name: str) -> bool:
            return not any(is_within(name, module) for module in modules)

        parents = {module.name: module.parent for module in trial.found.modules}
        while blamed and blamed not in parents:
            blamed = blamed.rpartition(".")[0]
        if blamed and is_new(blamed):
            return [blamed]
        flow, node = trial.found.record.flow, trial.found.culprits[0].event.flow if trial.found.culprits else None
        if node is not None:
            graph = build_graph([], (*flow, ("\0origin", (node,))))
            feeders = [name for name in graph.predecessors("\0origin") if is_new(name)] if "\0origin" in graph else []
            if feeders:
                return feeders
        while blamed and not is_new(blamed):
            blamed = parents[blamed]
        return [blamed or ""]

    def _shrink(self, modules: list[str], earlier: list[str], reference: Outcome) -> list[str]:
        """Drops the modules that are not needed, and replaces one that was only a guess with its children."""
        needed, blamed = self._needed(modules, earlier, reference), self._blamed()
        children: dict[str | None, list[str]] = {}
        for module in reference.found.modules:
            children.setdefault(module.parent, []).append(module.name)

        def doubtful(names: list[str]) -> list[str]:
            """Returns the modules to try without, latest guess first, so that the origin's module stays."""
            return [name for name in reversed(names) if name not in needed]

        groups = [doubtful(modules)]
        while groups:
            group = groups.pop()
            rest = [name for name in modules if name not in group]
            if not group or self._works(rest):
                modules = rest
            elif len(group) > 1:
                groups += [group[len(group) // 2 :], group[: len(group) // 2]]
            elif group[0] in children and (not group[0] or group[0] not in blamed):
                if self._works(rest + children[group[0]]):
                    modules = rest + children[group[0]]
                    groups.append(doubtful(children[group[0]]))
        return modules

    def _works(self, modules: list[str]) -> bool:
        return self.spent < MAX_RERUNS and self.attempt(modules).is_healthy

    def _needed(self, modules: list[str], earlier: list[str], reference: Outcome) -> set[str]:
        """Returns the modules that are not worth trying one by one."""
        sure, alike = self._predicted(reference)
        needed = {*sure, *earlier}
        for family in alike.values():  # a large one stands or falls together
            if len(family) > 3 and not self._works([name for name in modules if name not in family]):
                needed.update(family)
        return needed

    def _largest_scale(self, modules: list[str], at_most: float) -> float | None:
        """Returns the largest loss scale that a rerun confirms.

        Small gradients vanish at scale 1, so the estimate from that scale is only a starting point.
        """
        trial = self.attempt(modules)
        if not any(each.fits is not None for each in trial.found.record.passes):
            return None
        best, ceiling = self.base, min(at_most, MAX_SCALE if self.base == 1 else 0.5)
        while self.spent < MAX_RERUNS + 8:
            estimate = trial.found.safe_scale.largest if trial.found.safe_scale else ceiling
            if ceiling < 1 or not (trial.is_healthy or trial.found.safe_scale):
                estimate = math.sqrt(2 * best * ceiling)
            scale = power_below(min(estimate, ceiling))
            if scale <= best:
                break
            trial = self.attempt(modules, scale)
            best, ceiling = (scale, ceiling) if trial.is_healthy else (best, scale / 2)
        return best


def scaler_device(index: ModelIndex) -> str | None:
    """Returns the device for a GradScaler, or None if there are fp16 weights to train, whose gradients it refuses."""
    weights = [weight for _, _, weight in index.parameters()]
    if any(weight.dtype is torch.float16 and weight.requires_grad for weight in weights):
        return None
    return weights[0].device.type if weights else "cpu"


def _error_of(outputs: list[Tensor], truths: list[Tensor]) -> float | None:
    """Returns the largest relative error among the float outputs."""
    errors = []
    for output, truth in zip(outputs, truths):
        if output.is_floating_point() and output.shape == truth.shape:
            output, truth = (each.double().nan_to_num(0.0, 0.0, 0.0) for each in (output, truth))
            if truth.any():
                errors.append(float((output - truth).norm() / truth.norm()))
    return max(errors, default=None)


def _agreement_of(outputs: list[Tensor], truths: list[Tensor]) -> bool | None:
    """Returns whether the discrete outputs, such as tokens, are the same; None if there are none."""
    same = [torch.equal(output, truth) for output, truth in zip(outputs, truths) if not output.is_floating_point()]
    return all(same) if same else None


def outermost(names: list[str]) -> list[str]:
    unique = list(dict.fromkeys(names))
    return [name for name in unique if not any(other != name and is_within(name, other) for other in unique)]
