"""What `nantrace run` costs a script: the mean time of a late step over Python's own, and memory over 20,000 steps.

pip install ".[bench]"
python benchmarks/script.py
"""

import argparse
import ctypes
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

RUN = [sys.executable, "-m", "nantrace", "run"]
WARM_UP = 6  # steps, which is past those that are traced live
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # glibc's names


def training(name):
    """A step with AdamW and clipping, as most scripts have."""
    import torch
    from models import MODELS

    run = MODELS[name]()
    optimizer = torch.optim.AdamW(run.model.parameters(), lr=1e-6, fused=run.fused or None)

    def step():
        optimizer.zero_grad()
        run.scaler.scale(run.loss(run.batch)).backward()
        run.scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
        run.scaler.step(optimizer)
        run.scaler.update()

    return step


def time_on_request(name):
    import torch

    if sys.platform == "linux":  # keep freed memory, as a GPU's allocator does; page faults would drown the timings
        ctypes.CDLL("libc.so.6").mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL("libc.so.6").mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    step, count = training(name), 5 if torch.cuda.is_available() else 1
    for _ in sys.stdin:
        start = time.perf_counter()
        for _ in range(count):
            step()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        print((time.perf_counter() - start) / count, flush=True)


def count_syncs(name):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import standin

    step = training(name)
    for _ in range(WARM_UP):
        step()
    with standin.counting() as usage:
        step()
    print(usage.kernels, usage.syncs)


def show_memory():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 1))
    optimizer, data = torch.optim.AdamW(model.parameters()), torch.utils.data.TensorDataset(torch.randn(80_000, 16))
    for count, (batch,) in enumerate(torch.utils.data.DataLoader(data, 4, shuffle=True), 1):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        if count in (2000, 10_000, 20_000):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(f"resident memory after {count:,} steps: {pages / 256:.1f} MiB")


def turn(script):
    print(file=script.stdin, flush=True)
    return float(script.stdout.readline())


def ratio(name, command, turns):
    """Two processes take turns, so that drift in the machine's speed cancels."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    plain, other = (subprocess.Popen([*start, __file__, "--time", name], **options) for start in (RUN[:1], command))
    skipped = max(WARM_UP, turns // 3)
    with plain, other:
        times = [(turn(plain), turn(other)) for _ in range(skipped + turns)][skipped:]
    plain_mean, other_mean = map(statistics.mean, zip(*times))
    return plain_mean, other_mean / plain_mean


def time_the_start():
    """What a user waits for before the loop runs at full speed."""
    for name, start in (("python", RUN[:1]), ("nantrace run", RUN)):
        command = [*start, __file__, "--start"]
        runs = [subprocess.run([*command, str(time.time())], capture_output=True, check=True) for _ in range(3)]
        before, first_steps = map(min, zip(*(map(float, done.stdout.split()) for done in runs)))
        print(f"{name}: {before:.2f} s until the first step, {first_steps:.2f} s for the first three")


def show_the_start(launched):
    step = training("Llama")
    ready = time.time()
    for _ in range(3):
        step()
    print(ready - launched, time.time() - ready)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["GPT-2", "ResNet-50", "Llama"])
    parser.add_argument("--turns", type=int, default=20, help="15 times as many on the small Llama")
    parser.add_argument("--no-control", action="store_true", help="leave out Python against itself, and the memory")
    parser.add_argument("--standin", action="store_true", help="only count kernels and syncs, on the stand-in device")
    for inner in ("--time", "--count", "--memory", "--start"):
        parser.add_argument(inner, help=argparse.SUPPRESS)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    if given.time:
        time_on_request(given.time)
    elif given.count:
        count_syncs(given.count)
    elif given.start:
        show_the_start(float(given.start))
    elif given.memory:
        show_memory()
    elif given.standin:
        for name, start in (("python", RUN[:1]), ("nantrace run", RUN)):
            done = subprocess.run([*start, __file__, "--count", "Llama"], capture_output=True, text=True, check=True)
            print("{}: {} kernels, {} syncs".format(name, *done.stdout.split()))
    else:
        for name in given.models:
            turns = given.turns * (15 if "Llama" in name else 1)
            step, cost = ratio(name, RUN, turns)
            control = "" if given.no_control else f"; Python against itself, {ratio(name, RUN[:1], turns)[1]:.3f}"
            print(f"{name}: {cost:.3f} times a plain step of {step * 1000:.0f} ms{control}", flush=True)
        time_the_start()
        if not given.no_control and sys.platform == "linux":
            subprocess.run([*RUN, __file__, "--memory", "yes"], check=True)


if __name__ == "__main__":
    main()
