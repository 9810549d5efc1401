"""The front door: `find_fix`, a search by reruns for the modules to keep in fp32 and the loss scale to use."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from ._analysis import diagnose
from ._analysis.graph import build_graph
from ._capture import private
from ._capture.model import Model, ModelIndex, active_scaler, is_within
from ._diagnosis import Diagnosis, Origin
from ._formats import format_of, is_narrow, power, power_below
from ._fp32 import keep_fp32
from ._record import Record
from ._render.text import printable
from ._rerun import Refused, Rerun, loss_in

_MAX_RERUNS = 40
_MAX_SCALE = 2.0**24
_QUIET_SECONDS = 5.0
_DISTRIBUTED = (
    "find_fix cannot run on a distributed model: {why}. The ranks' searches would differ, and the job would hang. "
    "Load the weights and the batch into one process, or pass ddp.module and a function that calls only that."
)


@dataclass(frozen=True, repr=False)
class Fix:
    """What `find_fix` found. Print it for lines to paste.

    `loss_scale` is the largest safe power of two, or None if the gradients need no scaling. `verified` is True only
    if a rerun with exactly this remedy had a finite loss and gradients, and hid no overflow.
    """

    fp32_modules: list[str]
    loss_scale: float | None
    fails_in_fp32: bool
    verified: bool
    _text: str = field(default="", compare=False)

    def __repr__(self) -> str:
        return self._text


def find_fix(compute_loss: Callable[[], Any], model: Model, *, scaler: Any = None) -> Fix:
    """Rerun `compute_loss()` and its backward pass to find the least that makes the step finite.

    Weights, gradients, buffers, the scaler and the random state are left as they were.

    Args:
        compute_loss: Takes no arguments, runs the forward pass under its own autocast if any, and returns the
            unscaled loss. It calls neither backward nor the optimizer.
        model: A module, or a dict of named modules.
        scaler: The run's `GradScaler`, to compare its scale with the safe one.
    """
    if not callable(compute_loss) or isinstance(compute_loss, torch.nn.Module):
        raise TypeError(
            f"compute_loss must be a function of no arguments, not a {type(compute_loss).__name__}. "
            "Write find_fix(lambda: criterion(model(x), y), model)."
        )
    if ModelIndex(model).is_parallel():
        raise RuntimeError(_DISTRIBUTED.format(why="it is wrapped in DDP or FSDP"))
    scaler = active_scaler(scaler)
    try:
        return _Search(compute_loss, model).run(scaler.get_scale() if scaler else None)
    except Refused as refusal:
        raise RuntimeError(_DISTRIBUTED.format(why=refusal)) from None


@dataclass
class _Trial:
    record: Record
    diagnosis: Diagnosis
    loss: float

    @property
    def absorbed(self) -> list[str | None]:
        return [warning.module for warning in self.diagnosis.warnings if warning.kind == "absorbed_overflow"]

    @property
    def sound(self) -> bool:
        return self.diagnosis.status == "healthy" and not self.absorbed and math.isfinite(self.loss)


class _Search:
    def __init__(self, compute_loss: Callable[[], Any], model: Model) -> None:
        self.compute_loss, self.model = compute_loss, model
        self.trials: dict[tuple[frozenset[str] | None, float], _Trial] = {}
        self.base = 1.0  # the loss scale at which modules are searched for
        self.started = time.monotonic()

    def attempt(self, modules: list[str] | None, scale: float | None = None) -> _Trial:
        """With None, all in fp32."""
        scale = scale or self.base
        key = (None if modules is None else frozenset(modules), scale)
        if key not in self.trials:
            if time.monotonic() - self.started > _QUIET_SECONDS:
                what = "all in fp32" if modules is None else f"{len(modules)} in fp32, scale {power(scale)}"
                print(f"nantrace.find_fix: rerun {len(self.trials) + 1} ({what})", file=sys.stderr)
            self.trials[key] = self._rerun(modules, scale)
        return self.trials[key]

    def _rerun(self, modules: list[str] | None, scale: float) -> _Trial:
        losses = []
        with (
            Rerun(self.model) as rerun,
            keep_fp32(self.model, [""] if modules is None else modules),
            ExitStack() as stack,
        ):
            if modules is None:
                stack.enter_context(private.no_autocast_at_all())

            def step() -> None:
                result = self.compute_loss()
                loss = loss_in(result)
                if loss is None or loss.numel() != 1:
                    what = f"a {type(result).__name__}" if loss is None else f"a tensor of shape {tuple(loss.shape)}"
                    raise TypeError(
                        f"compute_loss must return the loss as one number in a tensor, but returned {what}."
                    )
                losses.append(loss.detach())
                if loss.requires_grad:
                    rerun.backward(loss.float() * scale)

            record = rerun.trace(step)
        if not record.layers:
            raise ValueError("compute_loss never called the model. Pass the model that it runs, as model(x).")
        return _Trial(record, diagnose(record), float(losses[0]))

    def run(self, current_scale: float | None) -> Fix:
        reference = self.attempt(None)
        origin = reference.diagnosis.origin
        # A half weight's gradient, or a cast in the user's code, can overflow although the rerun computes in fp32.
        if origin is not None and not (origin.magnitude and origin.magnitude < format_of("float32").largest):
            advice = dict(reference.diagnosis.verdict).get("fix", "")
            text = f"It also fails in fp32, so no precision or loss scale cures it.\n  {reference.diagnosis.headline}"
            return Fix([], None, True, False, _lines(f"{text}\n  {advice}"))
        modules = self._grow(reference)
        if not self.attempt(modules).sound:
            last = self.attempt(modules).diagnosis
            text = f"It is finite in fp32, but {len(self.trials)} reruns found no set of modules that cures it."
            rows = [f"  {row}" for row in (last.headline, dict(last.verdict).get("fix", "")) if row]
            return Fix([], None, False, False, _lines("\n".join([text, *rows])))
        modules = self._shrink(modules, reference)
        order = {layer.name: position for position, layer in enumerate(reference.record.layers)}
        modules.sort(key=lambda name: order.get(name, 0))
        scale = self._largest_scale(modules)
        trial = self.attempt(modules, scale)
        text = _describe(modules, scale, current_scale, trial.loss, reference.loss, len(self.trials), self.model)
        return Fix(modules, scale, False, trial.sound, text)

    def _blamed(self) -> set[str | None]:
        origins = {trial.diagnosis.origin.module for trial in self.trials.values() if trial.diagnosis.origin}
        return origins | {name for trial in self.trials.values() for name in trial.absorbed}

    def _predicted(self, reference: _Trial) -> tuple[list[str], dict[str, list[str]]]:
        """From the fp32 rerun, the modules that handle a value beyond fp16.

        First those that autocast runs in fp16 whatever they are given; then, by class, those like one that has failed.
        """
        if not any(layer.activation and is_narrow(layer.activation.dtype) for layer in self.attempt([]).record.layers):
            return [], {}
        layers, blamed, limit = reference.record.layers, self._blamed(), format_of("float16").largest
        alike: dict[str, list[str]] = {layer.type: [] for layer in layers if layer.name in blamed}
        for layer in layers:
            if layer.name and layer.type in alike and layer.matmul_peak <= limit < layer.any_peak:
                alike[layer.type].append(layer.name)
        return [layer.name for layer in layers if layer.matmul_peak > limit], alike

    def _grow(self, reference: _Trial) -> list[str]:
        """Add modules until a rerun is sound."""
        modules: list[str] = []
        while not (trial := self.attempt(modules)).sound:
            origin = trial.diagnosis.origin
            if origin and origin.magnitude and self._is_half_gradient(origin) and len(self.trials) < _MAX_RERUNS:
                self.base = power_below(self.base * format_of("float16").largest / origin.magnitude)
                continue
            if "" in modules:
                break
            # A hidden overflow comes first, since what fails after it may fail only because of it.
            hidden = [name for name in trial.absorbed if name and not any(is_within(name, kept) for kept in modules)]
            more = hidden or self._candidates(
                trial, origin.module if origin else next(iter(trial.absorbed), None), modules
            )
            if len(modules) >= 3:  # one layer at a time would take too long
                sure, alike = self._predicted(reference)
                more += sure + [name for names in alike.values() for name in names]
            modules = _outermost(modules + more) if len(self.trials) <= _MAX_RERUNS // 2 else [""]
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

        parents = {module.name: module.parent for module in trial.diagnosis.modules}
        while blamed and blamed not in parents:
            blamed = blamed.rpartition(".")[0]
        if blamed and is_new(blamed):
            return [blamed]
        flow, node = trial.diagnosis.flow, trial.diagnosis.origin_flow
        if node is not None:
            graph = build_graph([], (*flow, ("\0origin", (node,))))
            feeders = [name for name in graph.predecessors("\0origin") if is_new(name)] if "\0origin" in graph else []
            if feeders:
                return feeders
        while blamed and not is_new(blamed):
            blamed = parents[blamed]
        return [blamed or ""]

    def _shrink(self, modules: list[str], reference: _Trial) -> list[str]:
        """Drop what is not needed, and open up a module that was only ever a guess."""
        sure, alike = self._predicted(reference)
        needed, blamed = set(sure), self._blamed()
        children: dict[str | None, list[str]] = {}
        for module in reference.diagnosis.modules:
            children.setdefault(module.parent, []).append(module.name)

        def works(candidate: list[str]) -> bool:
            return len(self.trials) < _MAX_RERUNS and self.attempt(candidate).sound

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

    def _largest_scale(self, modules: list[str]) -> float | None:
        """Small gradients vanish at scale 1, so its estimate is only a start; a rerun at the scale confirms it."""
        trial = self.attempt(modules)
        if not any(each.fits is not None for each in trial.record.passes):
            return None
        best, ceiling = self.base, _MAX_SCALE if self.base == 1 else 0.5
        while len(self.trials) < _MAX_RERUNS + 8:
            estimate = (trial.diagnosis.max_loss_scale or ceiling) if ceiling >= 1 else None
            if estimate is None or not (trial.sound or trial.diagnosis.max_loss_scale):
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


def _lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _describe(
    modules: list[str], scale: float | None, current: float | None, loss: float, fp32: float, reruns: int, model: Model
) -> str:
    changes = bool(modules) or (scale is not None and scale < (current or 1.0))
    opening = "A fix, verified by a rerun" if changes else "Nothing to fix: the step is finite as it is"
    lines = [f"# {opening}. Loss {loss:.5g}, against {fp32:.5g} in fp32 ({reruns} reruns)."]
    if reruns >= _MAX_RERUNS:
        lines.append("# The search stopped at its limit, so fewer modules may be enough.")
    if len(modules) == 1:
        lines.append(f"nantrace.keep_fp32(model, {modules!r})")
    elif modules:
        lines += ["nantrace.keep_fp32(model, [", *(f"    {name!r}," for name in modules), "])"]
    if scale is not None:
        parameters = [parameter for _, _, parameter in ModelIndex(model).parameters()]
        now = f"; it is {power(current)} now" if current else ""
        lines.append(f"# The largest safe loss scale is {power(scale)}{' or more' * (scale == _MAX_SCALE)}{now}.")
        if any(parameter.dtype is torch.float16 for parameter in parameters):  # GradScaler refuses fp16 gradients
            lines.append(f"loss_scale = {power(scale, '**')}  # multiply the loss by it, and divide the gradients")
        else:
            device = parameters[0].device.type if parameters else "cpu"
            lines.append(f"scaler = torch.amp.GradScaler({device!r}, init_scale={power(scale, '**')})")
    return "\n".join(lines)
