"""What `nantrace run` costs a script: its speed before --from-step, and its memory over 10,000 steps. Linux only.

python benchmarks/script.py
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

TURNS = 100


def training(width, compiled):
    import torch

    torch.set_num_threads(1)
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(width, width), torch.nn.GELU())]
    model, batch = torch.nn.Sequential(*layers), torch.randn(width, width)
    optimizer, forward = torch.optim.AdamW(model.parameters()), torch.compile(model) if compiled else model

    def step():
        optimizer.zero_grad()
        forward(batch).square().mean().backward()
        optimizer.step()

    return step


def time_on_request(kind):
    step = training(384, kind == "compiled")
    for _ in sys.stdin:
        step()
        start = time.perf_counter()
        for _ in range(5):
            step()
        print(time.perf_counter() - start, flush=True)


def show_memory():
    step = training(16, False)
    for count in range(1, 10_001):
        step()
        if count in (1000, 5000, 10_000):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(f"resident memory after {count:,} traced steps: {pages / 256:.1f} MiB")


def turn(script):
    print(file=script.stdin, flush=True)
    return float(script.stdout.readline())


def main():
    run = [sys.executable, "-m", "nantrace", "run"]
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    waiting = [*run, "--from-step", "1000000"]
    for name, kind, command in (
        ("control, Python itself", "eager", [sys.executable]),
        ("before --from-step", "eager", waiting),
        ("before --from-step, compiled", "compiled", waiting),
    ):
        # The two processes take turns, so that drift in the machine's speed cancels.
        plain, followed = (
            subprocess.Popen([*start, __file__, kind], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            for start in ([sys.executable], command)
        )
        with plain, followed:
            times = [(turn(plain), turn(followed)) for _ in range(TURNS)]
        step, ratio = statistics.median(a for a, _ in times) / 5, statistics.median(b / a for a, b in times)
        print(f"{name}: {ratio:.3f} times a plain step of {step * 1000:.1f} ms", flush=True)
    subprocess.run([*run, __file__, "memory"], check=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["memory"]:
        show_memory()
    elif sys.argv[1:]:
        time_on_request(sys.argv[1])
    else:
        main()
