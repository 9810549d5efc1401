"""A script that only predicts, and `--fix`, which needs no edit."""

import json
from functools import partial

import pytest
from scripts import forked, launched

PREDICTS = """
import torch
from torch import nn

def block():
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))

class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.night = block()

    def forward(self, rows):
        return self.night(rows)

torch.manual_seed(0)
large, decoder, good = nn.Sequential(block(), nn.Linear(8, 8)).half(), Decoder().half(), 0
for first in (large[0][0], decoder.night[0]):
    first.weight.data *= 4000
with torch.inference_mode():
    for prompt in range(12):
        rows = torch.randn(4, 8).half() * (60 if prompt in (4, 9) else 1)
        good += bool((decoder if prompt > 6 else large)(rows).isfinite().all().numpy())
print(good, "of 12")
"""


@pytest.fixture
def run(tmp_path):
    return partial(forked, tmp_path, start="")


def test_one_run_gathers_the_fixes_of_two_models_and_the_same_command_keeps_working(run):
    done = run(PREDICTS)
    assert done.stdout == "10 of 12\n" and "Call 4: " in done.said and "nantrace run --fix " in done.said
    assert "The outputs of 12 model calls were checked, and 2 held an inf or NaN." in done.said
    for _ in range(2):
        fixed = run(PREDICTS, "--fix", "nan-reports", "train.py")
        assert (fixed.stdout, fixed.reports) == ("12 of 12\n", []) and "Warning" not in fixed.said, fixed.stderr


def test_a_fix_that_a_later_run_has_moved_away_is_pointed_to(run):
    run(PREDICTS), run("pass")
    done = run(PREDICTS, "--fix", "nan-reports", "train.py")
    assert done.returncode == 2 and "An earlier run has one: give 'nan-reports/earlier-" in done.said


def test_a_fix_that_matches_no_module_is_said(run):
    run(PREDICTS)
    done = run(PREDICTS.replace("night", "dusk"), "--fix", "nan-reports", "train.py")
    assert "which no model in this run has" in done.said and "night" in done.said.partition("--fix names")[2]


def test_a_fix_leaves_a_module_of_the_same_name_and_another_class_alone(run):
    run(PREDICTS)
    other = PREDICTS.replace(
        "def block():",
        "class Line(nn.Linear): pass\nclass Norm(nn.LayerNorm): pass\nclass Chain(nn.Sequential): pass\ndef block():",
    )
    other = other.replace("nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))", "Chain(Line(8, 8), Norm(8))")
    assert run(other, "--fix", "nan-reports", "train.py").stdout == "10 of 12\n"


def test_a_fix_that_no_rerun_has_verified_is_not_applied(run, tmp_path):
    run(PREDICTS)
    report = json.loads(min(tmp_path.glob("nan-reports/*.json")).read_text())
    assert report["fix"]["fp32_modules"]
    report["fix"]["verified"] = False
    (tmp_path / "guess.json").write_text(json.dumps(report))
    assert run(PREDICTS, "--fix", "guess.json", "train.py").returncode == 2


@pytest.mark.parametrize(("path", "message"), [("no.json", "no file"), ("train.py", "not JSON"), (".", "no verified")])
def test_a_path_with_no_fix_exits_with_2_before_the_script_runs(run, path, message):
    done = run("print('ran')", "--fix", path, "train.py")
    assert (done.returncode, done.stdout) == (2, "") and message in done.said


def test_a_script_may_import_nantrace_before_torch(tmp_path):
    done = launched(tmp_path, PREDICTS, start="from nantrace import keep_fp32\n")
    assert "12 model calls were checked" in done.said
