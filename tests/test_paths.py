"""Seeded random programs get the same report by every path: shortcut, general, batched and on a device."""

import dataclasses
import math
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, assert_identical, blamed, chain, state_of, traced, verdict
from torch import nn

import nantrace
from nantrace._capture.per_op.shortcut import Shortcut

SEEDS = range(80)


def eye(x):
    return torch.eye(4, dtype=torch.bool, device=x.device)


def write_a_row(x, y):
    x = x.clone()
    x[1] = y[2]
    return x


CALM = [
    lambda x, y: x + y,
    lambda x, y: x * y,
    lambda x, y: torch.sub(x, y, alpha=3),
    lambda x, y: x @ y,
    lambda x, y: torch.bmm(x[None], y[None])[0],
    lambda x, y: x.relu(),
    lambda x, y: F.silu(x) / 4,
    lambda x, y: x.pow(2) - y.mean(),
    lambda x, y: x + y.sum(0),
    lambda x, y: torch.cat([x[:, 2:], -y[:, :2]], 1),
    lambda x, y: (x * 1).add_(y).relu_(),
    lambda x, y: x.T.sin(),
    lambda x, y: torch.lerp(x, y, 0.25),
    lambda x, y: x.masked_fill(eye(x), -math.inf).softmax(-1),
    lambda x, y: (x + eye(x) * -1e9).softmax(-1),
    lambda x, y: x + (y.detach() * 0).log().clamp(min=-1),
    lambda x, y: x.half().float(),
    lambda x, y: (x * 2e4).bfloat16().float() / 2e4,
    lambda x, y: F.layer_norm(x, (4,)),
    write_a_row,
]
RISKY = [
    lambda x, y: x * 300,
    lambda x, y: (x * 9e3 + y * 9e3) / 9e3,
    lambda x, y: (x * 1e19) * (y * 1e19) * 1e-36,
    lambda x, y: (x * 3e37).sum(0) * 1e-37 + y,
    lambda x, y: (x * 40).exp().tanh(),
    lambda x, y: (x * 1e5).half().float().nan_to_num(0, 1, -1),
    lambda x, y: x.sqrt(),
    lambda x, y: (x * 1e20).mul_(y * 1e20),
    lambda x, y: x / y.relu(),
    lambda x, y: (x - x.detach()).abs().sqrt() + y,
]


def run(seed, device="cpu"):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    count = choose.randint(3, 8)
    pick = [[choose.choice(RISKY if choose.random() < 0.15 else CALM) for _ in range(2)] for _ in range(count)]
    feeds = [(node, choose.randint(0, node)) for node in range(count)]
    blocks = nn.ModuleList(
        Apply(lambda m, x, y, f=f, g=g: g(f(m.layer(x), y), x), layer=nn.Linear(4, 4)) for f, g in pick
    )

    def forward(self, x):
        values = [x]
        for block, feed in zip(self.blocks, feeds):
            values.append(block(*(values[at] for at in feed)))
        return values[-1].square().mean()

    model, x = Apply(forward, blocks=blocks).to(device), torch.randn(4, 4).to(device)
    optimizer = choose.choice([torch.optim.SGD, torch.optim.Adam])(model.parameters(), foreach=choose.random() < 0.5)
    with nantrace.trace(model) as report:
        (model(x) * 64).backward()
        optimizer.step()
    return report, state_of(model)


def facts(report):
    origin, text = report.origin, verdict(report)
    if origin and origin.phase == "optimizer":  # a device keeps no copy of what an fp32 update overwrites
        origin, text = dataclasses.replace(origin, magnitude=None), text.partition(" why ")[0]
    origin = origin and dataclasses.astuple(origin)[:-1]
    ranges = {name: dataclasses.astuple(layer) for name, layer in report.layers.items()}
    return report.status, origin, ranges, report.warnings, report.max_loss_scale, set(report.graph.edges), text


@pytest.mark.parametrize("path", ["general", "batched"])
def test_every_path_on_a_cpu_gives_the_shortcuts_report(path, monkeypatch):
    expected = [run(seed) for seed in SEEDS]
    assert 20 < sum(report.status == "healthy" for report, _ in expected) < len(SEEDS) - 20
    assert {"near", "over"} <= {layer.risk for report, _ in expected for layer in report.layers.values()}
    if path == "general":
        monkeypatch.setattr("nantrace._capture.per_op.shortcut.Shortcut.run", lambda *call: None)
    else:
        monkeypatch.setattr("nantrace._measure.meter.DEFER_ON_CPU", True)
    for seed, (report, state) in zip(SEEDS, expected):
        again, same = run(seed)
        assert_identical(same, state)
        assert facts(again) == facts(report), seed


def test_the_shortcut_takes_most_of_a_calm_steps_ops(monkeypatch):
    """Or the test above would compare the general path with itself."""
    taken, original = [], Shortcut.run

    def spy(*call):
        result = original(*call)
        taken.append(result is not None)
        return result

    monkeypatch.setattr(Shortcut, "run", spy)
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(4, 4), nn.ReLU())))
    with nantrace.trace(model):
        model(torch.randn(4, 4)).square().mean().backward()
    assert sum(taken) > len(taken) / 2 > 16


@pytest.mark.cuda
def test_a_device_gives_the_cpus_report():
    """A GPU rounds differently, so the figures may differ there, but no conclusion."""

    def conclusions(report):
        origin = report.origin and dataclasses.replace(report.origin, magnitude=None)
        return report.status, origin, {name: layer.risk for name, layer in report.layers.items()}

    same = facts if torch.cuda.get_device_name() == "stand-in" else conclusions
    for seed in SEEDS:
        assert same(run(seed, "cuda")[0]) == same(run(seed)[0]), seed


KEEPING_NANS = [
    lambda x, y: x + y,
    lambda x, y: -x * y / 3,
    lambda x, y: x @ y,
    lambda x, y: y @ x.T,
    lambda x, y: F.silu(x) - y.mean(1, keepdim=True),
    lambda x, y: x[:, :0].sum(1) + y,
    lambda x, y: x[:, :0] @ x[:0] + y,
    lambda x, y: torch.cat([x[:1], y[1:]]),
    lambda x, y: x.pow(0) * y,
    lambda x, y: x[:, :2] @ y[:2],
    lambda x, y: x.clone().add_(y),
]


@pytest.mark.parametrize("seed", range(20))
def test_the_counts_of_a_nan_that_has_spread_are_exact(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)

    def branch(function):
        weight = nn.Parameter(torch.randn(4, 4))
        return Apply(lambda self, x: function(x, self.weight), weight=weight)

    def forward(self, x):
        x = self.trunk(x)
        return sum(each(x).square().sum() for each in self.branches)

    trunk = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(30)))
    branches = (nn.Sequential(*map(branch, choose.choices(KEEPING_NANS, k=3))) for _ in range(4))
    model, x = Apply(forward, trunk=trunk, branches=nn.ModuleList(branches)), torch.randn(4, 4)
    x[: choose.choice([1, 4]), 0] = math.nan
    with nantrace.trace(model) as report:
        model(x).backward()

    outputs = {}
    for name, module in model.named_modules():
        if "weight" in dict(module.named_parameters(recurse=False)):
            module.register_forward_hook(lambda _, args, output, name=name: outputs.update({name: output}))
    model.zero_grad()
    loss = model(x)
    for output in outputs.values():
        output.retain_grad()
    loss.backward()
    for name, output in outputs.items():
        layer, tensors = report.layers[name], (output, output.grad, model.get_submodule(name).weight.grad)
        counted = [each.nans for each in (layer.activation, layer.gradient, layer.parameter_gradient)]
        assert counted == [tensor.isnan().sum() for tensor in tensors], name


def test_a_sum_that_overflows_though_each_term_is_far_below_the_limit():
    model = chain(shift=Apply(lambda m, x: x + m.bias, bias=nn.Parameter(torch.zeros(1))))
    report = traced(model, torch.zeros(1000), loss=lambda output: (output * torch.full((1000,), 1e36)).sum())
    assert blamed(report) == ("backward", "shift", "add", "overflow")
    assert report.origin.magnitude == pytest.approx(1e39)
