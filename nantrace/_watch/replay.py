"""Runs the remembered calls of a bad step again, and says what that showed."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._data.diagnosis import Diagnosis, Origin
from .._data.failures import Attempt
from .._data.findings import Findings
from .._data.formats import format_of
from .._data.record import Label, Record
from .._measure import is_finite
from .._rerun import Remembered, Rerun, loss_in
from .._torch import private
from .._torch.deepspeed import own_part
from .._torch.model import Model, ModelIndex
from .._torch.tensors import dtype_name
from .._wording import describe, runs
from .ranks import Ranks


class Replayer:
    def __init__(self, function: Callable[..., Any], model: Model, index: ModelIndex, ranks: Ranks) -> None:
        self.function, self.model, self.index, self.ranks = function, model, index, ranks

    def _rerun(self, calls: list[Remembered]) -> Rerun:
        return Rerun(self.model, [self.function, *(call.arguments for call in calls)], self.ranks.many)

    def _trace(
        self,
        rerun: Rerun,
        calls: list[Remembered],
        scaler: Any,
        divisor: float,
        ends: list[int],
        compiled: bool = False,
    ) -> Findings:
        """`ends` is given how far the trace had got at the end of each call."""
        calls[0].restore_buffers(rerun)
        prepared = [call.prepare(self.function) for call in calls]

        def run() -> None:
            for call, again in zip(calls, prepared):
                loss = loss_in(again())
                if loss is not None and loss.requires_grad:
                    seed = torch.ones_like(loss) if call.gradient is None else call.gradient / divisor
                    rerun.backward(loss, seed if seed.shape == loss.shape else torch.ones_like(loss))
                ends.append(rerun.order)

        return rerun.trace(run, scaler, compiled=compiled)

    def explain_exception(self, call: Remembered) -> Diagnosis | None:
        """If the call raised because of an inf or NaN. Only this rank is here, so no collective is started."""
        with Attempt(), Rerun(self.model, [self.function, call.arguments]) as rerun:
            found = self._trace(rerun, [call], None, 1.0, [])
            return describe(found) if found.raised_on_it else None
        return None

    def replay(self, calls: list[Remembered], scaler: Any, divisor: float = 1.0) -> tuple[Diagnosis, int]:
        """The diagnosis, and which call was guilty. `divisor` takes the loss scale back out."""
        diagnosis, guilty, drew = self._replay(calls, scaler, divisor, False)
        explained, compiles = self.ranks.any(diagnosis.origin is not None, private.anything_was_compiled())
        if explained or not compiles:
            return diagnosis, guilty
        compiled, blamed, _ = self._replay(calls, scaler, divisor, True)
        if not diagnosis.modules:  # the eager replay did not finish, which is news unless this one explains the step
            return (compiled, blamed) if compiled.origin else (diagnosis, guilty)
        return runs.only_when_compiled(compiled, drew) if compiled.origin else compiled, blamed

    def _replay(
        self, calls: list[Remembered], scaler: Any, divisor: float, compiled: bool
    ) -> tuple[Diagnosis, int, bool]:
        """And whether it drew random numbers."""
        ends: list[int] = []
        with Attempt() as attempt, self._rerun(calls) as rerun:
            found = self._trace(rerun, calls, scaler, divisor, ends, compiled)
        if attempt.kind:
            memory = issubclass(attempt.kind, (MemoryError, torch.OutOfMemoryError))
            what = "ran out of memory" if memory else "could not be completed"
            return runs.unexplained(f"the replay {what} ({attempt.reason})"), min(len(ends), len(calls) - 1), False
        diagnosis = describe(found)
        if diagnosis.origin is None:
            reason = "the replay did not reproduce it. The function may use state or randomness that its arguments lack"
            unexplained = runs.unexplained(reason)
            return dataclasses.replace(unexplained, modules=diagnosis.modules, flow=diagnosis.flow), 0, rerun.drew
        if len(calls) == 1:
            return diagnosis, 0, rerun.drew
        born = found.culprits[0].event.order
        guilty = next((at for at, end in enumerate(ends) if born <= end), len(calls) - 1)
        text = f"Micro-batch {guilty} of this step's {len(calls)}, counting from 0."
        return runs.with_line(diagnosis, "batch", text), guilty, rerun.drew

    def sample(self, call: Remembered, floor: float) -> Record:
        with self._rerun([call]) as rerun, torch.no_grad():
            call.restore_buffers(rerun)
            return rerun.trace(call.prepare(self.function), floor=floor).record

    def _non_finite(self, part: Callable[[Tensor], Tensor | None]) -> list[tuple[str, str, Tensor]]:
        with private.Quiet():
            named = self.index.parameters()
            return [entry for entry in named if not is_finite([part(entry[2])])]

    def leftover_gradients(self) -> Diagnosis:
        stale = self._non_finite(lambda parameter: parameter.grad)
        if not stale:
            return runs.from_another_rank("backward")
        owner, name, _ = stale[0]
        return runs.left_in_gradients(Label("gradient", owner, f"{name}.grad"))

    def optimizer_damage(self, optimizer: Any, setting: str | None, watched: list[Tensor]) -> Diagnosis:
        """The update cannot be replayed, since the weights that it began with are gone."""
        ids = set(map(id, watched))
        ruined = self._non_finite(lambda parameter: own_part(parameter) if id(parameter) in ids else None)
        if not ruined:
            return runs.from_another_rank("optimizer")
        owner, name, parameter = ruined[0]
        groups = getattr(optimizer, "param_groups", ())
        group: Any = next((group for group in groups if any(p is parameter for p in group["params"])), {})
        dtype, eps = dtype_name(parameter.dtype), group.get("eps")
        vanishes = isinstance(eps, (int, float)) and eps <= format_of(dtype).subnormal / 2
        cause = "hyperparameter" if setting else "division_by_zero" if vanishes else "unknown"
        origin = Origin("optimizer", owner, None, cause, name)
        return runs.describe_optimizer_damage(origin, len(ruined), dtype, eps, setting)
