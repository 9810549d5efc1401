"""What there is to run. Each part is one Python process."""

import importlib.util
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[1]
# The slowest start first.
STEPS = ["compiled", "full-card", "lstm", "lstm-dropout", "batch-norm", "attention", "fused-optimizer", "graph"]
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


def checks(machine, jobs):
    found = [Part("tests", ["-m", "gpu_check.cuda_tests", str(jobs)], limit=300, skipped=remedy("pytest"))]
    for step in STEPS:
        for dtype in ("fp16", "bf16"):
            part = Part(f"{step} {dtype}", ["-m", "gpu_check.verify", step, dtype], limit=200)
            if dtype == "bf16" and not machine["bf16"]:
                part.skipped = "this card has no bf16"
            elif step == "compiled":
                part.skipped = remedy("triton")
            found.append(part)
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
    found = []
    # The benchmarks multiply the small Llama's turns and rounds.
    for model, turns, rounds in (("GPT-2 medium", "12", "5"), ("Llama", "3", "1")):
        found.append(cost(f"of run on {model}", "script.py", "--models", model, "--turns", turns, "--no-control"))
        options = ["--models", model, "--rounds", rounds, "--tools", *TOOLS]
        found.append(cost(f"of trace, watch and peers on {model}", "run.py", *options))
    return found


def picked(parts, words):
    if not words:
        return parts
    return [part for part in parts if any(word.lower() in part.name.lower() for word in words)]
