"""Saves and restores what a call began with: the thread's modes, the random state, and copies of buffers.

A live step's outline and a saved step are both replayed with these.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled

from .._hooks.events import this_thread
from .._torch import private
from .._torch.private import function_mode_count, is_any_autocast_on
from .._torch.randomness import RandomState
from .isolation import Rerun


def current_autocast() -> dict[str, torch.dtype]:
    enabled = filter(torch.is_autocast_enabled, private.AUTOCAST_DEVICES)
    return {device: torch.get_autocast_dtype(device) for device in enabled}


class Modes(NamedTuple):
    """The state of the thread that decides how a call runs."""

    grad: bool
    inference: bool
    autocast: dict[str, torch.dtype]
    device: torch.device | None

    @staticmethod
    def now() -> "Modes":
        if not (is_any_autocast_on() or function_mode_count()):
            return _PLAIN_MODES[is_grad_enabled()][is_inference_mode_enabled()]
        return Modes(
            torch.is_grad_enabled(), torch.is_inference_mode_enabled(), current_autocast(), private.default_device()
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        with torch.inference_mode(self.inference), torch.set_grad_enabled(self.grad), ExitStack() as stack:
            stack.enter_context(private.no_autocast())
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            if self.device is not None:
                stack.enter_context(self.device)
            yield


_PLAIN_MODES = [[Modes(grad, inference, {}, None) for inference in (False, True)] for grad in (False, True)]


@contextmanager
def drawing_from(saved: RandomState | None) -> Iterator[None]:
    """Starts the block with this random state, unless a rerun is trying other random numbers."""
    if saved is None:
        yield
        return
    rerun, start = this_thread.rerun, saved
    with private.Quiet():
        if rerun and rerun.draw:
            saved.reseed(rerun.draw)
            start = RandomState(saved.sources)
        else:
            saved.restore()
    try:
        yield
    finally:
        if rerun:
            with private.Quiet():
                rerun.drew = rerun.drew or start.has_moved()


class Saved(NamedTuple):
    """A tensor in one of a module's tables, and a copy of it."""

    table: Any
    name: str
    tensor: Tensor
    before: Tensor | None
    is_in_state_dict: bool = True
    is_stale: bool = False  # the copy, if there is one, is from an earlier step, at which the tensor was finite

    @property
    def key(self) -> tuple[int, str]:
        return id(self.table), self.name

    def restore(self, rerun: Rerun | None = None) -> None:
        """Restores the tensor permanently, or only until the end of `rerun`."""
        table, name, tensor, before = self.table, self.name, self.tensor, self.before
        if name in table and table[name] is not tensor:
            if rerun:
                rerun.put(table, name, tensor)
            else:
                table[name] = tensor
        if before is None:
            return
        if self.is_stale:  # so it serves only for the values that are no longer finite
            if tensor.shape != before.shape:
                return
            with private.Quiet():
                before = torch.where(tensor.isfinite(), tensor, before.to(tensor))
        if (tensor.shape, tensor.dtype, tensor.device) != (before.shape, before.dtype, before.device):
            tensor.data = before.clone()
        elif tensor.layout == torch.strided and not tensor.is_meta and not _are_equal(tensor, before):
            if rerun:
                rerun.keep(tensor)
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(before)


def _are_equal(tensor: Tensor, other: Tensor) -> bool:
    with private.Quiet():
        return torch.equal(tensor, other) or torch.allclose(tensor, other, 0, 0, equal_nan=True)
