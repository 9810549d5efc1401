"""What the verdict says is true."""

import io
import math
import re
import sys

import pytest
import torch
from helpers import Apply, chain, half_autocast, hostile_report, linear, traced, verdict
from torch import nn

import nantrace
from nantrace._cli import main

ONES = torch.ones(2, 4)


def test_a_real_scaler_settles_within_what_is_said_and_at_find_fixs_figure():
    model = chain(first=linear(1e-3), second=linear(10.0), last=linear(10.0))
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), lr=0.0)

    def compute_loss():
        with half_autocast():
            return model(ONES).float().mean()

    with nantrace.trace(model, scaler=scaler) as report:
        scaler.scale(compute_loss()).backward()
    for _ in range(20):
        optimizer.zero_grad()
        scaler.scale(compute_loss()).backward()
        scaler.step(optimizer)
        scaler.update()
    bound = 2 ** int(re.search(r"That is at 2\^(\d+) or lower", verdict(report))[1])
    assert scaler.get_scale() == nantrace.find_fix(compute_loss, model).loss_scale < bound == report.max_loss_scale
    assert "init_scale" not in verdict(report)


def test_a_step_with_finite_gradients_is_not_said_to_be_skipped():
    model, scaler = chain(layer=linear(3e4)), torch.amp.GradScaler("cpu", init_scale=1.0)
    text = verdict(traced(model, ONES, autocast=True, scaler=scaler, loss=lambda y: y.float().abs().mean()))
    assert "does not skip this step" in text and "collapses" not in text


def test_an_overflow_in_masked_padding():
    def loss(y):
        return torch.where(ONES.triu() > 0, (y + 100 * ONES.tril(-1)).exp(), 0.0).sum()

    text = verdict(traced(linear(1.0), ONES, loss=loss))
    assert "Mask or clamp this op's argument" in text and "learning rate" not in text


def test_a_mask_that_bfloat16_rounds_to_infinity():
    def attend(x):
        return (x + torch.full_like(x, torch.finfo(torch.float32).min)).bfloat16().softmax(-1)

    text = verdict(traced(chain(layer=linear(1.0), attend=Apply(attend)), ONES))
    assert "the cast rounds it to infinity" in text and "not mixed precision" not in text


def test_a_module_outside_the_model_is_named():
    class Teacher(nn.Sequential):
        pass

    model, teacher = linear(1.0), Teacher(linear(-1.0), Apply(torch.sqrt))
    report = traced(model, ONES, loss=lambda y: (y - teacher(ONES)).sum())
    assert report.origin.module is None and "born in Teacher.1, outside the model" in verdict(report)
    teacher[0].weight.data[0] = math.nan
    model.zero_grad()
    assert "already in Teacher.0.weight" in verdict(traced(model, ONES, loss=lambda y: (y - teacher[0:1](ONES)).sum()))


def test_repeated_eigenvalues():
    report = traced(linear(0.0), torch.eye(4), loss=lambda y: torch.linalg.eigh(y + torch.eye(4))[1].sin().sum())
    assert "two of them are equal" in verdict(report) and "add an eps" not in verdict(report)


def test_the_stack_and_the_users_own_line():
    transformers = pytest.importorskip("transformers")
    model = chain(layer=linear(1e20), act=transformers.activations.ReLUSquaredActivation())
    report = traced(model, ONES)
    files = [file for file, _, _ in report.origin.stack]
    assert report.origin.stack[-1] == (report.origin.file, report.origin.line, "forward") and __file__ in files
    assert "site-packages" in files[-1] and re.search(r"from helpers.py:\d+ value = loss", verdict(report))


def test_a_backward_origin_has_the_stack_of_its_forward_op():
    def helper(x):
        return x.sqrt()

    stack = traced(chain(layer=linear(0.0), root=Apply(lambda x: helper(x))), ONES).origin.stack
    assert [function for _, _, function in stack[-4:]] == ["traced", "forward", "<lambda>", "helper"]


def test_a_layer_where_more_was_born_is_not_ok():
    model = Apply(lambda m, x: m.a(x) + m.b(x), a=Apply(torch.log), b=Apply(torch.sqrt))
    report = traced(model, -ONES.clone().requires_grad_())
    assert [report.layers[name].risk for name in "ab"] == ["origin", "later_origin"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_bfloat16_step_gets_no_loss_scale(dtype):
    assert "loss scale" not in str(traced(linear(1.0).bfloat16(), ONES.bfloat16(), dtype=dtype))


def test_the_room_that_is_left_counts_the_gradients():
    model, scaler = chain(layer=linear(0.01)), torch.amp.GradScaler("cpu", init_scale=2.0**14)
    assert "gradients reach 32,768, 2x below it" in verdict(traced(model, ONES, autocast=True, scaler=scaler))


def test_paths_and_consoles(tmp_path, monkeypatch, capsys):
    report, _ = hostile_report()
    monkeypatch.setenv("HOME", str(tmp_path))
    report.save("~/STEP.JSON")
    assert nantrace.load("~/STEP.JSON").origin.stack == report.origin.stack
    assert main(["show", "~"]) == 0 and "STEP.JSON" in capsys.readouterr().out
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "ascii"))
    print(report, flush=True)
    assert rb"\u5c42" in console.buffer.getvalue()
