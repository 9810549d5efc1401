"""Ranges, risk and the graph."""

import math

import pytest
import torch
from helpers import Apply, chain, linear, traced, verdict
from torch import nn

import nantrace

both_modes = pytest.mark.parametrize("ops", [True, False])
ONES = torch.ones(2, 4)


def ends(*tensors):
    return min(t.min().item() for t in tensors), max(t.max().item() for t in tensors)


@both_modes
@pytest.mark.usefixtures("either_way")
def test_ranges_cover_every_call_and_survive_in_place_changes_to_a_view(ops):
    model = Apply(
        lambda self, x: self.act(self.layer(self.act(self.layer(x)))), layer=nn.Linear(4, 4), act=nn.ReLU(True)
    )
    x = torch.randn(2, 3, 4)
    first = model.layer(x)
    second = model.layer(first.relu())
    gradients = torch.autograd.grad(second.relu().square().sum() * 8, [first, second, *model.parameters()])
    report = traced(model, x, loss=lambda y: y.square().sum(), scale=8.0, ops=ops)
    layer = report.layers["layer"]
    assert list(report.layers) == ["", "layer", "act"] and layer.calls == 2
    assert layer.activation == nantrace.Range(*ends(first, second), 0, 0, "float32")
    assert (layer.gradient.min, layer.gradient.max) == ends(*gradients[:2])
    assert (layer.parameter_gradient.min, layer.parameter_gradient.max) == ends(*gradients[2:])
    assert (report.layers["act"].activation.min, report.layers["act"].activation.max) == ends(
        first.relu(), second.relu()
    )
    assert report.layers[""].parameter_gradient is None


@both_modes
def test_a_range_counts_what_is_not_finite_and_spans_the_rest(ops):
    model = Apply(lambda x: {"a": x, "b": [x.new_tensor([-7.0]), torch.tensor([99])], "c": x[:0]})
    with nantrace.trace(model, ops=ops) as report:
        model(torch.tensor([1.0, math.nan, math.inf, -math.inf, 3.0]))
    assert report.layers[""].activation == nantrace.Range(-7.0, 3.0, 1, 2, "float32")


@both_modes
@pytest.mark.parametrize(
    ("peak", "dtype", "risk"),
    [
        (16000, torch.float16, "ok"),
        (17000, torch.float16, "near"),
        (66000, torch.float16, "over"),
        (66000, torch.bfloat16, "ok"),
        (500, torch.float8_e4m3fn, "over"),
        (500, torch.float8_e5m2, "ok"),
    ],
)
def test_risk_is_measured_against_the_format(peak, dtype, risk, ops):
    report = traced(chain(layer=linear(peak / 4)), torch.ones(1, 4), dtype=dtype, ops=ops)
    assert (report.status, report.layers["layer"].risk) == ("healthy", risk)


@pytest.mark.parametrize(
    ("function", "risk"),
    [
        (lambda x: x * x.pow(2).mean().rsqrt(), "ok"),  # CUDA autocast keeps pow in fp32
        (lambda x: (x / 20).exp(), "ok"),
        (lambda x: x * (x * x).mean().rsqrt(), "over"),
        (lambda x: (x @ x.T).softmax(-1), "over"),
        (lambda x: (x / 20).exp() @ torch.zeros(4, 4), "over"),  # the operand is cast down
        (lambda x: x.masked_fill(x > 0, torch.finfo(x.dtype).min), "ok"),
        (lambda x: x + (1 - torch.eye(4)) * -1e9, "ok"),
    ],
)
@pytest.mark.usefixtures("either_way")
def test_prediction_looks_inside_a_layer_and_allows_for_autocast_and_masks(function, risk):
    report = traced(chain(first=linear(100.0), inner=Apply(function)), torch.ones(4, 4))
    assert report.layers["inner"].risk == risk


def branches(self, x, memory):
    x = self.stem(x)
    kept = self.flatten(x)
    self.unused(memory)
    x = x + self.residual(x).tanh()
    joined = torch.cat([self.left(x), self.memory(memory)], 1)
    return self.head(joined) + self.side(kept)


@both_modes
def test_edges_follow_the_data_not_the_call_order(ops):
    parts = {name: linear(0.1) for name in ("stem", "unused", "residual", "left", "memory", "side")}
    model = Apply(branches, **parts, head=linear(0.1, 8), flatten=Apply(lambda x: x.view(-1, 4)), never=linear(0.1))
    graph = traced(model, torch.ones(2, 4), torch.ones(2, 4), ops=ops).graph
    assert set(graph) == {"", *parts, "head", "flatten"}
    assert set(graph.edges) == {
        ("stem", "flatten"),
        ("flatten", "side"),
        ("stem", "residual"),
        ("stem", "left"),
        ("residual", "left"),
        ("left", "head"),
        ("memory", "head"),
    }


@both_modes
def test_modules_that_hand_on_their_input_are_steps_in_the_chain(ops):
    model = nn.Sequential(linear(1.0), nn.Identity(), nn.ReLU(True), nn.Dropout().eval(), linear(1.0))
    assert set(traced(model, torch.ones(2, 4), ops=ops).graph.edges) == {(str(i), str(i + 1)) for i in range(4)}


def test_edges_pass_through_slice_writes_integers_and_no_grad():
    def forward(self, x):
        buffer = torch.zeros(2, 4)
        with torch.no_grad():
            buffer[0] = self.a(x)
        buffer[1] = self.b(x)
        return self.table(self.c(buffer).argmax(-1))

    model = Apply(forward, a=linear(1.0), b=linear(1.0), c=linear(1.0), table=nn.Embedding(4, 2))
    assert set(traced(model, torch.ones(4)).graph.edges) == {("a", "c"), ("b", "c"), ("c", "table")}


@both_modes
def test_a_dict_of_models_is_the_root(ops):
    models = {"generator": chain(fc=linear(1.0)), "critic": Apply(lambda x: (-x).log())}
    with nantrace.trace(models, ops=ops) as report:
        models["critic"](models["generator"](torch.ones(1, 4))).sum().backward()
    assert list(report.graph.edges) == [("generator.fc", "critic")]
    assert report.origin.module == "critic"


def test_the_verdict_accounts_for_every_layer_that_would_not_fit():
    text = verdict(traced(chain(big=linear(1e5), same=torch.nn.ReLU(), small=linear(1e-5)), torch.ones(2, 4)))
    assert "3 layers would not fit" in text and "big (400,000). The same value passes through 2 more layers." in text


@pytest.mark.parametrize(("value", "risk"), [(16375, "ok"), (16376, "near"), (65504, "near"), (65505, "over")])
def test_the_risks_meet_at_the_limit_and_at_a_quarter_of_it(value, risk):
    assert traced(chain(layer=linear(value, inputs=1)), torch.ones(1)).layers["layer"].risk == risk


def test_a_layer_that_ran_in_two_dtypes_has_the_narrower():
    model = Apply(lambda m, x: m.layer(x) + m.layer(x.half()) + m.layer(x), layer=nn.Tanh())
    assert traced(model, ONES.clone().requires_grad_()).layers["layer"].activation.dtype == "float16"
