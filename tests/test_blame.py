"""The origin: its phase, module, op, cause and line; and silence about infinities that do no harm."""

import linecache
import math
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, blamed, chain, linear, traced, verdict
from torch import nn

import nantrace

pytestmark = pytest.mark.usefixtures("either_way")
LOWER = torch.ones(4, 4, dtype=torch.bool).tril()
ONES = torch.ones(3, 4)


def around(function, dtype=torch.float32):
    """`function` between two layers. It gets positive numbers from 0.25 to 1, the same in each row."""
    model = chain(before=nn.Linear(1, 4), suspect=Apply(function), after=linear(0.01))
    nn.init.zeros_(model.before.weight)
    model.before.bias.data = torch.tensor([0.25, 0.5, 0.75, 1.0])
    return model.to(dtype), torch.ones(4, 1, dtype=dtype)


@pytest.mark.parametrize(
    ("function", "phase", "op", "cause"),
    [
        (lambda x: (x * 100).exp(), "forward", "exp", "overflow"),
        (lambda x: (x * 1000).exp(), "forward", "exp", "overflow"),
        (lambda x: (x * 1e6).half().float(), "forward", "_to_copy", "overflow"),
        (lambda x: (x * 1e30).mul_(1e30), "forward", "mul_", "overflow"),
        (lambda x: (x - 1).abs().log(), "forward", "log", "division_by_zero"),
        (lambda x: x / (x - 0.5), "forward", "div", "division_by_zero"),
        (lambda x: (x - 1) / (x - 1), "forward", "div", "division_by_zero"),
        (lambda x: (1 - x).pow(-2), "forward", "pow", "division_by_zero"),
        (lambda x: x.atanh(), "forward", "atanh", "division_by_zero"),
        (lambda x: F.layer_norm(x * 0, (4,), eps=0.0), "forward", "native_layer_norm", "division_by_zero"),
        (lambda x: (x - 0.6).sqrt_(), "forward", "sqrt_", "domain"),
        (lambda x: (x * 1.01).acos(), "forward", "acos", "domain"),
        (lambda x: x.masked_fill(LOWER, -math.inf).softmax(-1), "forward", "_softmax", "masked_row"),
        (lambda x: (x + (~LOWER).float().log()).softmax(-1), "forward", "_softmax", "masked_row"),
        (lambda x: x.masked_fill(~LOWER, -math.inf) * LOWER, "forward", "mul", "inf_arithmetic"),
        (lambda x: x + x[x > 2].mean(), "forward", "mean", "empty_reduction"),
        (lambda x: x + x[:1].var(0), "forward", "var", "empty_reduction"),
        (lambda x: (1 - x).sqrt(), "backward", "sqrt", "division_by_zero"),
        (lambda x: x.asin(), "backward", "asin", "division_by_zero"),
        (
            lambda x: (x + torch.where(LOWER, -math.inf, 0)).logsumexp(0).exp(),
            "backward",
            "logsumexp",
            "inf_arithmetic",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:var")
def test_names_the_op_its_line_and_the_cause(function, phase, op, cause):
    report = traced(*around(function))
    assert (report.status, blamed(report)) == ("non_finite", (phase, "suspect", op, cause))
    assert (report.origin.file, report.origin.line) == (__file__, function.__code__.co_firstlineno)
    assert report.layers["suspect"].risk == "origin"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.masked_fill(~LOWER, -math.inf).softmax(-1),
        lambda x: x + (x.detach() - 0.25).log().clamp(min=-5),
        lambda x: x + torch.where(x > 0.6, (x.detach() - 0.6).sqrt(), 0.0),
        lambda x: (x - 0.5).relu().sqrt(),
        lambda x: torch.cat([x, x.detach() / 0], 1)[:, :4],
        lambda x: torch.full((4, 4), math.nan).copy_(x),
        lambda x: x + torch.add(x.detach(), 1, out=torch.full((4, 4), math.nan)),
        lambda x: x + (x.detach() * 1000).exp().tanh(),
    ],
)
def test_an_infinity_that_reaches_nothing_is_no_origin(function):
    report = traced(*around(function))
    assert (report.status, report.origin, report.warnings) == ("healthy", None, [])


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: torch.where(x > 0.6, (x.detach() - 0.6).log(), (0.4 - x).sqrt()), "sqrt"),
        (lambda x: (x.masked_fill(~LOWER, -math.inf) * 1e30 * 1e30).softmax(-1), "mul"),
        (
            lambda x: torch.addmm(torch.zeros(4, 4).masked_fill(~LOWER, -math.inf), x * 1e30, x * 1e30).softmax(-1),
            "addmm",
        ),
        (lambda x: torch.cat([x.detach().mul(0).log(), (x * 100).exp()]).softmax(0)[4:], "exp"),
    ],
)
def test_an_earlier_harmless_infinity_does_not_take_the_blame(function, op):
    assert traced(*around(function)).origin.op == op


def test_the_magnitude_is_the_value_that_did_not_fit():
    model = chain(small=linear(1.0), large=linear(5000.0), next=linear(1.0))
    report = traced(model, torch.ones(2, 4), autocast=True)
    assert blamed(report) == ("forward", "large", "mm", "overflow")
    assert report.origin.magnitude == 80_000
    assert [layer.risk for layer in report.layers.values()] == ["downstream", "ok", "origin", "downstream"]
    for phrase in (
        "80,000",
        "22% over",
        "input [2, 4] 4 (fp16); large.weight [4, 4] 5,000 (fp16) damage",
    ):
        assert phrase in verdict(report)
    assert "loss scale cannot" not in verdict(report)  # it has none


def test_the_magnitude_of_an_in_place_op_uses_the_overwritten_operand():
    assert traced(*around(lambda x: (x * 40000).add_(x * 40000), torch.float16)).origin.magnitude == 80_000


@pytest.mark.parametrize(
    ("function", "phrase"),
    [
        (lambda x: x / (x - 1 + 1e-8), "an eps of 1e-08 rounds to 0"),
        (lambda x: (x * 40).softmax(-1).log(), "fp16 rounded the result of _softmax to 0"),
        (lambda x: (1 - (x.clamp(max=1) * 10).sigmoid()).log(), "fp16 rounded the result of sigmoid to 1"),
        (lambda x: (x * -40).sigmoid().log(), "fp16 rounded the result of sigmoid to 0"),
        (lambda x: (x * 1e-4).pow(2).rsqrt(), "the result of pow"),
    ],
)
def test_says_when_the_zero_came_from_fp16(function, phrase):
    report = traced(*around(function, torch.float16))
    assert report.origin.cause == "division_by_zero"
    assert "The zero came from rounding" in verdict(report) and phrase in verdict(report)
    assert traced(*around(function)).origin is None


def test_a_true_zero_is_not_put_down_to_fp16():
    text = verdict(traced(*around(lambda x: x / (x - 1), torch.float16)))
    assert "came from rounding" not in text and "Find why the divisor is 0" in text and "keep_fp32" not in text


def test_counts_the_calls_of_a_module():
    model = Apply(lambda self, x: self.grow(self.grow(self.grow(self.grow(x)))), grow=linear(25.0).half())
    report = traced(model, torch.ones(1, 4).half())
    assert (report.origin.call, report.layers["grow"].calls) == (2, 4)


@pytest.mark.parametrize("made_inside", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_names_a_bad_input(value, made_inside):
    model = Apply(lambda self, batch: self.layer(batch["image"][1]), layer=linear(1.0))
    image = torch.tensor([[1.0, value, 0, 0]])
    with nantrace.trace(model) as report:
        model(batch={"image": [None, torch.tensor(image.tolist()) if made_inside else image]}).sum().backward()
    assert blamed(report) == ("input", "", None, "already_non_finite")
    assert report.origin.tensor == "kwargs['batch']['image'][1]"


def test_a_mask_given_as_an_input_is_deliberate():
    model = Apply(lambda self, x, mask: (self.layer(x) + mask).softmax(-1), layer=linear(1.0))
    mask = torch.zeros(4, 4).masked_fill(LOWER, -math.inf)
    assert blamed(traced(model, torch.ones(4, 4), mask)) == ("forward", "", "_softmax", "masked_row")


@pytest.mark.parametrize("tensor", ["weight", "running_mean", "weight.grad"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_names_what_was_bad_before_the_step(tensor, value):
    model = chain(first=linear(1.0), norm=nn.BatchNorm1d(4)).eval()
    model.norm.weight.grad = torch.zeros(4)
    {"weight.grad": model.norm.weight.grad, **model.norm.state_dict()}[tensor][2] = value
    report = traced(model, torch.ones(2, 4))
    assert (blamed(report), report.origin.tensor) == (("parameter", "norm", None, "already_non_finite"), tensor)
    assert ("zero_grad" in verdict(report)) == (tensor == "weight.grad")


@pytest.mark.parametrize(
    ("loss", "op", "cause"),
    [
        (lambda y: F.cross_entropy(y, torch.full((4,), -100)), "nll_loss_forward", "empty_reduction"),
        (
            lambda y: F.cross_entropy(y.masked_fill(~LOWER, -math.inf), torch.full((4,), 3)),
            "nll_loss_forward",
            "infeasible_target",
        ),
        (
            lambda y: F.ctc_loss(y.log_softmax(-1)[:, None], torch.ones(1, 3).long(), [4], [3]),
            "_ctc_loss",
            "infeasible_target",
        ),
        (lambda y: y.masked_fill(~LOWER, -math.inf).mean(), "mean", "inf_arithmetic"),
    ],
)
def test_the_loss_is_outside_the_model(loss, op, cause):
    assert blamed(traced(linear(1.0), torch.ones(4, 4), loss=loss)) == ("forward", None, op, cause)


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.softplus(x)

    @staticmethod
    def backward(ctx, gradient):
        grown = ctx.saved_tensors[0].exp()
        return gradient * grown / (1 + grown)


def test_a_custom_backward_is_named_by_its_class_and_no_scale_helps():
    report = traced(*around(lambda x: Softplus.apply(x * 12), torch.float16), scaler=torch.amp.GradScaler("cpu", 8.0))
    assert blamed(report) == ("backward", "suspect", "Softplus", "overflow")
    assert "Softplus.apply" in linecache.getline(report.origin.file, report.origin.line)
    assert report.origin.magnitude == pytest.approx(math.exp(12))
    assert report.max_loss_scale is None
    assert "grown = " in verdict(report) and "falls towards 0" in verdict(report)
    assert [report.layers[name].risk for name in ("before", "after")] == ["downstream", "ok"]


@pytest.mark.parametrize("foreach", [False, True])
def test_the_optimizer_is_blamed_with_the_tensor_it_ruined(foreach):
    model = chain(table=nn.Embedding(4, 4).half(), cast=Apply(torch.Tensor.float), head=linear(1.0))
    optimizer = torch.optim.Adam(model.parameters(), foreach=foreach)
    with nantrace.trace(model) as report:
        model(torch.tensor([0])).sum().backward()
        optimizer.step()
    assert blamed(report) == ("optimizer", "table", "_foreach_" * foreach + "addcdiv_", "division_by_zero")
    assert report.origin.tensor == "weight" and "eps of 1e-08" in verdict(report)


def test_a_hand_written_update_is_the_optimizer_and_the_next_batch_is_not():
    model = linear(1.0)
    with nantrace.trace(model) as update:
        model(torch.full((1, 4), 1e30)).sum().backward()
        model.weight.data -= 1e30 * model.weight.grad
        model(torch.ones(1, 4)).sum().backward()
    assert blamed(update) == ("optimizer", "", "mul", "overflow")
    model = linear(1.0)
    with nantrace.trace(model) as batch:
        model(torch.ones(1, 4)).sum().backward()
        model(torch.ones(1, 4) / torch.zeros(4)).sum().backward()
    assert blamed(batch) == ("forward", None, "div", "division_by_zero")


def test_a_running_variance_that_overflows_is_harm():
    model = chain(norm=nn.BatchNorm1d(1)).half()
    report = traced(model, torch.tensor([[2000.0], [-2000.0]]).half())
    assert (report.origin.module, report.origin.cause, report.origin.tensor) == ("norm", "overflow", "running_var")


def test_without_backward_the_outputs_stand_for_the_loss():
    for function, expected in [(lambda x: x.masked_fill(LOWER, -math.inf), None), (torch.reciprocal, "reciprocal")]:
        model = Apply(function)
        with nantrace.trace(model) as report:
            model(torch.zeros(4, 4))
        assert (report.origin and report.origin.op) == expected


def test_says_which_outputs_failed_and_that_the_norm_is_innocent():
    def heads(self, x):
        return x, self.norm(self.conv(x))

    model = Apply(heads, conv=linear(3e4), norm=nn.BatchNorm1d(4))
    text = verdict(traced(model, torch.ones(2, 4), autocast=True, loss=lambda ys: sum(y.sum() for y in ys)))
    assert "1 of the 2 outputs" in text and "The next layer, norm, only passed it on" in text


def test_a_write_that_bypasses_the_dispatcher_is_not_blamed_on_the_next_op():
    def kernel(x):
        out = torch.empty_like(x)
        out.numpy()[:] = math.nan
        return x * out

    assert blamed(traced(*around(kernel))) == ("forward", "suspect", None, "unknown")


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: (y - LOWER.float().log())[LOWER].abs().sum(),
        lambda y: torch.stack([torch.zeros(4, 4) / 0, y])[1].sum(),
        lambda y: (y + torch.zeros(4, 4).masked_fill(LOWER, -math.inf).softmax(1))[:3].sum(1).sum(),
    ],
)
def test_a_discarded_nan_in_the_same_tensor_is_not_blamed(loss):
    def forward(self, x):
        return self.grow(self.layer(x))

    for factor, expected in [(1, None), (100, ("forward", "grow", "exp", "overflow"))]:
        model = Apply(forward, layer=linear(1.0), grow=Apply(lambda x, factor=factor: (x * factor).exp()))
        assert blamed(traced(model, torch.ones(4, 4) / 4, loss=loss)) == expected


@pytest.mark.parametrize("harmless", [lambda x: (x * 0).log(), lambda x: x * 0 / 0])
def test_an_earlier_discarded_nan_in_the_same_tensor_is_not_blamed(harmless):
    def mix(x):
        junk = torch.where(LOWER, 0.0, harmless(x.detach()))
        return (junk + (x * 1e30 * 1e30)).masked_fill(~LOWER, 0)

    assert blamed(traced(*around(mix))) == ("forward", "suspect", "mul", "overflow")


def test_corrupted_running_statistics_are_not_blamed_in_training():
    model = chain(first=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), root=Apply(lambda x: x + (x * 0).sqrt()))
    model.norm.running_var.fill_(math.nan)
    assert blamed(traced(model, torch.randn(3, 4))) == ("backward", "root", "sqrt", "division_by_zero")


def test_an_observer_that_starts_at_infinity_is_not_blamed_for_an_overflow():
    observer = torch.ao.quantization.FusedMovingAvgObsFakeQuantize()
    model = chain(first=linear(1.0), grow=Apply(lambda x: x * 1e30 * 1e30), observer=observer, last=linear(1.0))
    assert traced(model, torch.ones(2, 4)).origin.module == "grow"


def test_a_value_keeps_its_origin_through_python_and_back():
    model = chain(
        grow=Apply(lambda x: (x * 100).exp()), detour=Apply(lambda x: torch.tensor(x.tolist())), last=linear(1.0)
    )
    assert blamed(traced(model, torch.tensor([[0.0, 0.5, 1.0, 0.0]]))) == ("forward", "grow", "exp", "overflow")


def test_memory_that_was_never_filled_is_named_where_it_was_allocated(either_way):
    model = linear(1.0)
    with nantrace.trace(model) as report:
        cache = torch.empty(3, 4)
        line = sys._getframe().f_lineno - 1
        np.ctypeslib.as_array((np.ctypeslib.ctypes.c_float * 12).from_address(cache.data_ptr()))[:] = math.nan
        cache[:2] = model(ONES)[:2]
        (cache * torch.tensor([[1.0], [1.0], [0.0]])).sum().backward()
    assert report.origin.line == line and "Allocate it with zeros" in verdict(report)
