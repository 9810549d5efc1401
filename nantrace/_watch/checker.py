"""The check that every step gets, in one host sync: the loss, the gradients, the buffers and the last update."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from .._measure import is_finite, probe
from .._rerun import Remembered
from .._torch import private
from .._torch.model import ModelIndex
from .ranks import Ranks


class Checkup(NamedTuple):
    """The flags hold for any rank; `loss` and `scale` are this rank's."""

    loss: float
    scale: float | None
    bad_loss: bool
    bad_gradients: bool
    bad_buffers: bool  # one that was finite when the step began no longer is
    bad_update: bool  # the step before this one spoilt the weights


class Checker:
    def __init__(self, index: ModelIndex, ranks: Ranks, scaler: Any) -> None:
        self.index, self.ranks, self.scaler = index, ranks, scaler
        self.parameters: list[Tensor] = []
        self.ids: set[int] = set()
        self.sound: list[Tensor] | None = None  # the parameters that began finite, as a mask does not
        self._spoilt_buffers: set[tuple[int, str]] = set()
        self.update: list[Tensor] | None = None  # a probe of the weights, taken after the last optimizer step

    def refresh(self) -> None:
        self.parameters = list({id(parameter): parameter for _, _, parameter in self.index.parameters()}.values())
        self.ids = set(map(id, self.parameters))

    def is_bad(self, probes: list[Tensor]) -> bool:
        with private.Quiet():
            return self.ranks.fetch([probes], [])[0][0]

    def probe_weights(self) -> list[Tensor]:
        with private.Quiet():
            return probe(self.parameters if self.sound is None else self.sound)

    def probe_gradients(self) -> list[Tensor]:
        with private.Quiet():
            return probe([parameter.grad for parameter in self.parameters])

    def check(self, calls: list[Remembered]) -> Checkup:
        weights = self.probe_weights() if self.sound is None else self.update or []
        self.update = None
        buffers = [entry for entry in calls[0].buffers if (id(entry[0]), entry[1]) not in self._spoilt_buffers]
        with private.Quiet():
            scale = private.scale_of(self.scaler) if self.scaler else None
            losses = [call.loss.float().mean() for call in calls if call.loss is not None]
            now = [table[name] for table, name, before in buffers if before.is_floating_point()]
            probes = [losses, self.probe_gradients(), probe(now), weights]
            flags, values = self.ranks.fetch(probes, [*losses, scale] if isinstance(scale, Tensor) else losses)
            bad_loss, bad_gradients, bad_buffers, bad_weights = flags
            if bad_buffers:  # perhaps only a mask, which is left out from now on
                spoilt = [entry for entry in buffers if not is_finite([entry[0][entry[1]]])]
                self._spoilt_buffers.update((id(table), name) for table, name, _ in spoilt)
                (bad_buffers,) = self.ranks.any(any(is_finite([before]) for _, _, before in spoilt))
            if self.sound is None:
                self.sound = [p for p in self.parameters if not bad_weights or is_finite([p])]
                bad_weights = False
        total = sum(values[: len(losses)])
        loss = total / len(losses) if math.isfinite(total) else math.nan
        scale = values[-1] if isinstance(scale, Tensor) else scale
        return Checkup(loss, scale, bad_loss, bad_gradients, bad_buffers, bad_weights)
