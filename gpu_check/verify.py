"""The part that takes one kind of step in one dtype through `trace`, `watch` and `nantrace run`."""

from .device import memory_capped  # isort: skip (before torch)

import gc
import os
import re
import subprocess
import sys
import traceback
from contextlib import closing, nullcontext
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import nantrace

from .rows import record
from .steps import DTYPES, HEALTHY_STEPS, STEPS

HEADROOM = 1.1  # of a nearly full card, over the plain step's peak


class Wrong(Exception):
    """Its arguments are one line and the evidence."""


class OpNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def beginning(report):
    return "\n".join(str(report).splitlines()[:20])


def expect_blame(reports, expected):
    if len(reports) != 1:
        raise Wrong(f"{len(reports)} reports, not 1", "\n".join(map(beginning, reports)))
    report, origin = reports[0], reports[0].origin
    if origin is None or (origin.phase, origin.module) != expected:
        raise Wrong(f"it should blame {expected}", beginning(report))
    if "born later" in " ".join(str(report).split()):
        raise Wrong("it names a second origin", beginning(report))
    return f"{origin.module}: {origin.cause} in {origin.op}"


class Checks:
    """Each returns a note, or raises `Wrong`."""

    def __init__(self, step, dtype):
        self.step, self.dtype, self.kind = step, dtype, STEPS[step]
        self.digests, self.cap = set(), 0

    def fresh(self):
        gc.collect()  # or the last model would count against the memory
        return self.kind(DTYPES[self.dtype])

    def expect_plain_weights(self, digest):
        if len(self.digests) > 1:
            return "weights not compared, as two plain runs differ"
        if digest not in self.digests:
            raise Wrong("the weights differ from the plain run's", "")
        return "same weights, bit for bit"

    def plain(self):
        for _ in range(2):
            training = self.fresh()
            before = training.digest()
            for _ in range(HEALTHY_STEPS):
                training.step()
            if not training.is_finite() or training.digest() == before:
                raise Wrong("it does not train even without nantrace", "")
            self.digests.add(training.digest())
            del training
        if self.kind.is_cramped:
            self.cap = int(torch.cuda.max_memory_reserved() * HEADROOM)
            return f"memory is now capped at {self.cap / 2**20:.1f} MiB, {HEADROOM} times its peak"
        if not self.kind.kernel:
            return ""
        training = self.fresh()
        with OpNames() as names:
            training.step()
        reached = sorted(name for name in names.seen if re.search(self.kind.kernel, name))
        if not reached:
            record("the kernel itself", "skipped", f"torch chose no op like `{self.kind.kernel}` here")
        return ", ".join(f"`{name}`" for name in reached)

    def traced_step(self, training):
        with nantrace.trace(training.model, scaler=training.scaler, compiled=training.stays_compiled) as report:
            training.step()
        return report

    def trace_healthy(self):
        training = self.fresh()
        for _ in range(HEALTHY_STEPS):
            report = self.traced_step(training)
            excused = training.may_be_incomplete and report.status == "incomplete"
            if report.status != "healthy" and not excused:
                raise Wrong(f"step {training.count - 1} is {report.status}", beginning(report))
        return self.expect_plain_weights(training.digest())

    def trace_fault_before(self):
        training = self.fresh()
        for _ in range(HEALTHY_STEPS):
            training.step()
        expected = training.plant_before_the_kernel()
        return expect_blame([self.traced_step(training)], expected)

    def trace_fault_inside(self):
        training = self.fresh()
        expected = training.plant_in_the_kernel()
        if expected is None:
            return None
        return expect_blame([self.traced_step(training)], expected)

    def watch(self):
        training = self.fresh()
        with closing(nantrace.watch(training.loss, training.model, scaler=training.scaler)) as watched:
            training.loss = watched
            for _ in range(HEALTHY_STEPS):
                training.step()
            digest = training.digest()
            expected = training.plant_before_the_kernel()
            training.step()
        return self.judge_long_run(watched.reports, digest, expected)

    def run(self):
        script = [str(Path(__file__).with_name("train.py")), self.step, self.dtype, str(self.cap)]
        command = [sys.executable, "-m", "nantrace", "run", "--keep-going", "-o", "reports", *script]
        done = subprocess.run(command, capture_output=True, text=True)
        digest = re.search(r"^digest (\w+)", done.stdout, re.MULTILINE)
        if done.returncode != 0 or not digest:
            raise Wrong(f"exit status {done.returncode}", done.stderr)
        reports = [nantrace.load(path) for path in sorted(Path("reports").glob("*.json"))]
        if not reports:
            raise Wrong("the fault was not reported", done.stderr)
        return self.judge_long_run(reports, digest[1], ("forward", "root"))

    def judge_long_run(self, reports, digest, expected):
        for report in reports:
            if report.step < HEALTHY_STEPS:
                raise Wrong(f"step {report.step} is healthy, but was reported", beginning(report))
        return f"{self.expect_plain_weights(digest)}; {expect_blame(reports, expected)}"


def attempt(name, check):
    try:
        note = check()
    except Wrong as wrong:
        record(name, "FAILED", *wrong.args)
        return False
    except Exception as error:
        record(name, "FAILED", f"{type(error).__name__}: {error}", traceback.format_exc())
        return False
    if note is not None:
        record(name, "ok", note)
    return True


def main(step, dtype):
    os.environ["NANTRACE_STRICT"] = "1"  # a failure inside nantrace raises, where it would only be noted
    checks = Checks(step, dtype)
    if not attempt("plain", checks.plain):
        return
    attempt("`run`, healthy and then a fault", checks.run)
    with memory_capped(checks.cap) if checks.cap else nullcontext():
        attempt("`trace`, healthy", checks.trace_healthy)
        attempt("`trace`, a fault before the kernel", checks.trace_fault_before)
        attempt("`trace`, a fault in the kernel", checks.trace_fault_inside)
        attempt("`watch`, healthy and then a fault", checks.watch)


if __name__ == "__main__":
    main(*sys.argv[1:])
