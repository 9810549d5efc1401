"""Each kind of step in `gpu_steps.py`, in fp16 and bf16, through `trace`, `watch` and `nantrace run`."""

import functools
import gc
import importlib.util
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import nantrace

STEPS = "compiled full_card full_of_state lstm lstm_dropout batch_norm attention fused_optimizer graph".split()
CASES = [f"{name}-{dtype}" for name in STEPS for dtype in ("fp16", "bf16")]
pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("name", CASES)]
HEADROOM = 1.1  # of a nearly full card, over the plain step's peak


class OpNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


class Case:
    """One kind of step in one dtype, and what it does without nantrace."""

    def __init__(self, name, dtype):
        import gpu_steps  # which loads the stand-in, if there is no GPU

        self.steps, self.name, self.dtype, self.kind = gpu_steps, name, dtype, gpu_steps.STEPS[name]
        if dtype == "bf16" and torch.cuda.get_device_properties(0).major < 8:
            pytest.skip("this card has no bf16")
        if self.kind.stays_compiled and not importlib.util.find_spec("triton"):
            pytest.skip("it needs Triton")
        if (
            self.kind.stays_compiled
            and gpu_steps.STANDIN
            and "triton" in sys.modules
            and "TRITON_INTERPRET" not in os.environ
        ):
            pytest.skip("the stand-in needs Triton's interpreter, so run this test on its own")
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        self.digests = {self.trained().digest() for _ in range(2)}
        self.cap = int(torch.cuda.max_memory_reserved() * HEADROOM) if self.kind.is_cramped else 0

    def fresh(self):
        gc.collect()  # or the last model would count against the memory
        return self.kind(self.steps.DTYPES[self.dtype])

    def trained(self):
        training = self.fresh()
        for _ in range(self.steps.HEALTHY_STEPS):
            training.step()
        return training

    def has_the_plain_weights(self, digest):
        """Some kernels give other bits at each run."""
        return digest in self.digests or len(self.digests) > 1


@functools.cache
def case_of(name):
    return Case(*name.split("-"))


def traced_step(training):
    with nantrace.trace(training.model, scaler=training.scaler, compiled=training.stays_compiled) as report:
        training.step()
    return report


def assert_blames(reports, expected):
    texts = "\n".join(map(str, reports))
    assert [report.origin and (report.origin.phase, report.origin.module) for report in reports] == [expected], texts
    assert "born later" not in " ".join(texts.split())


def test_the_step_trains_and_reaches_its_kernel(name):
    case = case_of(name)
    training = case.fresh()
    assert training.digest() not in case.digests and case.trained().is_finite()
    if case.kind.kernel:
        with OpNames() as names:
            training.step()
        if not any(re.search(case.kind.kernel, name) for name in names.seen):
            pytest.skip(f"torch chose no op like {case.kind.kernel} here")


def test_trace(name):
    case = case_of(name)
    with case.steps.memory_capped(case.cap):
        training = case.fresh()
        for _ in range(case.steps.HEALTHY_STEPS):
            report = traced_step(training)
            assert report.status == "healthy" or (training.may_be_incomplete and report.status == "incomplete"), report
        assert case.has_the_plain_weights(training.digest())
        expected = training.plant_before_the_kernel()
        assert_blames([traced_step(training)], expected)
        del training
        training = case.fresh()
        if (expected := training.plant_in_the_kernel()) is not None:
            assert_blames([traced_step(training)], expected)


def test_watch(name):
    case = case_of(name)
    with case.steps.memory_capped(case.cap):
        training = case.fresh()
        with closing(nantrace.watch(training.loss, training.model, scaler=training.scaler)) as watched:
            training.loss = watched
            for _ in range(case.steps.HEALTHY_STEPS):
                training.step()
            assert case.has_the_plain_weights(training.digest()) and not watched.reports
            expected = training.plant_before_the_kernel()
            training.step()
    assert_blames(watched.reports, expected)


def test_run(name, tmp_path):
    case = case_of(name)
    if case.steps.STANDIN and case.dtype == "bf16":
        pytest.skip("a process for each dtype is too slow on the stand-in")
    script = [Path(case.steps.__file__), case.name, case.dtype, str(case.cap)]
    command = [sys.executable, "-m", "nantrace", "run", "--keep-going", "-o", tmp_path, *script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and case.has_the_plain_weights(done.stdout.split()[-1]), done.stderr
    reports = [nantrace.load(path) for path in sorted(tmp_path.glob("*.json"))]
    assert [report.step for report in reports] == [case.steps.HEALTHY_STEPS], done.stderr
    assert_blames(reports, ("forward", "root"))
