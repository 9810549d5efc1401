"""Tracks an update from the check before it until its weights have been checked too."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._analysis import analyse, without_read_outs
from .._data.diagnosis import Origin
from .._data.formats import format_of
from .._data.incident import BadUpdate, FromAnotherRank, IncidentEvidence, Traced
from .._data.record import Record
from .._measure import is_finite, non_finite, probe
from .._replay import Outline
from .._rerun import Saved
from .._store import Attachments
from .._torch import private
from .._torch.deepspeed import own_part
from .._torch.model import bad_setting
from .._torch.tensors import dtype_name
from .failures import Judgement
from .names import Names
from .updaters import Backup, Updater, with_nan


@dataclass(eq=False, slots=True)
class PendingUpdate:
    step: int
    updater: Updater
    weights: list[Tensor]  # that were finite before it
    attachments: Attachments
    judgement: Judgement | None = None  # if its gradients were not finite
    backup: Backup | None = None
    state: list[Saved] = field(default_factory=list)  # goes with the backup
    is_dropped: bool = False
    written: list[tuple[Tensor, Tensor | None]] | None = None  # if only those weights, or those rows, are checked
    probes: list[Tensor] | None = None  # of the weights, once it has been made
    # The optimizer's. A schedule may change them before the weights are checked.
    settings: list[dict[str, Any]] = field(default_factory=list)
    traced: Traced | None = None
    outline: Outline | None = None  # of its step, while an optimizer with code of its own makes it

    @property
    def is_hand_written(self) -> bool:
        """Returns whether the update has no optimizer.

        Nothing signals the end of such an update, so the weights are checked whenever they could be used.
        """
        return self.updater.optimizer is None

    def end(self) -> None:
        """Ends the update and probes the weights. Call it when the update has been made or skipped."""
        self.updater.end()
        if self.is_dropped and self.backup is not None:
            self.backup.restore()
        with private.Quiet():
            if self.written is None:
                self.probes = probe(map(own_part, self.weights))
            else:
                self.probes = probe(
                    weight if rows is None else weight.index_select(0, rows) for weight, rows in self.written
                )
        if self.updater.engine is None:
            self.settings = list(map(dict, self.updater.optimizer.param_groups))

    def has_corrupted_the_weights(self) -> bool:
        """Returns whether the update corrupted the weights. It syncs.

        Between two hand-written updates, the script may also have put a mask into a weight.
        """
        if self.is_hand_written and self.backup is None:
            return bool(with_nan([weight for weight in self.weights if weight.requires_grad]))
        with private.Quiet():
            if self.probes is None:
                return not is_finite(map(own_part, self.weights))
            return not all(math.isfinite(each.item()) for each in self.probes)

    def evidence(self, names: Names) -> IncidentEvidence:
        """Returns what is known of the bad update. It cannot be replayed, because its starting weights are gone."""
        if self.traced is not None:
            return self.traced
        if not (corrupted := non_finite(self.weights)):
            return FromAnotherRank("optimizer")
        dtype, eps = dtype_name(corrupted[0].dtype), _eps_for(corrupted[0], self.updater.optimizer)
        cause, setting = "unknown", bad_setting(self.settings)
        if setting:
            cause = "hyperparameter"
        elif isinstance(eps, (int, float)) and eps <= format_of(dtype).subnormal / 2:
            cause = "division_by_zero"
        owner, name = names.of_weight(corrupted[0])
        return BadUpdate(Origin("optimizer", owner, None, cause, name), len(corrupted), dtype, eps, setting)


def harm_of_a_traced_update(record: Record) -> Traced | None:
    """Returns the trace's findings if the update made a weight or the optimizer's state non-finite."""
    if not any(bad_tensor.label.role in ("parameter", "state") for bad_tensor in record.bad_tensors):
        return None
    found = analyse(without_read_outs(record))
    return Traced(found) if found.reached("parameter") or found.reached("state") else None


def _eps_for(weight: Tensor, optimizer: Any) -> Any:
    for group in getattr(optimizer, "param_groups", ()):
        if any(each is weight for each in group["params"]):
            return group.get("eps")
    return None
