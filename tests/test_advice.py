"""What the verdict says is true."""

import io
import math
import re
import sys

import pytest
import torch
from helpers import Apply, blamed, chain, half_autocast, hostile_report, linear, prose, traced, verdict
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
    bound = 2 ** int(re.search(r"has to be 2\^(\d+) or lower", verdict(report))[1])
    assert scaler.get_scale() == nantrace.find_fix(compute_loss, model).loss_scale < bound == report.max_loss_scale
    assert "init_scale" not in verdict(report)


def test_a_step_with_finite_gradients_is_not_said_to_be_skipped():
    model, scaler = chain(layer=linear(3e4)), torch.amp.GradScaler("cpu", init_scale=1.0)
    text = verdict(traced(model, ONES, autocast=True, scaler=scaler, loss=lambda y: y.float().abs().mean()))
    assert "does not skip this step" in text and "falls towards 0" not in text


def test_an_overflow_in_masked_padding():
    def loss(y):
        return torch.where(ONES.triu() > 0, (y + 100 * ONES.tril(-1)).exp(), 0.0).sum()

    text = verdict(traced(linear(1.0), ONES, loss=loss))
    assert "Mask this op's argument" in text and "learning rate" not in text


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
    assert "one difference is 0" in verdict(report) and "add an eps" not in verdict(report)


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


def test_the_headroom_that_is_left_counts_the_gradients():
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


def weights_and(loss_of):
    """The verdict on a loss of a layer's output, which is 4 everywhere."""
    return prose(traced(linear(1.0), ONES, loss=lambda y: loss_of(y).sum()))


@pytest.mark.parametrize(
    ("loss_of", "said", "unsaid"),
    [
        (lambda y: y / (y - 4), "Find why the divisor is 0", "Add an eps"),
        (lambda y: (y - 4) / (y - 4), "turns 0/0 into 0", "huge"),
        (lambda y: (y - 7).sqrt(), "reaches -3, but must not be below 0", "Clamp the"),
        (lambda y: (y / 4 + 1e-6).acos(), "Clamp the argument", "hide"),
        (lambda y: (y / 4).acos(), "Clamp the input of acos", "add an eps"),
        (lambda y: (y - 4).sqrt(), "slope of sqrt is infinite", "second"),
        (lambda y: torch.atan2(y * 1e-21, y * 1e-21), "almost zero", "Limit the inputs"),
        (lambda y: torch.complex(y * 1e-25, y * 1e-25).angle(), "square underflows", "infinite"),
        (lambda y: y[:, :1].var(1), "too few values", "label"),
        (lambda y: y[:, :0].mean(), "an empty tensor", "variance"),
        (lambda y: nn.functional.cross_entropy(y, torch.tensor([7, 7]), ignore_index=7), "Every label is 7", "empty t"),
        (
            lambda y: nn.functional.cross_entropy(y, torch.tensor([0, 0]), torch.arange(4.0)),
            "weights of the labels",
            "Every",
        ),
        (
            lambda y: nn.functional.cross_entropy(y, torch.full((2,), -100), reduction="none").sum() / torch.tensor(0),
            "Every label is -100",
            "count of 0",
        ),
        (lambda y: (y * 1e5).to(torch.float8_e5m2).float(), "Scale the values", "keep_fp32"),
        pytest.param(
            lambda y: (y * 1e3).to(torch.float8_e4m3fn).float(),
            "up to 4,000 to 448",
            "keep_fp32",
            marks=pytest.mark.skipif(
                bool(torch.tensor(1e3).to(torch.float8_e4m3fn).float().isnan()),
                reason="this torch's cast does not clip",
            ),
        ),
        (lambda y: (y * 112).to(torch.float8_e4m3fn).float(), "Healthy", "clipped"),
    ],
)
def test_each_clause_comes_from_a_fact(loss_of, said, unsaid, either_way):
    text = weights_and(loss_of)
    assert said in text and unsaid not in text, text


def test_a_second_derivative_is_told_from_the_first():
    def penalty(y):
        return torch.autograd.grad((y - 4).norm(dim=1).sum(), y, create_graph=True)[0] * y

    assert "second derivative of linalg_vector_norm" in weights_and(penalty)


@pytest.mark.parametrize("eps", [0.0, None])
def test_the_optimizers_eps_is_named_only_if_it_has_one(eps):
    class Normalised(torch.optim.Optimizer):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data -= weight.grad / weight.grad.abs()

    model = chain(layer=linear(1.0))
    optimizer = Normalised(model.parameters(), {}) if eps is None else torch.optim.Adam(model.parameters(), eps=eps)
    with nantrace.trace(model) as report:
        model(ONES * 0).sum().backward()
        optimizer.step()
    assert "optimizer's update" in verdict(report) and ("optimizer's eps" in verdict(report)) == (eps is not None)


def test_a_cast_after_the_update_is_not_the_optimizers_doing():
    model = chain(layer=linear(1e5))
    with nantrace.trace(model) as report:
        model(ONES).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.0).step()
        model.half()
    assert "after the backward pass" in verdict(report) and "optimizer" not in prose(report)


def test_a_parameter_is_shown_as_it_was_when_the_op_failed(either_way):
    model = Apply(lambda self, x: (x + self.shift).exp(), shift=nn.Parameter(torch.tensor(1.0)))
    with nantrace.trace(model) as report:
        for _ in range(2):
            model(ONES * 0).mean().neg().backward()
            torch.optim.SGD(model.parameters(), lr=100 / math.e).step()
    assert "shift 101 (fp32)" in verdict(report) and "lower the learning rate" in verdict(report)


def test_a_step_in_bfloat16_is_not_told_to_use_bfloat16():
    model = chain(first=linear(100.0), narrow=Apply(lambda x: x.half().square().bfloat16())).bfloat16()
    text = verdict(traced(model, ONES.bfloat16()))
    assert "make it bf16 too" in text and "use bfloat16" not in text


def test_a_prediction_is_told_nothing_about_training():
    model = chain(layer=linear(3e4)).half()
    with nantrace.trace(model) as report, torch.no_grad():
        model(ONES.half())
    assert report.origin.cause == "overflow" and not re.search("loss|gradient|train", verdict(report))


@pytest.mark.parametrize("frozen", [False, True])
def test_bad_rows_of_an_embedding_are_named_by_their_token_ids(frozen, either_way):
    model = chain(table=nn.Embedding(50, 4).requires_grad_(not frozen), head=linear(1.0))
    model.table.weight.data[[41, 47]] = math.nan
    text = verdict(traced(model, torch.tensor([[3, 41]])))
    assert "token ids 41, 47" in text and ("It is frozen" in text) == frozen


def test_a_variance_with_as_many_values_as_its_correction():
    model = chain(spread=Apply(lambda x: x.var(1, correction=2)))
    with pytest.warns(UserWarning, match="degrees of freedom"):
        report = traced(model, torch.tensor([[1.0, 2.0]], requires_grad=True))
    assert blamed(report) == ("forward", "spread", "var", "empty_reduction")


@pytest.mark.parametrize("start", [math.inf, -math.inf])
def test_a_running_extreme_that_was_never_updated_is_no_mask(start):
    floor = Apply(lambda self, x: x - self.lowest, unused=None)
    floor.register_buffer("lowest", torch.tensor(start))
    report = traced(chain(floor=floor, head=nn.Linear(4, 4)), torch.ones(3, 4))
    assert blamed(report) == ("parameter", "floor", None, "already_non_finite") and "calibrate" in verdict(report)
