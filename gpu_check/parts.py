"""What there is to run. Each part is one Python process."""

import importlib.util
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[1]
STEPS = "compiled full_card full_of_state lstm lstm_dropout batch_norm attention fused_optimizer graph".split()
TOOLS = ["detect_anomaly", "DebugUnderflowOverflow", "file and line", "**`trace`**", "ops=False", "`watch`"]


class Row(NamedTuple):
    check: str
    result: str  # ok, FAILED or skipped
    note: str = ""
    details: str = ""


@dataclass
class Part:
    name: str
    arguments: list[str]
    limit: int  # seconds
    prints_figures: bool = False
    skipped: str = ""
    # Filled in as it runs.
    rows: list[Row] = field(default_factory=list)
    stdout: str = ""
    stderr: str = ""
    trouble: str = ""
    seconds: float = 0.0


def remedy(package):
    if importlib.util.find_spec(package):
        return ""
    return f"needs `pip install {package}`"


def checks(jobs):
    """Each kind of step has a process of its own, so that one which breaks the device costs only itself."""
    missing = remedy("pytest")
    found = [Part("tests", ["-m", "gpu_check.cuda_tests", str(jobs), "not test_gpu_steps"], 300, skipped=missing)]
    for name in (f"{step}-{dtype}" for step in STEPS for dtype in ("fp16", "bf16")):
        found.append(Part(name, ["-m", "gpu_check.cuda_tests", "1", f"[{name}]"], 200, skipped=missing))
    return found


def benchmarks(machine):
    def cost(name, script, *options):
        arguments = [str(CHECKOUT / "benchmarks" / script), *options]
        return Part(f"cost {name}", arguments, limit=150, prints_figures=True, skipped=remedy("transformers"))

    if machine["standin"]:
        return [
            cost("of run, in kernels", "script.py", "--standin"),
            cost("of trace and watch, in kernels", "run.py", "--standin", "--tools", *TOOLS),
        ]
    # Our one sync costs most in a loop that has none of its own.
    found = [cost("of run on a loop with no sync", "script.py", "--models", "no sync", "--turns", "12", "--no-control")]
    # The benchmarks multiply the small Llama's turns and rounds.
    for model, turns, rounds in (("GPT-2 medium", "12", "5"), ("Llama", "1", "1")):
        found.append(cost(f"of run on {model}", "script.py", "--models", model, "--turns", turns, "--no-control"))
        options = ["--models", model, "--rounds", rounds, "--tools", *TOOLS]
        found.append(cost(f"of trace, watch and peers on {model}", "run.py", *options))
    return found


def picked(parts, words):
    if not words:
        return parts
    return [part for part in parts if any(word.lower() in part.name.lower() for word in words)]
