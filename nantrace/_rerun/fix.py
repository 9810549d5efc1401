"""The front door: `find_fix`, a search by reruns for the modules to keep in fp32 and the loss scale to use."""

import math
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from .._analysis import build_graph
from .._data.diagnosis import Fix, Origin
from .._data.findings import MAX_RERUNS, MAX_SCALE, AbsorbedOverflow, Findings, Proof
from .._data.formats import FP16, FP32, is_narrow, power, power_below
from .._torch import private
from .._torch.model import Model, ModelIndex, active_scaler, is_within
from .._wording import describe_fix, describe_no_fix
from .fp32 import keep_fp32
from .isolation import Refused, Rerun, check_loss_function, single_loss

_QUIET_SECONDS = 5.0
_DRAWS, _MAX_DRAWS = 16, 96  # a remedy must hold under so many in a row
Remedy = tuple[list[str], float | None]  # the modules to keep in fp32, and the loss scale
_DISTRIBUTED = (
    "find_fix cannot run on a distributed model: {why}. The ranks' searches would differ, and the job would hang. "
    "Load the weights and the batch into one process, or pass ddp.module and a function that calls only that."
)


def find_fix(compute_loss: Callable[[], Any], model: Model, *, scaler: Any = None) -> Fix:
    """Rerun `compute_loss()` and its backward pass to find the least that makes the step finite.

    Tensors, gradients, the scaler, the random state and the Python state within its reach are left as they were.

    Args:
        compute_loss: Takes no arguments, runs the forward pass under its own autocast if any, and returns the
            unscaled loss. It calls neither backward nor the optimizer.
        model: A module, or a dict of named modules.
        scaler: The run's `GradScaler`, to compare its scale with the safe one.
    """
    check_loss_function(compute_loss, "find_fix")
    if ModelIndex(model).is_parallel():
        raise RuntimeError(_DISTRIBUTED.format(why="it is wrapped in DDP or FSDP"))
    scaler = active_scaler(scaler)
    try:
        return _Search(compute_loss, model).run(scaler.get_scale() if scaler else None)
    except Refused as refusal:
        raise RuntimeError(_DISTRIBUTED.format(why=refusal)) from None


@dataclass
class _Trial:
    found: Findings
    loss: float
    drew: bool

    @property
    def absorbed(self) -> list[str | None]:
        return [hazard.event.site.module for hazard in self.found.hazards if isinstance(hazard, AbsorbedOverflow)]

    @property
    def sound(self) -> bool:
        is_finite = not self.found.culprits and self.found.gap in (None, "eager") and math.isfinite(self.loss)
        return is_finite and not self.absorbed


class _Search:
    def __init__(self, compute_loss: Callable[[], Any], model: Model) -> None:
        self.compute_loss, self.model = compute_loss, model
        self.trials: dict[tuple[frozenset[str] | None, float, int], _Trial] = {}
        self.draw = 0  # the step's own random numbers
        self.base = 1.0  # the loss scale at which modules are searched for
        self.started = time.monotonic()

    @property
    def spent(self) -> int:
        return sum(draw == self.draw for _, _, draw in self.trials)

    def attempt(self, modules: list[str] | None, scale: float | None = None) -> _Trial:
        """With None, all in fp32."""
        scale = scale or self.base
        key = (None if modules is None else frozenset(modules), scale, self.draw)
        if key not in self.trials:
            if time.monotonic() - self.started > _QUIET_SECONDS:
                what = "all in fp32" if modules is None else f"{len(modules)} in fp32, scale {power(scale)}"
                print(f"nantrace.find_fix: rerun {len(self.trials) + 1} ({what})", file=sys.stderr)
            self.trials[key] = self._rerun(modules, scale)
        return self.trials[key]

    def _rerun(self, modules: list[str] | None, scale: float) -> _Trial:
        losses = []
        with (
            Rerun(self.model, [self.compute_loss], draw=self.draw) as rerun,
            keep_fp32(self.model, [""] if modules is None else modules),
            ExitStack() as stack,
        ):
            if modules is None:
                stack.enter_context(private.no_autocast_at_all())

            def step() -> None:
                loss = single_loss(self.compute_loss())
                losses.append(loss.detach())
                if loss.requires_grad:
                    rerun.backward(loss.float() * scale)

            found = rerun.trace(step)
        if not found.record.layers:
            raise ValueError("compute_loss never called the model. Pass the model that it runs, as model(x).")
        return _Trial(found, float(losses[0]) if losses else math.nan, rerun.drew)

    def run(self, current_scale: float | None) -> Fix:
        remedy: Remedy | Fix = self._search([], None)
        random, held = self.attempt(None).drew, 1
        while random and not isinstance(remedy, Fix) and held < _DRAWS:
            self.draw += 1
            if self.attempt(*remedy).sound:
                held += 1
            elif self.draw < _MAX_DRAWS:
                remedy, held = self._search(*remedy), 1
            else:
                remedy = self._failed(self.attempt(*remedy))
        if isinstance(remedy, Fix):
            return remedy
        at_limit = any(count >= MAX_RERUNS for count in Counter(draw for _, _, draw in self.trials).values())
        self.draw = 0
        (modules, scale), trial, reference = remedy, self.attempt(*remedy), self.attempt(None)
        if not trial.sound:
            return self._failed(trial)
        order = {layer.name: position for position, layer in enumerate(reference.found.record.layers)}
        modules.sort(key=lambda name: order.get(name, 0))
        weights = [parameter for _, _, parameter in ModelIndex(self.model).parameters()]
        effort = (len(self.trials), at_limit, held if random else 0)
        proof = Proof(modules, scale, current_scale, trial.loss, reference.loss, *effort, trial.found.record.eager)
        half = any(weight.dtype is torch.float16 and weight.requires_grad for weight in weights)
        text = describe_fix(proof, None if half else weights[0].device.type if weights else "cpu")
        return Fix(modules, scale, False, proof.changes or not half, text)

    def _search(self, earlier: list[str], earlier_scale: float | None) -> Remedy | Fix:
        """Under the current draw, and no less careful than the remedy for earlier ones. A Fix if there is none."""
        if earlier_scale is not None and self.attempt(earlier).sound:
            return earlier, self._largest_scale(earlier, earlier_scale / 2)
        reference = self.attempt(None)
        origin = reference.found.origin
        # A half weight's gradient, or a cast in the user's code, can overflow although the rerun computes in fp32.
        if origin is not None and not (origin.magnitude and origin.magnitude < FP32.largest):
            return Fix([], None, True, False, describe_no_fix(reference.found, None, bool(self.draw)))
        modules = self._grow(earlier, reference)
        if not self.attempt(modules).sound:
            return self._failed(self.attempt(modules))
        modules = _outermost(self._shrink(modules, earlier, reference) + earlier)
        return modules, self._largest_scale(modules, earlier_scale or MAX_SCALE)

    def _failed(self, last: _Trial) -> Fix:
        return Fix([], None, False, False, describe_no_fix(last.found, len(self.trials), bool(self.draw)))

    def _blamed(self) -> set[str | None]:
        origins = {trial.found.origin.module for trial in self.trials.values() if trial.found.origin}
        return origins | {name for trial in self.trials.values() for name in trial.absorbed}

    def _predicted(self, reference: _Trial) -> tuple[list[str], dict[str, list[str]]]:
        """From the fp32 rerun, the modules that handle a value beyond fp16.

        First those that autocast runs in fp16 whatever they are given; then, by class, those like one that has failed.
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

    def _grow(self, modules: list[str], reference: _Trial) -> list[str]:
        """Add modules until a rerun is sound."""
        while not (trial := self.attempt(modules)).sound:
            origin = trial.found.origin
            if origin and origin.magnitude and self._is_half_gradient(origin) and self.spent < MAX_RERUNS:
                self.base = power_below(self.base * FP16.largest / origin.magnitude)
                continue
            if "" in modules:
                break
            # A hidden overflow comes first, since what fails after it may fail only because of it.
            hidden = [name for name in trial.absorbed if name and not any(is_within(name, kept) for kept in modules)]
            blamed = origin.module if origin else next(iter(trial.absorbed), None)
            more = hidden or self._candidates(trial, blamed, modules)
            if len(modules) >= 3:  # one layer at a time would take too long
                sure, alike = self._predicted(reference)
                more += sure + [name for names in alike.values() for name in names]
            modules = _outermost(modules + more) if self.spent <= MAX_RERUNS // 2 else [""]
        return modules

    def _is_half_gradient(self, origin: Origin) -> bool:
        """No module kept in fp32 makes room in a half weight's `.grad`; only a scale below 1 does."""
        named = ModelIndex(self.model).parameters()
        return any(
            (owner, f"{name}.grad", parameter.dtype) == (origin.module, origin.tensor, torch.float16)
            for owner, name, parameter in named
        )

    def _candidates(self, trial: _Trial, blamed: str | None, modules: list[str]) -> list[str]:
        """The blamed module; failing that, the ones that feed it; failing that, its parent."""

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

    def _shrink(self, modules: list[str], earlier: list[str], reference: _Trial) -> list[str]:
        """Drop what is not needed, and open up a module that was only ever a guess."""
        sure, alike = self._predicted(reference)
        needed, blamed = {*sure, *earlier}, self._blamed()
        children: dict[str | None, list[str]] = {}
        for module in reference.found.modules:
            children.setdefault(module.parent, []).append(module.name)

        def works(candidate: list[str]) -> bool:
            return self.spent < MAX_RERUNS and self.attempt(candidate).sound

        for names in alike.values():  # a large family stands or falls together
            if len(names) > 3 and not works([name for name in modules if name not in names]):
                needed.update(names)
        # Later guesses are tried first, so that of two equal fixes the origin's module stays.
        groups = [[name for name in reversed(modules) if name not in needed]]
        while groups:
            group = groups.pop()
            rest = [name for name in modules if name not in group]
            if not group or works(rest):
                modules = rest
            elif len(group) > 1:
                groups += [group[len(group) // 2 :], group[: len(group) // 2]]
            elif (not group[0] or group[0] not in blamed) and (inner := children.get(group[0])) and works(rest + inner):
                modules = rest + inner
                groups.append([name for name in reversed(inner) if name not in needed])
        return modules

    def _largest_scale(self, modules: list[str], at_most: float) -> float | None:
        """Small gradients vanish at scale 1, so its estimate is only a start; a rerun at the scale confirms it."""
        trial = self.attempt(modules)
        if not any(each.fits is not None for each in trial.found.record.passes):
            return None
        best, ceiling = self.base, min(at_most, MAX_SCALE if self.base == 1 else 0.5)
        while self.spent < MAX_RERUNS + 8:
            estimate = trial.found.safe_scale.largest if trial.found.safe_scale else ceiling
            if ceiling < 1 or not (trial.sound or trial.found.safe_scale):
                estimate = math.sqrt(2 * best * ceiling)
            scale = power_below(min(estimate, ceiling))
            if scale <= best:
                break
            trial = self.attempt(modules, scale)
            best, ceiling = (scale, ceiling) if trial.sound else (best, scale / 2)
        return best


def _outermost(names: list[str]) -> list[str]:
    unique = list(dict.fromkeys(names))
    return [name for name in unique if not any(other != name and is_within(name, other) for other in unique)]
