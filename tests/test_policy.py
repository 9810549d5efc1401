"""The rules for going on, dropping and stopping, as tables. Nothing here needs torch."""

import subprocess
import sys

import pytest

from nantrace._data.health import Health
from nantrace._policy import Action, Failure, Mode, Policy, TraceSchedule, Update, decide

MODES = {
    "default": Mode(),
    "strict": Mode(is_strict=True),
    "keep going": Mode(stops=False),
    "rescue": Mode(drops=True, applies_fixes=True),
}
GO, LOOK, DROP, STOP = Action.GO_ON, Action.OBSERVE, Action.DROP, Action.STOP


def gradients(update, **more):
    return Failure(update, bad_gradients=True, **more)


# What is done in each of the modes, in their order.
TABLE = {
    "torch's own optimizer": (gradients(Update.APPLIES), STOP, STOP, GO, DROP),
    "and a smaller scale would do": (gradients(Update.APPLIES, scale_may_help=True), STOP, STOP, GO, DROP),
    "any other update": (gradients(Update.UNKNOWN), LOOK, STOP, GO, DROP),
    "a scaler of the script's own": (gradients(Update.UNKNOWN, is_routine=True), LOOK, LOOK, GO, LOOK),
    "a routine skip": (gradients(Update.SKIPS, is_routine=True, scale_may_help=True), GO, GO, GO, GO),
    "a skip for a fault": (gradients(Update.SKIPS), GO, STOP, GO, DROP),
    "a scale below 1": (gradients(Update.SKIPS, scale_may_help=True), GO, STOP, GO, GO),
    "a stall": (gradients(Update.SKIPS, is_stalled=True), STOP, STOP, GO, STOP),
    "a slow back-off": (gradients(Update.SKIPS, is_routine=True, is_stalled=True, scale_may_help=True), GO, GO, GO, GO),
    "only the loss": (Failure(Update.APPLIES), GO, STOP, GO, GO),
    "another optimizer's gradients": (Failure(Update.APPLIES, bad_elsewhere=True), GO, STOP, GO, DROP),
    "a buffer": (Failure(Update.SKIPS, corrupted_state=True), STOP, STOP, GO, DROP),
    "the weights": (Failure(corrupted_weights=True), STOP, STOP, GO, STOP),
    "a step that cannot be dropped": (gradients(Update.APPLIES, can_drop=False), STOP, STOP, GO, STOP),
}


@pytest.mark.parametrize("case", TABLE)
def test_what_is_done(case):
    failure, *actions = TABLE[case]
    assert [decide(failure, mode).action for mode in MODES.values()] == actions


def after(steps):
    """`x` is a failure, `o` one on an odd batch, and `.` a healthy step."""
    policy = Policy()
    for step in steps:
        policy.record_update("optimizer", Health(bad_gradients=step != "."), is_lost=step != ".")
        if step != ".":
            policy.record_failure(has_an_odd_batch=step == "o")
    return policy


@pytest.mark.parametrize(
    ("steps", "is_due"),
    [("x", False), ("xxx", False), ("xxxx", True), ("oooo", True), ("xxx.x", False)]
    + [("...x" * 7, False), ("...x" * 8, True), ("...o" * 8, False), ("....x" * 40, False)],
)
def test_a_fix_is_due_when_failures_recur(steps, is_due):
    assert after(steps).is_fix_due() == is_due


@pytest.mark.parametrize(("steps", "is_stalled"), [("x" * 31, False), ("x" * 32, True), ("x" * 31 + ".x", False)])
def test_a_stall_is_32_lost_updates_in_a_row(steps, is_stalled):
    assert after(steps).is_stalled == is_stalled


def test_a_healthy_update_ends_the_streak_of_steps_that_the_script_skipped():
    policy = Policy()
    for _ in range(40):
        policy.record_update(None, Health(bad_earlier=True), is_lost=True)
        assert policy.lost_in_a_row == 1
        policy.record_update("optimizer", Health(), is_lost=False)


@pytest.mark.parametrize(
    ("scales", "has_collapsed"),
    [([2.0**22 * 0.9**n for n in range(50)], False), ([2.0**30] * 32, True), ([4.0, 2.0, 1.0], False), ([0.5], True)],
)
def test_skips_are_routine_while_the_scale_comes_down_and_is_at_least_1(scales, has_collapsed):
    policy = Policy()
    for scale in scales:
        policy.record_update("optimizer", health := Health(scale, bad_gradients=True), is_lost=True)
    assert (policy.has_collapsed(health), policy.may_be_routine(health)) == (has_collapsed, not has_collapsed)


def traced_steps(count, peak=lambda step: 1.0):
    schedule, traced = TraceSchedule(), []
    for step in range(count):
        if schedule.is_due(step):
            traced.append(step)
            schedule.record_trace(step)
        schedule.record_peak("batch", peak(step))
    assert schedule.has_kept_up(count)
    return traced


def test_steps_are_traced_ever_more_rarely_and_at_once_when_values_have_grown():
    assert traced_steps(1400) == [0, 1, 2, 15, 68, 281, 780, 1279]
    assert 201 in traced_steps(300, lambda step: 1000.0 if step >= 200 else 1.0)
    assert not TraceSchedule().has_kept_up(10)


def test_a_slow_trace_puts_the_next_off_unless_values_have_grown():
    schedule = TraceSchedule()
    schedule.record_peak("batch", 1.0)
    for step in range(3):
        assert schedule.is_due(step)
        schedule.record_trace(step, seconds=60.0)
    assert not any(map(schedule.is_due, range(3, 300))) and schedule.has_kept_up(300)
    schedule.record_peak("batch", 100.0)
    assert schedule.is_due(300)


def test_the_policy_and_the_store_import_no_torch():
    code = "import sys, nantrace._policy, nantrace._store, nantrace._hooks.table; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
