"""Published checkpoints, with nothing planted."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from helpers import blamed, kinds

import nantrace

pytestmark = pytest.mark.pretrained
WO = [f"encoder.block.{block}.layer.1.DenseReluDense.wo" for block in (6, 7)]


def load(*name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "flan_t5_small.py"))["load"](*name)


def trace(model, run):
    with nantrace.trace(model) as report:
        run()
    return report


def test_flan_t5_small(tmp_path):
    model, compute_loss = load()
    report = trace(model, compute_loss)
    assert blamed(report) == ("forward", WO[0], "mm", "overflow")
    assert report.origin.magnitude == pytest.approx(70_300, rel=0.005)
    report.save(tmp_path / "step.svg")
    picture = (tmp_path / "step.svg").read_text(encoding="utf-8")
    report.save(tmp_path / "step.html")
    assert (tmp_path / "step.html").stat().st_size < 2e6
    assert f">{WO[0]}<" in picture and "block.0–5" in picture

    predicted = trace(model, lambda: compute_loss(autocast=False))
    over = [name for name, layer in predicted.layers.items() if layer.risk == "over"]
    assert [name for name in over if isinstance(model.get_submodule(name), torch.nn.Linear)] == WO
    assert not any("layer_norm" in name for name in over)

    fix = nantrace.find_fix(compute_loss, model)
    assert (fix.fp32_modules, fix.verified) == (WO, True)
    with nantrace.keep_fp32(model, fix.fp32_modules):
        assert compute_loss().item() == pytest.approx(0.605, abs=0.002)

    halved = trace(model.half(), lambda: compute_loss(autocast=False))
    assert (halved.origin, [(w.kind, w.module) for w in halved.warnings]) == (None, [("absorbed_overflow", WO[0])])


def test_t5_small():
    model, compute_loss = load("google-t5/t5-small")
    unscaled = trace(model, lambda: (compute_loss() * 1).backward())
    assert (kinds(unscaled), unscaled.max_loss_scale) == (["underflow"], 2**14)
    assert int(re.search(r"about (\d+)%", unscaled.warnings[0].message)[1]) == pytest.approx(40, abs=3)
    model.zero_grad()
    assert trace(model, lambda: (compute_loss() * 2**14).backward()).warnings == []


def test_gpt2_loses_its_digits_in_the_logits():
    transformers, name = pytest.importorskip("transformers"), "openai-community/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    text = "The old bridge was closed for repairs in March, and the town had to learn the long way round by the mill."
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    report = nantrace.compare(torch.autocast("cpu", torch.bfloat16)(lambda: model(tokens, labels=tokens).loss), model)
    assert (report.origin.module, report.origin.cause, report.fix.fp32_modules) == ("lm_head", "rounding", ["lm_head"])
    assert 0.03 < report.error < 0.15 and 60 < report.origin.magnitude < 160
