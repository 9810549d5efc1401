"""Reruns a step that no change of precision fixes, each time with one thing changed."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from .._data import ops
from .._data.diagnosis import UNDEFINED, Origin
from .._data.experiments import Experiments, OtherKernel, Repeats
from .._rerun import Progress, Rerunnable, Trial
from .._torch import private
from .guards import GuardSearch
from .trials import Outcome, experiment

_REPEATS = 4
_SWITCHES = {
    "attention": {
        "flash_attention": False,
        "efficient_attention": False,
        "cudnn_attention": False,
        "math_attention": True,
    },
    "cudnn": {"cudnn": False},
    "mkldnn": {"mkldnn": False},
}
_FROM_A_LIBRARY = ops.CONVOLUTIONS | ops.RECURRENT | ops.BATCH_NORMS | ops.CTC


def try_fixes(step: Rerunnable, progress: Progress, first: Outcome) -> Experiments:
    """Tries other kernels and guards on the step. `first` is a trial of the unchanged step."""
    origin = first.found.origin
    if origin is None:
        return Experiments()
    if (kind := _switch_for(origin, step)) is not None:
        outcome = experiment(step, progress, f"with other {kind} kernels", partial(_switched, _SWITCHES[kind]))
        return Experiments(kernel=OtherKernel(kind, outcome.is_finite, outcome.loss))
    if origin.cause not in UNDEFINED:
        return Experiments()
    search = GuardSearch(step, progress, first)
    return Experiments(search.run(), search.operand)


def _switch_for(origin: Origin, step: Rerunnable) -> str | None:
    """Returns the name of the switch that gives the origin's op another implementation."""
    op = ops.base_name(origin.op or "")
    if op in ops.ATTENTION | ops.WHOLE_ATTENTION:
        return "attention"
    if op not in _FROM_A_LIBRARY or origin.cause not in ("unknown", "overflow"):
        return None
    return "cudnn" if step.rerun().is_on_cuda else "mkldnn"


@contextmanager
def _switched(switches: dict[str, bool], trial: Trial) -> Iterator[None]:
    before, trial.rerun.switches = private.Switches.now(), switches
    try:
        before.but(switches).set()
        yield
    finally:
        before.set()


def repeat(step: Rerunnable, progress: Progress, scale: float, loss: float) -> Repeats:
    """Runs the step again as it is. `loss` is the step's own."""
    outcomes = [experiment(step, progress, "as it is", lambda trial: nullcontext(), scale) for _ in range(_REPEATS)]
    losses = [outcome.loss for outcome in outcomes if outcome.is_finite]
    are_alike = all(_is_close(each, losses[0]) for each in losses)
    return Repeats(_REPEATS, _REPEATS - len(losses), are_alike, bool(losses) and _is_close(losses[0], loss))


def _is_close(first: float | None, second: float | None) -> bool:
    """Returns whether two losses are nearly equal. A GPU's atomic additions change the last bits from run to run."""
    return first == second or (first is not None and second is not None and abs(first - second) <= 1e-4 * abs(first))
