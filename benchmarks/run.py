"""Time and peak memory of nantrace and its peers, each as a ratio to the plain step in the same run.

pip install ".[bench]"
python benchmarks/run.py
"""

import argparse
import ctypes
import gc
import importlib.util
import itertools
import platform
import statistics
import sys
import tempfile
import time
import traceback
import tracemalloc
import warnings
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

if "--standin" in sys.argv:  # it has to be loaded before torch
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import standin  # noqa: F401

import torch
import transformers
from models import DEVICE, MODELS, ON_ANY_MACHINE, PUBLISHED, llama
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.debug_utils import DebugUnderflowOverflow

import nantrace

TOOLS = {}
FLOOR = "floor: both, and `aminmax` of each weight and its gradient"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # glibc's names


def tool(name):
    """A tool sets itself up, yields one checked step, and cleans up."""

    def register(function):
        TOOLS[name] = contextmanager(function)

    return register


def inside(context, run):
    def step():
        with context():
            run.step()

    return step


@tool("plain")
def plain(run):
    yield run.step


@tool("`torch.autograd.detect_anomaly`")
def anomaly(run):
    yield inside(torch.autograd.detect_anomaly, run)


@tool("transformers' `DebugUnderflowOverflow` (forward only)")
def underflow_overflow(run):
    before = {module: dict(module._forward_hooks) for module in run.model.modules()}
    DebugUnderflowOverflow(run.model)
    try:
        yield run.step
    finally:
        for module, hooks in before.items():  # it has no way to remove itself
            module._forward_hooks.clear()
            module._forward_hooks.update(hooks)


@tool("sherlorch")
def sherlock(run):
    import sherlorch

    yield inside(sherlorch.trace, run)


@tool("sherlorch, with file and line")
def sherlock_with_lines(run):
    import sherlorch

    yield inside(lambda: sherlorch.trace(capture_stack=True), run)


@tool("torchlens' `find_nan` (forward only)")
def lens(run):
    """It calls the model itself, so the step's loss is taken from that call."""
    import torchlens
    from torchlens.backends.torch.wrappers import unwrap_torch

    losses = []

    def loss(batch):
        if torchlens.debug.find_nan(run.model, [], input_kwargs=batch).found:
            raise RuntimeError("torchlens has stopped at an inf or NaN, such as a mask.")
        return losses.pop()

    try:
        with run.model.register_forward_hook(lambda module, args, output: losses.append(output.loss)):
            run.step(loss)  # its first call wraps torch's functions, and prepares the model
            yield lambda: run.step(loss)
    finally:  # or the plain steps would pay for its wrappers
        torchlens.release_model(run.model)
        unwrap_torch()


def scan(tensor):
    with no_dispatch():
        torch.aminmax(tensor.detach())


@tool("floor: hooks that only take `aminmax`")
def hooks(run):
    def measure(module, args, output):
        if isinstance(output, torch.Tensor):
            scan(output)
            if output.requires_grad:
                output.register_hook(scan)

    with ExitStack() as stack:
        for module in run.model.modules():
            if not list(module.children()):
                stack.enter_context(module.register_forward_hook(measure))
        yield run.step


class Nothing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@tool("floor: a dispatch mode that does nothing")
def empty_mode(run):
    yield inside(Nothing, run)


@tool(FLOOR)
def mode_and_scans(run):
    def step():
        with Nothing():
            run.step()
        for parameter in run.model.parameters():
            scan(parameter)
            scan(parameter.grad)

    with TOOLS["floor: hooks that only take `aminmax`"](run):
        yield step


def scaler_of(run):
    return run.scaler if run.scaler.is_enabled() else None


def traced(run, ops, fails=False):
    with nantrace.trace(run.model, scaler=scaler_of(run), ops=ops) as report:
        run.step()
    if (report.origin is not None) != fails:
        raise RuntimeError(f"The benchmark's step should {'fail' if fails else 'be healthy'}:\n{report}")


@tool("**`trace`**")
def trace(run):
    yield lambda: traced(run, True)


@tool("**`trace`, a failing step**")
def trace_failure(run):
    with run.failing():
        yield lambda: traced(run, True, fails=True)


@tool("**`trace(ops=False)`**")
def trace_modules(run):
    yield lambda: traced(run, False)


@tool("**`watch`, healthy steps**")
def watch(run):
    with closing(nantrace.watch(run.loss, run.model, scaler=scaler_of(run))) as watched:
        run.step(watched)  # its first steps also index the model
        run.step(watched)
        yield lambda: run.step(watched)


@tool("compare")
def compare_with_fp32(run):
    def step():
        run.optimizer.zero_grad()
        nantrace.compare(run.autocast_loss, run.model)

    yield step


def seconds(work):
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def time_ratios(run, tools, rounds):
    """Each checked step stands between two plain ones, so that drift in the machine's speed cancels."""
    ratios, plain_times = {name: [] for name in tools}, []
    for _ in range(rounds + 1):
        for name in tools:
            before = seconds(run.step)
            with TOOLS[name](run) as step:
                checked = seconds(step)
            plain_times.append((before + seconds(run.step)) / 2)
            ratios[name].append(checked / plain_times[-1])
    return statistics.median(plain_times), {name: statistics.median(found[1:]) for name, found in ratios.items()}


def resident(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def peak_bytes(run, name):
    """The weights, plus all that a step allocates on top of them."""
    weights = sum(parameter.nbytes for parameter in run.model.parameters())
    with TOOLS[name](run) as step:
        run.optimizer.zero_grad()
        gc.collect()
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            step()
            return torch.cuda.max_memory_allocated()
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(M_MMAP_MAX, 1 << 16)
        libc.mallopt(M_MMAP_THRESHOLD, 1 << 16)  # freed tensors go straight back to the system
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        start = resident("VmRSS")
        step()
        return weights + resident("VmHWM") - start


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")
    print()


def works(name, runs):
    """So that one tool's failure does not cost the figures of the others."""
    try:
        for run in runs:
            with TOOLS[name](run) as step:
                step()
    except Exception as error:
        traceback.print_exc()
        print(f"{name} failed with {type(error).__name__}, and is left out.\n")
        return False
    return True


def overheads(models, wanted, rounds, memory):
    runs = {name: MODELS[name]() for name in models}
    for name, run in runs.items():
        print(f"{name}: a batch of {' x '.join(map(str, next(iter(run.batch.values())).shape))}\n")
    tools = [name for name in wanted if works(name, runs.values())]
    gc.collect()
    gc.freeze()  # or the collection before each timing takes longer than a step on a GPU
    times = {name: time_ratios(run, tools, rounds * (4 if "Llama" in name else 1)) for name, run in runs.items()}
    gc.unfreeze()
    rows = [[name, *(f"{times[model][1][name]:.2f}" for model in runs)] for name in tools]
    table(["time", *runs], [["plain step", *(f"{times[model][0] * 1000:.0f} ms" for model in runs)], *rows])
    if memory and (DEVICE.type == "cuda" or sys.platform == "linux"):
        peaks = {model: {name: peak_bytes(run, name) for name in ("plain", *tools)} for model, run in runs.items()}
        rows = [[name, *(f"{peak[name] / peak['plain']:.2f}" for peak in peaks.values())] for name in tools]
        table(["peak memory", *runs], [["plain step", *(f"{p['plain'] >> 20} MiB" for p in peaks.values())], *rows])
    if any(name.startswith("**") and name not in tools for name in wanted):
        sys.exit(1)


def side_by_side(rounds):
    """The small Llama's plain step is too short to be a steady yardstick, so two checked steps take turns."""
    healthy = (MODELS["Llama"](), "**`trace`**")
    pairs = {
        "`trace` over the last floor": (healthy, (healthy[0], FLOOR)),
        "`trace` over sherlorch": (healthy, (healthy[0], "sherlorch")),
        "a failing traced step over a healthy one": ((healthy[0], "**`trace`, a failing step**"), healthy),
        "a traced step with a -inf mask over one without": ((MODELS["masked Llama"](), healthy[1]), healthy),
    }

    def timed(run, name):
        with TOOLS[name](run) as step:
            return seconds(step)

    ratios = {name: [timed(*a) / timed(*b) for _ in range(rounds)] for name, (a, b) in pairs.items()}
    table(["small Llama", "time"], [[name, f"{statistics.median(found):.2f}"] for name, found in ratios.items()])


def comparing(rounds):
    """`compare` on published checkpoints under bf16 autocast, against the forward and backward passes alone."""
    rows = []
    for name, make in PUBLISHED.items():
        for rows_of_text in (1, 8):
            run = make(rows_of_text)
            status = nantrace.compare(run.autocast_loss, run.model).status
            plain, ratios = time_ratios(run, ["compare"], rounds)
            rows.append([name, str(run.batch["input_ids"].numel()), status, f"{plain * 1000:.0f} ms"])
            rows[-1].append(f"{ratios['compare']:.1f}")
    for row, (make, rows_of_text) in zip(rows, itertools.product(PUBLISHED.values(), (1, 8))):
        run = make(rows_of_text)  # last, since it changes the allocator's settings
        row.append(f"{peak_bytes(run, 'compare') / peak_bytes(run, 'plain'):.2f}")
    table(["`compare`", "tokens", "status", "plain step", "time", "peak memory"], rows)


def launches(work):
    """Kernels and host syncs: on a GPU from the profiler and from sync warnings; else as the stand-in counts them."""
    if "standin" in sys.modules:
        with sys.modules["standin"].counting() as usage:
            work()
        return usage.kernels, usage.syncs
    with warnings.catch_warnings(record=True) as syncs, torch.profiler.profile() as profile:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        work()
        torch.cuda.set_sync_debug_mode("default")
    kernels = sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())
    return kernels, sum("synchronizing" in str(warning.message) for warning in syncs)


def kernels_and_syncs(tools):
    rows = {name: [name] for name in ("plain", *(name for name in tools if name.startswith("**")))}
    for model in ("Llama", "masked Llama"):
        run, counts = MODELS[model](), {}
        run.step()
        for name, row in rows.items():
            with TOOLS[name](run) as step:
                counts[name] = kernels, syncs = launches(step)
            row.append(f"{kernels:,} ({kernels / counts['plain'][0]:.2f}), {syncs}")
    table(["kernels (over plain), syncs", "Llama", "masked Llama"], rows.values())


def stages(run, picture, measure):
    """Capture's cost beyond the plain step, then analysis, then drawing."""
    reports = []

    def capture():
        with nantrace.trace(run.model) as report:
            run.step()
        reports.append(report)

    return (
        measure(capture) - measure(run.step),
        measure(lambda: reports[0].status),
        measure(lambda: reports[0].save(picture)),
    )


def python_bytes(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def scaling():
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        picture = Path(folder) / "step.svg"
        for layers in (32, 320):
            run = llama(layers)
            times = map(statistics.median, zip(*(stages(run, picture, seconds) for _ in range(5))))
            sizes = stages(run, picture, python_bytes)
            rows.append(
                [
                    str(layers),
                    *(f"{t * 1000 / layers:.2f} ms, {s / 1024 / layers:.0f} KiB" for t, s in zip(times, sizes)),
                ]
            )
    table(["Llama layers", "capture, per layer", "analysis, per layer", "drawing, per layer"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5, help="four times as many on the small Llama")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=ON_ANY_MACHINE)
    parser.add_argument("--tools", nargs="+", help="only the timings of tools whose name contains one of these")
    parser.add_argument("--standin", action="store_true", help="only count kernels and syncs, on the stand-in device")
    parser.add_argument("--compare", action="store_true", help="only `compare`, on two downloaded checkpoints")
    parser.add_argument("--pairs", action="store_true", help="only the small Llama's checked steps against each other")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    if sys.platform == "linux":  # keep freed memory, as a GPU's allocator does; page faults would drown the timings
        ctypes.CDLL("libc.so.6").mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL("libc.so.6").mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    where = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{where}; torch {torch.__version__}; Python {platform.python_version()}\n")
    if given.compare or given.pairs:
        comparing(given.rounds) if given.compare else side_by_side(given.rounds * 8)
        return
    tools = [name for name in TOOLS if any(part in name for part in given.tools or [""])]
    tools = [name for name in tools if name not in ("plain", "compare")]
    if not given.tools:  # it is slow, and stops at the masked Llama's -inf
        tools = [name for name in tools if "torchlens" not in name]
    for peer in ("sherlorch", "torchlens"):
        if any(peer in name for name in tools) and not importlib.util.find_spec(peer):
            print(f"{peer} is skipped: it needs `pip install {peer}`.\n")
            tools = [name for name in tools if peer not in name]
    if "standin" in sys.modules:
        kernels_and_syncs(tools)
        return
    if not given.tools:
        scaling()
    overheads(given.models, tools, given.rounds, memory=not given.tools or DEVICE.type == "cuda")
    if DEVICE.type == "cuda" and not given.tools:
        kernels_and_syncs(tools)  # last, since launches may stay slower once the profiler has run


if __name__ == "__main__":
    main()
