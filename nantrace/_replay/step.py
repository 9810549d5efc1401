"""Adapts an outline to the step interface of `find_fix` and `compare`, in place of a user's function."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from .._capture import Capture
from .._rerun import Rerun, Results
from .._torch import private
from .._torch.distributed import Ranks
from .._torch.model import Model
from .entries import UNITS, Entry, Role, Slot, objects_in
from .player import Player
from .state import ModuleState


class OutlineStep:
    """A step that replays entries.

    `scale` is the loss scale that they were recorded at. With `gives_way`, a signal ends a rerun at once.
    """

    def __init__(
        self,
        entries: list[Entry],
        state: ModuleState,
        model: Model,
        scale: float | None,
        gives_way: bool = False,
        together: Ranks = frozenset(),
    ) -> None:
        self.gives_way, self.together = gives_way, together
        self._changes: dict[Slot, Callable[[Tensor], Tensor]] = {}
        self.entries = _without_the_update(entries)
        self.state, self.model, self.scale = state, model, scale or 1.0

    def without_rows(self, data: list[Slot], size: int, rows: tuple[int, ...]) -> "OutlineStep":
        """Returns the same step with another row of `data` in place of each of these rows, so no shape changes."""
        other = next(row for row in range(size) if row not in rows)
        indices = [other if row in rows else row for row in range(size)]

        def replace(tensor: Tensor) -> Tensor:
            with private.Quiet():  # to a trace it is new data, with nothing of the old in it
                return tensor.detach()[indices].requires_grad_(tensor.requires_grad)

        step = copy.copy(self)
        step._changes = dict.fromkeys(data, replace)
        return step

    def rerun(self, draw: int = 0, more: Iterable[Any] = ()) -> Rerun:
        rerun = Rerun(self.model, [*objects_in(self.entries), *more], self.together, draw=draw, hosted=True)
        rerun.gives_way = self.gives_way
        return rerun

    def prepare(self, rerun: Rerun, scale: float | None, results: Results) -> Callable[[Capture], None]:
        player = Player(self.entries, rerun, divisor=self.scale / (scale or 1.0))
        player.changes = dict(self._changes)
        player.prepare(self.state)
        results.losses = player.losses
        if not any(entry.role is Role.LOSS for entry in self.entries):  # then they are what backward was called on
            results.factor = self.scale
        return player.play


def _without_the_update(entries: list[Entry]) -> list[Entry]:
    """Drops the entries after the last pass, such as clipping. The script may have skipped that pass's backward."""
    if not any(entry.role is Role.BACKWARD for entry in entries):
        return entries
    passes = (at for at, e in enumerate(entries) if e.role is Role.BACKWARD or (e.role in UNITS and e.modes.grad))
    return entries[: max(passes) + 1]
