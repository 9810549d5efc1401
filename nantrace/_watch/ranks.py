"""Lets the ranks of a DDP, FSDP2 or DeepSpeed job reach the same decision about each step."""

import torch
from torch import Tensor, nn

from .._measure import to_host
from .._torch import private
from .._torch.model import ModelIndex


class Ranks:
    """With a model that is not distributed, this process is the only one that has a say."""

    def __init__(self, index: ModelIndex) -> None:
        self.distributed = index.is_parallel()
        self._ddp = [w for w in index.wrappers if isinstance(w, nn.parallel.DistributedDataParallel)]
        self._group = self._ddp[0].process_group if self._ddp else None
        self._device = next((parameter.device for _, _, parameter in index.parameters()), torch.device("cpu"))
        self._device = getattr(index.engine and index.engine.engine, "device", self._device)  # weights may be offloaded

    @property
    def many(self) -> bool:
        """Whether the ranks vote."""
        return self.distributed and not any(map(private.has_uneven_inputs, self._ddp))

    def _vote(self, flags: Tensor) -> Tensor:
        torch.distributed.all_reduce(flags, torch.distributed.ReduceOp.MAX, self._group)
        return flags

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether it is set on any rank."""
        if not self.many:
            return list(flags)
        return self._vote(torch.tensor(flags, dtype=torch.float32, device=self._device)).bool().tolist()

    def fetch(self, probes: list[list[Tensor]], figures: list[Tensor]) -> tuple[list[bool], list[float]]:
        """In one sync: whether each group of probes is non-finite on any rank, and this rank's figures."""
        if self.many:
            zero = torch.zeros((), device=self._device)
            bad = [sum(((~one.isfinite()).to(zero) for one in group), zero) for group in probes]
            values = [value for (value,) in to_host([*self._vote(torch.stack(bad)), *figures])]
            return [value > 0 for value in values[: len(probes)]], values[len(probes) :]
        fetched = (value for (value,) in to_host([*(one for group in probes for one in group), *figures]))
        return [sum([next(fetched) * 0.0 for _ in group]) != 0 for group in probes], list(fetched)
