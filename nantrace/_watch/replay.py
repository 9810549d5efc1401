"""Runs the remembered calls of a bad step again, and says what that showed."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._analysis import diagnose
from .._analysis.blame import Blame
from .._analysis.origin import find_culprits
from .._analysis.words import tensor_name
from .._capture import finite, private
from .._capture.model import Model, ModelIndex, rank
from .._capture.tensors import dtype_name
from .._diagnosis import Diagnosis, Origin
from .._formats import format_of
from .._record import Label, Record
from .._rerun import Rerun, loss_in
from .memory import Remembered
from .ranks import Ranks


class Replayer:
    def __init__(self, function: Callable[..., Any], model: Model, index: ModelIndex, ranks: Ranks) -> None:
        self.function, self.model, self.index, self.ranks = function, model, index, ranks

    def replay(self, calls: list[Remembered], scaler: Any, divisor: float = 1.0) -> tuple[Diagnosis, int]:
        """The diagnosis, and which call was guilty. `divisor` takes the loss scale back out."""
        ends: list[int] = []
        try:
            with Rerun(self.model, self.ranks.many) as rerun, self.ranks.apart():
                calls[0].restore_buffers()
                prepared = [call.prepare(self.function) for call in calls]

                def run() -> None:
                    for call, again in zip(calls, prepared):
                        loss = loss_in(again())
                        if loss is not None and loss.requires_grad:
                            seed = torch.ones_like(loss) if call.gradient is None else call.gradient / divisor
                            rerun.backward(loss, seed if seed.shape == loss.shape else torch.ones_like(loss))
                        ends.append(rerun.order)

                record = rerun.trace(run, scaler)
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
            memory = isinstance(error, (MemoryError, torch.OutOfMemoryError))
            what = "ran out of memory" if memory else "could not be completed"
            return unexplained(f"the replay {what} ({reason})"), min(len(ends), len(calls) - 1)
        diagnosis = diagnose(record)
        if diagnosis.origin is None:
            reason = "the replay did not reproduce it. The function may use state or randomness that its arguments lack"
            if record.eager:
                reason = (
                    "the eager replay of the compiled model did not reproduce it: dropout masks and rounding differ"
                )
            return dataclasses.replace(unexplained(reason), modules=diagnosis.modules, flow=diagnosis.flow), 0
        if len(calls) == 1:
            return diagnosis, 0
        born = find_culprits(record, Blame(record))[0].event.order
        guilty = next((at for at, end in enumerate(ends) if born <= end), 0)
        text = f"Micro-batch {guilty} of this step's {len(calls)}, counting from 0."
        return with_line(diagnosis, "batch", text), guilty

    def sample(self, call: Remembered, floor: float) -> Record:
        with Rerun(self.model, self.ranks.many) as rerun, self.ranks.apart(), torch.no_grad():
            call.restore_buffers()
            return rerun.trace(call.prepare(self.function), floor=floor)

    def snapshot(self, call: Remembered) -> dict[str, Any]:
        """The weights as they are, with the buffers and random state that this call began with."""
        before = {(id(table), name): buffer for table, name, buffer in call.buffers}
        state: dict[str, Tensor] = {}
        roots = {"": self.index.modules[""]} if "" in self.index.modules else dict(self.model)  # type: ignore[arg-type]
        for prefix, root in roots.items():
            earlier = {
                id(b): before.get((id(private.buffers_of(m)), n), b)
                for m in root.modules()
                for n, b in m.named_buffers(recurse=False)
            }
            for key, value in root.state_dict(prefix=f"{prefix}." * bool(prefix), keep_vars=True).items():
                state[key] = earlier.get(id(value), value)
        devices = {str(device): saved for device, saved in call.random.devices.items()}
        return {"state_dict": state, "rng_state": call.random.cpu, "device_rng_states": devices}

    def _non_finite(self, part: Callable[[Tensor], Tensor | None]) -> list[tuple[str, str, Tensor]]:
        with private.Quiet():
            named = self.index.parameters()
            return [entry for entry in named if not finite.is_finite([part(entry[2])])]

    def leftover_gradients(self) -> Diagnosis:
        stale = self._non_finite(lambda parameter: parameter.grad)
        if not stale:
            return from_another_rank("backward")
        owner, name, _ = stale[0]
        why = "The gradients of an earlier bad step were never cleared, so every later step fails at any loss scale."
        return Diagnosis(
            "non_finite",
            f"inf/NaN was already in {tensor_name(Label('gradient', owner, name))}.grad before the step",
            (("why", why), ("fix", "Call model.zero_grad() before each step, after skipped steps too.")),
            origin=Origin("parameter", owner, None, "already_non_finite", f"{name}.grad"),
            rank=rank(),
        )

    def optimizer_damage(self, optimizer: Any, watched: list[Tensor]) -> Diagnosis:
        """The update cannot be replayed, since the weights that it began with are gone."""
        ids = set(map(id, watched))
        ruined = self._non_finite(lambda parameter: parameter if id(parameter) in ids else None)
        if not ruined:
            return from_another_rank("optimizer")
        owner, name, parameter = ruined[0]
        group: Any = next(
            (g for g in getattr(optimizer, "param_groups", ()) if any(p is parameter for p in g["params"])), {}
        )
        limits, eps, rate = format_of(dtype_name(parameter.dtype)), group.get("eps"), float(group.get("lr") or 0.0)
        cause, why = "unknown", f"The learning rate was {rate:g}."
        fix = "Restore a checkpoint, and wrap that optimizer step in nantrace.trace to find the op."
        if isinstance(eps, (int, float)) and eps <= limits.subnormal / 2:
            cause, why = "division_by_zero", f"Its eps of {eps:g} is 0 in {limits.short}, so it divides by zero."
            fix = "Keep the weights in fp32 and use autocast, or raise eps to 1e-4."
        elif not math.isfinite(rate):
            fix = "Mend the learning-rate schedule, and restore a checkpoint."
        victim = tensor_name(Label("parameter", owner, name))
        why = (
            f"The loss and gradients were finite, but after the update {len(ruined)} of the parameters were not. {why}"
        )
        return Diagnosis(
            "non_finite",
            f"inf/NaN born in the optimizer's update of {victim}",
            (("why", why), ("fix", fix)),
            origin=Origin("optimizer", owner, None, cause, name),
            rank=rank(),
        )


def with_line(diagnosis: Diagnosis, label: str, text: str) -> Diagnosis:
    return dataclasses.replace(diagnosis, verdict=((label, text), *diagnosis.verdict))


def unexplained(reason: str) -> Diagnosis:
    fix = "Wrap the step in nantrace.trace, with the saved batch; snapshot=True keeps the weights for that."
    return Diagnosis("non_finite", f"The loss or a gradient was inf/NaN, but {reason}.", (("fix", fix),), rank=rank())


def from_another_rank(phase: str) -> Diagnosis:
    lines = (("why", "This rank's own values were finite."), ("fix", "Run `nantrace show` on the folder of reports."))
    origin = Origin(phase, None, None, "other_rank")
    return Diagnosis("non_finite", "inf/NaN came from another rank.", lines, origin=origin, rank=rank())
