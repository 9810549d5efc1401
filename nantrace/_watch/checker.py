"""The check that every step gets, in one host sync: the loss, the gradients, the buffers and the last update."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from .._measure import is_finite, probe
from .._rerun import Remembered, in_rerun
from .._torch import private
from .._torch.deepspeed import own_part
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
        self._masks: set[tuple[int, str]] = set()  # buffers that were not finite when a step began
        self.update: list[Tensor] | None = None  # a probe of the weights, taken after the last optimizer step
        self.arrived: list[Tensor] | None = None  # probes of the step's gradients, if they do not stay in `.grad`

    def probe_on_arrival(self, gradient: Tensor) -> None:
        if self.arrived is not None and not in_rerun():
            with private.Quiet():
                self.arrived += probe([gradient])

    def refresh(self) -> None:
        self.parameters = list({id(parameter): parameter for _, _, parameter in self.index.parameters()}.values())
        ids = set(map(id, self.parameters))
        if self.sound is not None and ids != self.ids:
            new = [parameter for parameter in self.parameters if id(parameter) not in self.ids]
            with private.Quiet():
                self.sound = [p for p in self.sound if id(p) in ids] + [p for p in new if is_finite([p])]
        self.ids = ids

    def is_bad(self, probes: list[Tensor]) -> bool:
        with private.Quiet():
            return self.ranks.fetch([probes], [])[0][0]

    def probe_weights(self) -> list[Tensor]:
        with private.Quiet():
            return probe(map(own_part, self.parameters if self.sound is None else self.sound))

    def probe_gradients(self) -> list[Tensor]:
        with private.Quiet():
            if self.arrived is not None:
                arrived, self.arrived = self.arrived, []
                return probe(arrived)
            return probe([parameter.grad for parameter in self.parameters])

    def check(self, calls: list[Remembered]) -> Checkup:
        weights = self.probe_weights() if self.sound is None else self.update or []
        self.update = None
        buffers = [each for each in calls[0].buffers if each.before.is_floating_point() and each.name in each.table]
        buffers = (
            [each for each in buffers if (id(each.table), each.name) not in self._masks] if self._masks else buffers
        )
        with private.Quiet():
            scale = private.scale_of(self.scaler) if self.scaler else None
            losses = [call.loss.float().mean() for call in calls if call.loss is not None]
            now = [table[name] for table, name, _, _ in buffers]
            probes = [losses, self.probe_gradients(), probe(now), weights]
            flags, values = self.ranks.fetch(probes, [*losses, scale] if isinstance(scale, Tensor) else losses)
            bad_loss, bad_gradients, bad_buffers, bad_weights = flags
            if bad_buffers:  # perhaps only a mask, which is left out from now on
                bad = [each for each in buffers if not is_finite([each.table[each.name]])]
                masks = [(id(each.table), each.name) for each in bad if not is_finite([each.before])]
                self._masks.update(masks)
                (bad_buffers,) = self.ranks.any(len(masks) < len(bad))
            if self.sound is None:
                self.sound = [p for p in self.parameters if not bad_weights or is_finite([own_part(p)])]
                bad_weights = False
        total = sum(values[: len(losses)])
        loss = total / len(losses) if math.isfinite(total) else math.nan
        scale = values[-1] if isinstance(scale, Tensor) else scale
        return Checkup(loss, scale, bad_loss, bad_gradients, bad_buffers, bad_weights)
