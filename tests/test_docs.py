"""The manual's examples run, its quoted output is what nantrace prints, and its links lead somewhere."""

import doctest
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from helpers import half_autocast
from scripts import forked, forked_without_nantrace, launched
from torch import nn

import nantrace

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL = [README, *sorted((ROOT / "docs").glob("*.md"))]
# .ci/run does what the first do, and test_gpu_check.py runs the rest.
RUN_ELSEWHERE = ("python3 -m venv", "pip install", "python -m gpu_check", "python benchmarks/")
OPTIONAL = ("accelerate", "lightning", "transformers")


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", page.read_text("utf-8"))


def quotes(page, command=""):
    """The words of each quoted command that contains `command`, and its output."""
    pairs = (block.split("\n", 1) for block in blocks(page, "console"))
    return [(shlex.split(line)[1:], output) for line, output in pairs if command in line]


def skip_without_what_it_names(text):
    for package in OPTIONAL:
        if package in text:
            pytest.importorskip(package)


def says(actual, quoted):
    """Figures depend on the CPU's kernels, and paths on the folder. `...` stands for any text."""

    def without_figures(text):
        return re.sub(r"-?\d[\d,]*(\.\d+)?(e-?\d+)?", "0", re.sub(r"[^\s']*(?=nan-reports)", "", text))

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
    examples = blocks(page, "python")
    if page.name == "watch.md":  # it saves the step that this example loads
        examples[1:1] = blocks(ROOT / "docs" / "history.md", "py")
    for example in examples:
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


def check_a_quote(folder, words, quoted):
    shutil.copytree(ROOT / "examples", folder / "examples", dirs_exist_ok=True)
    program, command, *rest = words
    if program == "python":
        done = forked_without_nantrace(folder, (folder / command).read_text("utf-8"))
    else:
        done = forked(folder, "", *rest, command=command)
    assert says(done.stderr if "nantrace:" in quoted else done.stdout, quoted), done.stdout + done.stderr


def test_the_readmes_first_example(tmp_path):
    check_a_quote(tmp_path, *quotes(README)[0])


def test_the_walkthrough(tmp_path):
    page = ROOT / "docs" / "walkthrough.md"
    for words, quoted in quotes(page):
        check_a_quote(tmp_path, words, quoted)

    script, built = (ROOT / "examples" / "sensors.py").read_text("utf-8"), "model = Forecaster().to(DEVICE)\n"
    done = forked(tmp_path, script.replace(built, built + blocks(page, "python")[0]), start="")
    assert "125 steps checked, and none failed" in done.said and "nan" not in done.stdout


@pytest.mark.pretrained
def test_the_readmes_fix(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for same, (words, quoted) in enumerate(quotes(README, "generate_t5.py")):
        done = forked(tmp_path, "", *words[2:], "--prompts", "1")
        assert f"{same} of 1 answers" in done.stdout, done.stderr
        assert all(says(done.stdout + done.stderr, f"...{line}...") for line in quoted.splitlines()), done.stderr


@pytest.mark.pretrained
def test_the_readmes_rescue(tmp_path):
    ((_, quoted),) = quotes(README, "--rescue")
    shutil.copy(ROOT / "examples" / "fine_tune_t5.py", tmp_path)
    done = launched(tmp_path, "", "--rescue", "fine_tune_t5.py", "--steps", "5", timeout=600)
    assert says(done.stderr, f"...{quoted}"), done.stderr
    assert done.returncode == 0 and "nan" not in done.stdout.splitlines()[-1]


@pytest.mark.pretrained
def test_the_readmes_comparison(tmp_path):
    ((_, verdict),) = quotes(README, "compare")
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
