"""Defines the rules for continuing, dropping a step and stopping.

Plain Python is the reference. A script that ends with a finite model there must end the same way under nantrace, so a
run is stopped only for harm that is certain or has been seen.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple


class Mode(NamedTuple):
    stops: bool = True
    is_strict: bool = False  # any failure that is not routine stops the run
    drops: bool = False
    applies_fixes: bool = False


class Update(enum.Enum):
    """What an update would do with gradients that are not finite."""

    NONE = enum.auto()  # no update is due yet
    APPLIES = enum.auto()  # the unmodified step of one of torch's optimizers
    SKIPS = enum.auto()  # a loss scaler
    UNKNOWN = enum.auto()  # a subclass, a hook, a hand-written update, or perhaps none at all


class Action(enum.Enum):
    GO_ON = enum.auto()
    OBSERVE = enum.auto()  # keep a copy of the weights, let the update run, and look at them afterwards
    RESTORE = enum.auto()  # put the buffers back, and let the update run
    DROP = enum.auto()
    STOP = enum.auto()


class Failure(NamedTuple):
    """What is known of a step in which something is not finite."""

    update: Update = Update.NONE
    is_routine: bool = False  # a scaler is only looking for its scale
    bad_gradients: bool = False  # the coming update would be given them
    bad_elsewhere: bool = False  # another optimizer's would
    corrupted_state: bool = False  # something in `state_dict()` is no longer finite, and can be put back
    corrupted_weights: bool = False  # and cannot
    is_stalled: bool = False  # many updates in a row have been lost
    scale_may_help: bool = False  # a smaller one
    can_drop: bool = True
    is_out_of_touch: bool = False  # with the other ranks that hold the same weights. It must not come to differ.


class Rule(NamedTuple):
    applies: Callable[[Failure, Mode], bool]
    action: Action
    reason: str  # it follows "since"


def _is_worth_dropping(failure: Failure) -> bool:
    """Returns whether to drop the step.

    A skip that a smaller scale fixes is left to the scaler, so it lowers the scale.
    """
    if failure.corrupted_state or (failure.bad_gradients and failure.update is Update.APPLIES):
        return True
    is_the_scalers = failure.is_routine or (failure.scale_may_help and failure.update is Update.SKIPS)
    return (failure.bad_gradients or failure.bad_elsewhere) and not is_the_scalers


# The first rule that applies decides.
RULES = (
    Rule(lambda f, mode: mode.stops and f.corrupted_weights, Action.STOP, "the model holds inf or NaN"),
    Rule(
        lambda f, mode: f.corrupted_weights, Action.GO_ON, "the weights are corrupted, and the options say to continue"
    ),
    Rule(lambda f, mode: mode.stops and mode.is_strict and not f.is_routine, Action.STOP, "--strict was given"),
    Rule(
        lambda f, mode: mode.stops and f.is_stalled and not f.scale_may_help,
        Action.STOP,
        "many updates in a row were lost, and no smaller loss scale would help",
    ),
    Rule(
        lambda f, mode: mode.drops and f.is_out_of_touch and f.corrupted_state and not f.bad_gradients,
        Action.RESTORE,
        "the other ranks make this update",
    ),
    Rule(
        lambda f, mode: mode.drops and f.can_drop and not f.is_out_of_touch and _is_worth_dropping(f),
        Action.DROP,
        "the step would do harm",
    ),
    Rule(lambda f, mode: mode.stops and f.corrupted_state, Action.STOP, "the step has put inf or NaN into the model"),
    Rule(
        lambda f, mode: mode.stops and f.bad_gradients and f.update is Update.APPLIES,
        Action.STOP,
        "the optimizer was about to apply gradients that are not finite",
    ),
    Rule(
        lambda f, mode: (mode.stops or mode.drops) and f.bad_gradients and f.update is Update.UNKNOWN,
        Action.OBSERVE,
        "the update may or may not apply gradients that are not finite",
    ),
    Rule(lambda f, mode: True, Action.GO_ON, "no harm is certain, or the options say to continue"),
)


def decide(failure: Failure, mode: Mode) -> Rule:
    return next(rule for rule in RULES if rule.applies(failure, mode))
