"""A script's signal handlers work under nantrace as they do under Python."""

import contextlib
import os
import signal
import sys
from functools import partial

import pytest
import torch
from helpers import chain, half_autocast, linear
from scripts import FAULT, forked

import nantrace
from nantrace._data import signals
from nantrace._data.failures import Guard

# The file's size counts forward passes, since a replay puts Python's own state back.
SIGNALS_AT_A_PASS = """
import os, signal, types
passes = os.open("passes", os.O_CREAT | os.O_WRONLY)
def signal_at(number, which=signal.SIGTERM):
    def count(module, args):
        os.write(passes, b".")
        if os.fstat(passes).st_size == number:
            os.kill(os.getpid(), which)
    model.head.register_forward_pre_hook(count)
"""
HANDLERS = {
    "function": "signal.signal(signal.SIGVTALRM, ring)",
    "one that removes itself": "signal.signal(signal.SIGVTALRM, ring_once)",
    "object": "signal.signal(signal.SIGVTALRM, Bell())",
}
ONES = torch.ones(3, 4)


@pytest.fixture
def run(tmp_path):
    return partial(forked, tmp_path)


@pytest.mark.parametrize("handler", HANDLERS)
@pytest.mark.parametrize("error", ["TimeoutError", "RuntimeError"])
def test_an_exception_from_a_handler_always_reaches_the_script(run, lenient, handler, error):
    done = run(f"""
    import signal
    def ring(number, frame):
        del number, frame
        raise {error}("time is up")
    def ring_once(*args):
        signal.signal(signal.SIGVTALRM, signal.SIG_IGN)
        raise {error}("time is up")
    class Bell:
        def __call__(self, *args):
            del args
            raise {error}("time is up")
    optimizer, heard = torch.optim.Adam(model.parameters()), 0
    train(20, optimizer=optimizer)
    for alarm in range(30):
        {HANDLERS[handler]}
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.002 + alarm / 9000)
            while signal.getitimer(signal.ITIMER_VIRTUAL)[0]:
                train(1, lambda step: nn.MSELoss()(model(batch()), torch.zeros(3, 1)), optimizer=optimizer)
            train(2, optimizer=optimizer)
        except {error} as error:
            heard += str(error) == "time is up"
            torch.set_grad_enabled(True)  # torch's own optimizers may leave it off
    print(heard, (model.head.weight * 2).requires_grad)
    train(3, lambda step: model(batch(step == 2)).mean(), optimizer=optimizer)
    """)
    assert (done.stdout, [origin for _, origin in done.found]) == ("30 True\n", [FAULT]), done.stderr


def test_a_handler_runs_after_the_replay_and_finds_the_model_whole(run):
    source = """
    model.drop = nn.BatchNorm1d(4)
    model.job = job = types.SimpleNamespace(finite=None)
    signal.signal(signal.SIGTERM, lambda *_: setattr(job, "finite", bool(model.drop.running_mean.isfinite().all())))
    signal_at(8)
    train(9, lambda step: model(batch(step == 6)).mean())
    print(job.finite)
    """
    done = run(SIGNALS_AT_A_PASS + "if True:" + source, "--rescue", "train.py")
    assert (done.returncode, done.stdout, done.found) == (0, "True\n", [(6, FAULT)]), done.stderr
    assert "was interrupted by a signal" in done.said and (done.folder / "passes").stat().st_size == 10


def test_a_signal_that_nobody_waits_for_does_not_end_the_search(run):
    source = "signal.signal(signal.SIGWINCH, lambda *_: print('resized'))\nsignal_at(8, signal.SIGWINCH)\n"
    done = run(SIGNALS_AT_A_PASS + source + "train(9, lambda step: model(batch(step == 6)).mean())")
    assert done.stdout == "resized\n" and done.reports[0].fix.fails_in_fp32


def test_a_handler_that_exits_during_a_replay_leaves_the_report_and_a_failed_run(run):
    source = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))\nsignal_at(8)\n"
    done = run(SIGNALS_AT_A_PASS + source + "train(9, lambda step: model(batch(step == 6)).mean())")
    assert (done.returncode, done.found) == (1, [(6, FAULT)]) and "none failed" not in done.stderr


def test_a_check_that_a_handler_cuts_short_is_not_said_to_have_passed(run):
    """The check reads the scale, and this scaler's signal comes just then."""
    done = run("""
    import os, signal
    class Scaler(torch.amp.GradScaler):
        is_due = False
        def __bool__(self):
            if self.is_due:
                os.kill(os.getpid(), signal.SIGTERM)
            return True
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    optimizer, scaler = torch.optim.SGD(model.parameters()), Scaler("cpu", 4.0)
    for step in range(9):
        optimizer.zero_grad()
        scaler.scale(model(batch()).mean()).backward()
        try:
            scaler.is_due = step == 5
            scaler.step(optimizer)
        finally:
            scaler.is_due = False
        scaler.update()
    """)
    assert done.returncode == 0 and "5 steps checked. 1 check did not finish." in done.stderr, done.stderr


def test_find_fix_does_not_undo_what_a_handler_did(tmp_path):
    model = chain(layer=linear(3e4))
    model.heard = heard = []

    def compute_loss():
        if not (tmp_path / "sent").exists():
            (tmp_path / "sent").touch()
            os.kill(os.getpid(), signal.SIGUSR1)
        with half_autocast():
            return model(torch.ones(2, 4)).float().mean()

    def handler(number, frame):
        heard.append(number)

    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        assert nantrace.find_fix(compute_loss, model).fp32_modules == ["layer"]
        assert heard == [signal.SIGUSR1] and signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, earlier)


def test_a_handler_that_was_held_back_and_removes_itself_is_not_taken_for_a_failure_of_ours(lenient):
    def ring_once(*args):
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
        raise RuntimeError("time is up")

    signal.signal(signal.SIGVTALRM, ring_once)
    with pytest.raises(RuntimeError, match="^time is up$"), Guard()("do some work"), signals.held_back():
        signal.raise_signal(signal.SIGVTALRM)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_leaves_the_thread_as_it_was():
    def state():
        keys = torch._C._dispatch_tls_local_exclude_set(), torch._C._dispatch_tls_local_include_set()
        return *map(str, keys), torch._C._is_torch_function_all_disabled(), torch.is_grad_enabled()

    def interrupted_at(moment):
        events = iter(range(10**9))

        def profile(frame, event, argument):
            if event in ("call", "c_return") and next(events) == moment:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        with contextlib.suppress(KeyboardInterrupt), nantrace.trace(model):
            try:
                sys.setprofile(profile)
                model(ONES * 3e38)
            finally:
                sys.setprofile(None)
        return next(events)

    model, before = linear(1.0), state()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for moment in range(0, interrupted_at(-1), 11):
            interrupted_at(moment)
            assert state() == before, moment
    finally:
        signal.signal(signal.SIGINT, handler)
