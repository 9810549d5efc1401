"""The manual's examples run, its quoted output is what nantrace prints, and its links lead somewhere."""

import doctest
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from helpers import half_autocast
from scripts import forked, launched
from torch import nn

import nantrace

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# .ci/run does what the first do, and test_gpu_check.py runs the rest.
RUN_ELSEWHERE = ("python3 -m venv", "pip install", "python -m gpu_check", "python benchmarks/")
OPTIONAL = ("accelerate", "lightning", "transformers")


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", page.read_text("utf-8"))


def skip_without_what_it_names(text):
    for package in OPTIONAL:
        if package in text:
            pytest.importorskip(package)


def says(actual, quoted):
    """Figures depend on the CPU's kernels, and paths on the folder. `...` stands for any text."""

    def without_figures(text):
        return re.sub(r"-?\d[\d,]*(\.\d+)?(e-?\d+)?", "0", re.sub(r"Wrote \S*?(?=nan-reports)", "Wrote ", text))

    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(without_figures(quoted), without_figures(actual), flags)


def a_readers_names():
    """What the Python examples take for granted. Batch 187 overflows."""
    model = nn.Sequential()
    model.embed, model.norm, model.head = nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1)
    nn.init.constant_(model.embed.weight[0], 1.0)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-4), torch.amp.GradScaler("cpu", init_scale=16.0)
    loader = [torch.rand(2, 4) + (60_000 if step == 187 else 0) for step in range(190)]

    def compute_loss(batch):
        with half_autocast():
            return model(batch).float().square().mean()

    def train_step(batch):
        scaler.scale(compute_loss(batch)).backward()
        scaler.step(optimizer)
        scaler.update()

    return locals() | {"batch": loader[0], "nantrace": nantrace, "torch": torch}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in MANUAL if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example in blocks(page, "python"):
        skip_without_what_it_names(example)
        names = a_readers_names()
        exec(example, names)
        assert names.get("report") is None or names["report"].status in ("healthy", "imprecise"), example


COMMANDS = sorted({line for page in MANUAL for block in blocks(page, "sh") for line in block.splitlines()})


@pytest.mark.parametrize("line", [line for line in COMMANDS if not line.startswith(("#", *RUN_ELSEWHERE))])
def test_commands(line, tmp_path):
    skip_without_what_it_names(line)
    program, command, *words = shlex.split(line)
    if {"torchrun", "accelerate"} & set(words):
        done = launched(tmp_path, "train(12)", *words)
    else:
        done = forked(tmp_path, "train(12)", *words, command=command)
    assert (program, done.returncode) == ("nantrace", 0), done.stderr
    assert ("12 steps checked, and none failed" if command == "run" else "Healthy") in done.said


def test_the_walkthrough(tmp_path):
    page = ROOT / "docs" / "walkthrough.md"
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for block in blocks(page, "console"):
        line, quoted = block.split("\n", 1)
        _, program, *words = shlex.split(line)
        done = launched(tmp_path, "", *words, launcher=("-m", "nantrace") if program == "nantrace" else ())
        assert says(done.stderr if "nantrace:" in quoted else done.stdout, quoted), done.stdout + done.stderr

    script, built = (ROOT / "examples" / "sensors.py").read_text("utf-8"), "model = Forecaster().to(DEVICE)\n"
    done = forked(tmp_path, script.replace(built, built + blocks(page, "python")[0]), start="")
    assert "125 steps checked, and none failed" in done.said and "nan" not in done.stdout


@pytest.mark.pretrained
def test_the_readmes_rescue(tmp_path):
    verdict, ending, _ = blocks(ROOT / "README.md", "text")
    shutil.copy(ROOT / "examples" / "fine_tune_t5.py", tmp_path)
    done = launched(tmp_path, "", "--rescue", "fine_tune_t5.py", "--steps", "5", timeout=600)
    assert says(done.stderr, f"...{verdict.partition('Wrote')[0]}...{ending}"), done.stderr
    assert done.returncode == 0 and "nan" not in done.stdout.splitlines()[-1]


@pytest.mark.pretrained
def test_the_readmes_comparison(tmp_path):
    *_, verdict = blocks(ROOT / "README.md", "text")
    script = ROOT / "examples" / "fine_tune_gpt2.py"
    done = launched(tmp_path, "", str(script), launcher=("-m", "nantrace", "compare"), timeout=600)
    assert done.returncode == 1 and says(done.stderr, f"...{verdict.splitlines()[0]}..."), done.stderr


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)$", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
