"""Checks the buffers and frozen parameters that would cost too much to copy and check at every step.

A tensor that each step rewrites is still copied, because the step already pays that much for it. The others are checked
from time to time, within a time budget, and whenever a step has failed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._measure import seconds_to_read
from .._policy import Budget
from .._rerun import Saved
from .._torch import private
from .._torch.tensors import is_readable
from .layout import Place, can_be_copied

MAX_COPY_BYTES = 256 << 20  # of one model. What lies beyond is checked, but cannot be put back.
_FIRST_COPY_BYTES = 16 << 20  # of tensors that are copied before it is known whether any step writes to them
_SAMPLE = 64
_SECONDS_FOR_EACH = 1e-4  # tensor of a sweep, whatever its size
_REWRITTEN = 1 / 8  # of the sampled values have changed in one step


@dataclass(eq=False)
class _Known:
    place: Place
    is_rewritten: bool  # by each step
    version: int
    total: float | None = None  # of its values, which shows a write that the version does not
    last_finite: Tensor | None = None  # a copy on the host, of one that is written in part or now and then
    sample: Tensor | None = None  # from the start of a step that ends with a sweep

    @property
    def tensor(self) -> Tensor | None:
        tensor = self.place.tensor
        return tensor if can_be_copied(tensor) and is_readable(tensor) else None


class LargeState:
    """The large state of one model. All its methods run under `Quiet`."""

    def __init__(self) -> None:
        self._places: list[Place] = []
        self._known: list[_Known] = []
        self._rewritten: list[_Known] = []
        self._budget = Budget()
        self.is_swept = False  # in this step

    def begin_step(self, places: list[Place]) -> list[Saved]:
        """Returns copies of the tensors that the step is expected to rewrite."""
        if places is not self._places:
            self._meet(places)
        if not self.is_swept and self._budget.is_due():
            self.is_swept = True
            for known in self._known:
                known.sample = None if (tensor := known.tensor) is None else _sample_of(tensor)
        copies = []
        for known in self._rewritten:
            if (tensor := known.tensor) is not None:
                table, name, is_in_state_dict = known.place
                copies.append(Saved(table, name, tensor, tensor.detach().clone(), is_in_state_dict))
        return copies

    def _meet(self, places: list[Place]) -> None:
        earlier = {known.place.key: known for known in self._known}
        self._places, self._known, spare_bytes = places, [], _FIRST_COPY_BYTES
        for place in places:
            if (known := earlier.get(place.key)) is None:
                tensor = place.tensor
                spare_bytes -= tensor.nbytes
                known = _Known(place, is_rewritten=spare_bytes >= 0, version=private.version_of(tensor))
                self._budget = Budget()
            self._known.append(known)
        self._rewritten = [known for known in self._known if known.is_rewritten]

    def to_check(self, everything: bool) -> list[Place]:
        if everything or self.is_swept:
            return [known.place for known in self._known if known.is_rewritten or known.total is not None]
        return [known.place for known in self._rewritten]

    def not_copied(self) -> list[Saved]:
        """Returns the tensors that are not copied, each with its last known finite values."""
        found = []
        for known in self._known:
            if not known.is_rewritten and (tensor := known.tensor) is not None and known.total is not None:
                table, name, is_in_state_dict = known.place
                found.append(Saved(table, name, tensor, known.last_finite, is_in_state_dict, is_stale=True))
        return found

    def sweep(self) -> None:
        """Learns how each tensor is written. Call it at the end of a healthy step. It syncs."""
        self.is_swept, spare_bytes, cost = False, MAX_COPY_BYTES, 0.0
        for known in self._known:
            if (tensor := known.tensor) is None or known.sample is None:
                continue
            cost += _SECONDS_FOR_EACH + 2 * seconds_to_read([tensor])
            now, version = _sample_of(tensor), private.version_of(tensor)
            moved = float((now != known.sample.to(now)).float().mean())
            total = float(tensor.sum(dtype=torch.float32)) if tensor.element_size() > 1 else 0.0
            has_changed = bool(moved) or version != known.version or known.total not in (None, total)
            is_finite = total - total == 0 or bool(tensor.isfinite().all())
            is_kept = (has_changed or known.last_finite is not None) and is_finite and tensor.nbytes <= spare_bytes
            known.is_rewritten = is_kept and moved >= _REWRITTEN
            if known.is_rewritten or not is_kept:
                known.last_finite = None
            elif has_changed:
                known.last_finite = tensor.detach().to("cpu", copy=True)
                cost += 4 * seconds_to_read([known.last_finite])
            spare_bytes -= tensor.nbytes * is_kept
            known.version, known.total, known.sample = version, total if is_finite else None, None
        self._rewritten = [known for known in self._known if known.is_rewritten]
        self._budget.spend(cost)


def _sample_of(tensor: Tensor) -> Tensor:
    """Returns values from all over the tensor's memory."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.detach().as_strided((_SAMPLE,), (span // _SAMPLE,)).clone()
