"""Points out, once each, what keeps a run from learning although nothing in it is inf or NaN."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._analysis import History
from .._compare import lost_updates
from .._data.formats import is_power_of_two
from .._data.vitals import Vitals
from .._outline import Outline, OutlineStep
from .._torch import private
from .._torch.model import gradient_of
from .._torch.tensors import is_readable, local
from .._wording import remarks
from .explainer import Explainer

_WITHOUT_GRADIENT = 8  # steps in a row
_STUCK = 0.3  # of the sampled values. Only then is the update tried in fp32.
_TRIED_WEIGHTS, _TRIED_ELEMENTS = 4, 1 << 24
_OVERSHOOT = 20  # times the rate, which is about how far an optimizer moves a weight if it divides by a mean square
_MOST_LOOKS = 4


class Remarks:
    def __init__(self, explainer: Explainer, log: logging.Logger) -> None:
        self.explainer, self.log = explainer, log
        self.made: dict[str, str] = {}  # by kind, the short form for the summary
        self._tried_while: set[bool] = set()  # the rate was rising, and it was not
        self._looks_at_state = 0

    def say(self, kind: str, remark: remarks.Remark) -> None:
        if kind not in self.made:
            self.made[kind] = remark.in_short
            self.log.warning("nantrace: Warning: %s", remark.message)

    def look_at(
        self,
        history: History,
        optimizer: Any,
        weights: list[Tensor],
        followed: Callable[[], list[Tensor]],
        outline: Outline,
    ) -> None:
        """Before a sound update."""
        if history.count % _WITHOUT_GRADIENT == 0 and is_power_of_two(history.count):
            self._look_for_gradients(list(history.steps)[-_WITHOUT_GRADIENT:], weights)
        if history.count > 2 and history.steps[-1].scale is None and history.steps[-2].stuck is not None:
            last, now, sampled = history.steps[-2], history.steps[-1], followed()
            self._look_for_an_overshoot(last, optimizer, sampled)
            self._try_the_update(last, now, optimizer, sampled, outline)

    def _look_for_gradients(self, steps: Sequence[Vitals], weights: list[Tensor]) -> None:
        """The samples may have missed them, so this step's are read whole."""
        if "no gradient" in self.made or any(each.has_gradient for each in steps):
            return
        with private.Quiet():
            gradients = [local(gradient) for weight in weights if (gradient := gradient_of(weight)) is not None]
            if all(gradient is not None and not gradient.any() for gradient in gradients):
                self.say("no gradient", remarks.no_gradient(len(steps)))

    def _look_for_an_overshoot(self, last: Vitals, optimizer: Any, weights: list[Tensor]) -> None:
        """A trial in fp32 cannot show what the state has lost already, since it starts from that state."""
        rate, move = max(last.rates, default=0.0), last.largest_move or 0.0
        has_overshot = 0 < _OVERSHOOT * rate < move
        if "lost update" in self.made or not has_overshot or self._looks_at_state >= _MOST_LOOKS:
            return
        self._looks_at_state += 1
        for weight in weights:
            if (key := _underflowed_state(optimizer.state.get(weight, {}), weight)) is not None:
                self.say("lost update", remarks.overshoot(self.explainer.name_of(weight), key, move / rate))

    def _try_the_update(
        self, last: Vitals, now: Vitals, optimizer: Any, weights: list[Tensor], outline: Outline
    ) -> None:
        """During a warm-up, small updates are meant, and only an overshoot counts."""
        is_warming_up = now.rates > last.rates
        is_suspect = (last.stuck or 0.0) > _STUCK or any(weight.dtype is torch.float16 for weight in weights)
        if "lost update" in self.made or is_warming_up in self._tried_while or not is_suspect:
            return
        if private.mode_count():  # a live trace would take the trial for the script's own update
            return
        self._tried_while.add(is_warming_up)
        few = [weight for weight in weights if weight.numel() <= _TRIED_ELEMENTS][:_TRIED_WEIGHTS]
        step = OutlineStep([], outline.state, self.explainer.model_of(outline.entries), None)
        lost = [each for each in lost_updates(step, optimizer, few) if each.overshoot or not is_warming_up]
        if lost:
            self.say("lost update", remarks.lost_update(max(lost, key=lambda each: each.overshoot or 0.0)))

    def note_cast(self, module: nn.Module, before: dict[str, Tensor]) -> None:
        """Later, such an inf could not be told from a mask. A large negative value is one, and may well become -inf."""
        for name, new in module.named_buffers(recurse=False):
            old = before.get(name, new)
            if new.dtype is not torch.float16 or old.dtype not in (torch.float32, torch.bfloat16, torch.float64):
                continue
            if type(old) is Tensor and old.layout is torch.strided and is_readable(old) and is_readable(new):
                with private.Quiet():
                    lost = old[new.isposinf().to(old.device) & old.isfinite()]
                    if lost.numel():
                        self.say("cast", remarks.spoilt_by_a_cast(type(module).__name__, name, float(lost.max())))

    def note_refusal(self, weights: list[Tensor]) -> None:
        """A scaler has raised rather than unscale their gradients."""
        halves = [weight for weight in weights if weight.grad is not None and weight.grad.dtype is torch.float16]
        if halves:
            owners = [self.explainer.name_of(weight)[0] for weight in halves[:8]]
            distinct = list(dict.fromkeys(owners))
            self.say("refused", remarks.refused(distinct, len(halves), is_all=len(halves) == len(weights)))


def _underflowed_state(state: dict[str, Any], weight: Tensor) -> str | None:
    """The key of a mean of squares in fp16 that is 0 where another mean shows that there were gradients."""
    alike = {key: value for key, value in state.items() if type(value) is Tensor and value.shape == weight.shape}
    with private.Quiet():
        for key, squares in alike.items():
            if squares.dtype is torch.float16 and squares.min() >= 0:
                if any((other.ne(0) & squares.eq(0)).any() for other in alike.values()):
                    return key
    return None
