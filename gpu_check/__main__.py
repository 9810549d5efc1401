"""The command. It never imports torch, so nothing that happens to the device can end it."""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import gpu_check

from . import page, parts
from .processes import run_all

CHECKS_END, ALL_END = 400, 580  # seconds after the start
BYTES_PER_JOB = 3 << 30  # two CUDA contexts and their tensors


def describe_machine(folder, deadline):
    probe = parts.Part("machine", ["-m", "gpu_check.device"], limit=120)
    run_all([probe], folder, jobs=1, deadline=deadline, on_change=lambda: None)
    if probe.trouble:
        sys.exit(f"There is no device to check. Install torch for your GPU, and then `pip install .`\n{probe.stderr}")
    return json.loads(probe.stdout.splitlines()[-1])


def jobs_for(machine):
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if machine["standin"]:
        return cores
    return max(1, min(cores, machine["free bytes"] // BYTES_PER_JOB))


def main():
    parser = argparse.ArgumentParser(
        "python -m gpu_check", description=gpu_check.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", help=f"tests, cost, fp16, bf16, {', '.join(parts.STEPS)}")
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-check.md"), metavar="FILE")
    parser.add_argument("-j", "--jobs", type=int, help="how many checks run at once; by default, what fits")
    given = parser.parse_args()
    if not given.output.parent.is_dir() or given.output.is_dir():
        parser.error(f"cannot write {given.output}")
    if given.jobs is not None and given.jobs < 1:
        parser.error("--jobs must be at least 1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the parts are ended too
    start = time.monotonic()

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        machine = describe_machine(folder, start + CHECKS_END)
        jobs = given.jobs or jobs_for(machine)
        checks, benchmarks = parts.checks(jobs), parts.benchmarks(machine)
        for word in given.words:
            if not parts.picked(checks + benchmarks, [word]):
                parser.error(f"no part has {word!r} in its name")
        checks, benchmarks = parts.picked(checks, given.words), parts.picked(benchmarks, given.words)

        def write():
            text = page.written(machine, checks + benchmarks, time.monotonic() - start)
            given.output.write_text(page.anonymous(text, folder), encoding="utf-8")

        write()
        run_all(checks, folder, jobs, start + CHECKS_END, write)
        run_all(benchmarks, folder, 1, start + ALL_END, write)

    print(f"{page.tally(checks + benchmarks)}. Wrote {given.output}")
    return int(any(row.result == "FAILED" for part in checks + benchmarks for row in part.rows))


if __name__ == "__main__":
    sys.exit(main())
