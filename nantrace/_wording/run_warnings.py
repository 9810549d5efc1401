"""Writes the warnings for a run that does not learn although nothing in it is inf or NaN."""

from typing import NamedTuple

from .._data.comparison import LostUpdate
from .._data.formats import format_of, number, percent, printable
from .phrases import counted, dotted, listed, module_name, tensor_name

HIDDEN_OVERFLOW = "an overflow was hidden, and made results wrong"  # in short, for the run's last lines


class RunWarning(NamedTuple):
    message: str
    in_short: str  # for the run's last lines


def no_gradient(steps: int) -> RunWarning:
    message = f"The gradients have been zero for {steps} steps in a row, so the model learns nothing from the loss. "
    message += "Check that masks and loss weights do not remove every term, and that the loss depends on the model."
    return RunWarning(message, "the gradients were zero")


def negative_rate(rate: float, step: int) -> RunWarning:
    message = f"The learning rate is negative at step {step:,}: it is {rate:.3g}, so each update raises the loss. "
    message += "Check that the schedule's length is the number of steps that the script makes."
    return RunWarning(message, "the learning rate was negative")


def lost_update(lost: LostUpdate) -> RunWarning:
    name, short = printable(tensor_name(lost.label)), format_of(lost.dtype).short
    if lost.overshoot:
        return _overshoot(name, short, f"{number(lost.overshoot)} times as far as in fp32")
    message = (
        f"{percent(lost.share)} of the update of {name} is lost: it is stored in {short}, and rounds back to its old "
        "value. Keep the weights in fp32 and use autocast, or use an optimizer with fp32 master weights, Kahan "
        "summation or stochastic rounding."
    )
    return RunWarning(message, f"updates were lost in {short}")


def overshoot(weight: tuple[str | None, str | None], key: str, times_the_rate: float) -> RunWarning:
    """Warns of too large updates. `weight` is a module and a name in it, and `key` names the state that underflowed."""
    name = printable(dotted(*weight, key))
    return _overshoot(name, "fp16", f"by up to {number(times_the_rate)} times the learning rate")


def _overshoot(state: str, short: str, how_far: str) -> RunWarning:
    message = (
        f"The optimizer's {state} is stored in {short}, where it underflows, so the weights move {how_far}. "
        "Keep the weights in fp32, and use autocast."
    )
    return RunWarning(message, f"the updates of the {short} weights were too large")


def overflow_in_a_cast(kind: str, buffer: str, value: float) -> RunWarning:
    """Warns that a cast made a buffer inf. `kind` is the module's class."""
    message = (
        f"A cast to fp16 has turned {printable(buffer)} of a {printable(kind)} from {number(value)} into inf, and "
        "casting back does not restore it. Keep that module in fp32 and use autocast, or cast a copy to bf16."
    )
    return RunWarning(message, "a cast to fp16 made a buffer inf")


def refused(owners: list[str | None], count: int, is_all: bool) -> RunWarning:
    """Explains the scaler's error about fp16 gradients. `owners` are the first modules of the `count` fp16 weights."""
    names = [printable(module_name(owner)) for owner in owners]
    if is_all:
        which = f"all of the weights, from {names[0]} on"
    else:
        which = f"{counted(count, 'weight')}, in {listed(names, 3)}"
    message = (
        f"The scaler refuses fp16 gradients, and the optimizer trains fp16 weights: {which}. Keep the trained "
        "weights in fp32, and let autocast make the fp16 copies. Add this before you create the optimizer: "
        "`for weight in model.parameters(): weight.data = weight.data.float() if weight.requires_grad else weight.data`"
    )
    return RunWarning(message, "the scaler refused fp16 gradients")


def unwritten(names: list[str]) -> RunWarning:
    """Warns that the weights and buffers with these names were never initialized."""
    which, is_one = listed(list(map(printable, names)), 4), len(names) == 1
    message = (
        f"The model reads {which}, which {'was' if is_one else 'were'} allocated but never initialized. So the model "
        "computes with whatever was in that memory. A checkpoint fills only the tensors in its state_dict, which "
        "excludes buffers with persistent=False. Initialize such a tensor after loading."
    )
    return RunWarning(message, f"{which} {'was' if is_one else 'were'} never initialized")
