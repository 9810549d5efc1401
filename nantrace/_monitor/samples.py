"""Follows 64 fixed values of a few parameters: their updates, any change between updates, and their gradients."""

import math

import torch
from torch import Tensor, nn

from .._torch.tensors import REDUCIBLE, is_readable

_PARAMETERS, _VALUES = 16, 64


def choose_among(weights: list[Tensor]) -> list[Tensor]:
    """Spread evenly over the model."""
    trained: list[Tensor] = [weight for weight in weights if weight.requires_grad and type(weight) is nn.Parameter]
    matrices = [weight for weight in trained if weight.dim() > 1]  # a bias may begin at 0
    candidates = matrices or trained
    stride = max(math.ceil(len(candidates) / _PARAMETERS), 1)
    return candidates[::stride]


def readable_among(weights: list[Tensor]) -> list[Tensor]:
    """Sharded and offloaded ones cannot be read at any time, and are left out."""
    readable = list(filter(_can_be_sampled, weights))
    return [weight for weight in readable if weight.device == readable[0].device]


def _can_be_sampled(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.dtype not in REDUCIBLE or not tensor.numel():
        return False
    return is_readable(tensor) and 0 not in tensor.stride()


def sample(tensors: list[Tensor]) -> Tensor:
    """One row for each. One with fewer values gives its first, over and over."""
    return torch.stack([each.as_strided((_VALUES,), (each.numel() // _VALUES,)) for each in tensors]).float()


def sample_gradients(weights: list[Tensor]) -> Tensor | None:
    """None if there are none. A missing one, or a sparse one, counts as zeros."""
    gradients = [_readable_gradient(weight, weights[0].device) for weight in weights]
    found = [gradient for gradient in gradients if gradient is not None]
    if not found:
        return None
    if len(found) == len(gradients):
        return sample(found)
    zeros = found[0].new_zeros(1)
    return sample([zeros if gradient is None else gradient for gradient in gradients])


def _readable_gradient(weight: Tensor, device: torch.device) -> Tensor | None:
    gradient = weight.grad
    if type(gradient) is Tensor and _can_be_sampled(gradient) and gradient.device == device:
        return gradient
    return None


class WeightSamples:
    """Of one optimizer. It holds no parameter between steps, only copies of their values."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        # Samples from before the last update, from after it, and of the gradients that it applied.
        self._before: Tensor | None = None
        self._after: Tensor | None = None
        self._gradients: Tensor | None = None

    def before_update(self, weights: list[Tensor]) -> dict[str, Tensor]:
        """Figures of this step and of the last update, by their names in `StepMetrics`."""
        if not weights:
            return {}
        ids = list(map(id, weights))
        figures: dict[str, Tensor] = {}
        now, gradients = sample(weights), sample_gradients(weights)
        before, after = self._before, self._after
        if before is not None and after is not None and ids == self.ids and now.device == after.device:
            size, moved, changed = torch.linalg.vector_norm(torch.stack([before, after - before, now - after]), dim=2)
            figures["update"] = (moved / size).nanmedian()
            figures["sizes"] = size / _VALUES**0.5
            figures["replaced"] = (changed / (size + moved)).nan_to_num(0.0, 0.0)
            if self._gradients is not None and weights[0].element_size() == 2:
                figures["largest_move"] = (after - before).abs().max()
                had_gradient = self._gradients != 0
                figures["stuck"] = (had_gradient & (after == before)).float().sum() / had_gradient.float().sum()
        if gradients is not None:
            figures["has_gradient"] = gradients.any()
        self.ids, self._before, self._after, self._gradients = ids, now, None, gradients
        return figures

    def after_update(self, weights: list[Tensor]) -> None:
        if weights and list(map(id, weights)) == self.ids:
            self._after = sample(weights)
