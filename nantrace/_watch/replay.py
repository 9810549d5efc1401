"""Runs the remembered calls of a bad step again, and says what that showed."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._analysis import analyse
from .._data.diagnosis import Diagnosis, Origin
from .._data.failures import Attempt
from .._data.formats import format_of
from .._data.record import Label, Record
from .._measure import is_finite
from .._rerun import Remembered, Rerun, loss_in
from .._torch import private
from .._torch.model import Model, ModelIndex
from .._torch.tensors import dtype_name
from .._wording import describe, describe_optimizer_damage, from_another_rank, left_in_gradients, unexplained, with_line
from .ranks import Ranks


class Replayer:
    def __init__(self, function: Callable[..., Any], model: Model, index: ModelIndex, ranks: Ranks) -> None:
        self.function, self.model, self.index, self.ranks = function, model, index, ranks

    def replay(self, calls: list[Remembered], scaler: Any, divisor: float = 1.0) -> tuple[Diagnosis, int]:
        """The diagnosis, and which call was guilty. `divisor` takes the loss scale back out."""
        ends: list[int] = []
        with Attempt() as attempt:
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
        if attempt.kind:
            memory = issubclass(attempt.kind, (MemoryError, torch.OutOfMemoryError))
            what = "ran out of memory" if memory else "could not be completed"
            return unexplained(f"the replay {what} ({attempt.reason})"), min(len(ends), len(calls) - 1)
        found = analyse(record)
        diagnosis = describe(found)
        if diagnosis.origin is None:
            reason = "the replay did not reproduce it. The function may use state or randomness that its arguments lack"
            if record.eager:
                reason = "the eager replay of compiled code did not reproduce it: dropout masks and rounding differ"
            return dataclasses.replace(unexplained(reason), modules=diagnosis.modules, flow=diagnosis.flow), 0
        if len(calls) == 1:
            return diagnosis, 0
        born = found.culprits[0].event.order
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
            return [entry for entry in named if not is_finite([part(entry[2])])]

    def leftover_gradients(self) -> Diagnosis:
        stale = self._non_finite(lambda parameter: parameter.grad)
        if not stale:
            return from_another_rank("backward")
        owner, name, _ = stale[0]
        return left_in_gradients(Label("gradient", owner, f"{name}.grad"))

    def optimizer_damage(self, optimizer: Any, watched: list[Tensor]) -> Diagnosis:
        """The update cannot be replayed, since the weights that it began with are gone."""
        ids = set(map(id, watched))
        ruined = self._non_finite(lambda parameter: parameter if id(parameter) in ids else None)
        if not ruined:
            return from_another_rank("optimizer")
        owner, name, parameter = ruined[0]
        groups = getattr(optimizer, "param_groups", ())
        group: Any = next((group for group in groups if any(p is parameter for p in group["params"])), {})
        dtype, eps = dtype_name(parameter.dtype), group.get("eps")
        vanishes = isinstance(eps, (int, float)) and eps <= format_of(dtype).subnormal / 2
        origin = Origin("optimizer", owner, None, "division_by_zero" if vanishes else "unknown", name)
        return describe_optimizer_damage(origin, len(ruined), dtype, eps, float(group.get("lr") or 0.0))
