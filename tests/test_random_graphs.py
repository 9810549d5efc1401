"""Seeded random models with harmless infinities in them, and a fault planted at a random place and phase."""

import math
import random

import pytest
import torch
from helpers import Apply, assert_identical, state_of
from torch import nn

import nantrace

EYE = torch.eye(4, dtype=torch.bool)
HARMLESS = [
    torch.tanh,
    lambda x: x.masked_fill(EYE, -math.inf).softmax(-1),
    lambda x: x + (x.detach() * 0).log().clamp(min=-1),
    lambda x: x + torch.where(x > 0, x.detach().sqrt(), 0.0),
    lambda x: x.clone().relu_(),
    lambda x: x.T.contiguous().sin(),
]
JOINS = [lambda xs: sum(xs), lambda xs: torch.stack(xs).mean(0), lambda xs: torch.cat(xs, 1).view(4, -1, 4).sum(1)]
FAULTS = {
    "overflow": (lambda x: (x.abs() + 100).exp(), ("forward", "exp", "overflow")),
    "pole": (lambda x: x / (x * 0), ("forward", "div", "division_by_zero")),
    "domain": (lambda x: (-1 - x.abs()).log(), ("forward", "log", "domain")),
    "slope": (lambda x: x + (x - x.detach()).sqrt(), ("backward", "sqrt", "division_by_zero")),
}


def build(seed, fault):
    """The model, its true edges, and the origin to expect."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    count = choose.randint(3, 9)
    feeds = [choose.sample(range(node), min(node, choose.randint(1, 3))) for node in range(count)]
    joins, place = [choose.choice(JOINS) for _ in range(count)], choose.randrange(count)
    after = [choose.choice(HARMLESS) for _ in range(count)]
    if fault in FAULTS:
        after[place] = FAULTS[fault][0]
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), Apply(function)) for function in after)

    def forward(self, x):
        outputs = []
        for block, feed, join in zip(self.blocks, feeds, joins):
            outputs.append(block(join([outputs[node] for node in feed]) if feed else x))
        return sum(output.square().mean() for output in outputs)

    if fault == "parameter":
        blocks[place][0].bias.data[1] = math.nan
    edges = {(f"blocks.{a}.1", f"blocks.{b}.0") for b in range(count) for a in feeds[b]}
    edges |= {(f"blocks.{node}.0", f"blocks.{node}.1") for node in range(count)}
    expected = {
        **{name: (phase, f"blocks.{place}.1", op, cause) for name, (_, (phase, op, cause)) in FAULTS.items()},
        "parameter": ("parameter", f"blocks.{place}.0", None, "already_non_finite"),
        "input": ("input", "", None, "already_non_finite"),
        "optimizer": ("optimizer", f"blocks.{place}.0", "add_", "hyperparameter"),
    }.get(fault)
    model = Apply(forward, blocks=blocks)
    groups = [
        {"params": b.parameters(), "lr": math.inf if (fault, i) == ("optimizer", place) else 0.1}
        for i, b in enumerate(blocks)
    ]
    x = torch.randn(4, 4)
    x[2, 1] = math.nan if fault == "input" else 0.0
    return model, torch.optim.SGD(groups), x, edges, expected


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("ops", [True, False])
@pytest.mark.parametrize("fault", [None, *FAULTS, "parameter", "input", "optimizer"])
def test_a_planted_fault_is_found_and_none_is_invented(fault, ops):
    for seed in range(15):
        plain, optimizer, x, _, _ = build(seed, fault)
        plain(x).backward()
        optimizer.step()
        model, optimizer, x, edges, expected = build(seed, fault)
        with nantrace.trace(model, ops=ops) as report:
            model(x).backward()
            optimizer.step()
        assert_identical(state_of(model), state_of(plain))
        assert set(report.graph.edges) == edges, seed
        origin, fields = report.origin, 4 if ops else 2
        assert (origin and (origin.phase, origin.module, origin.op, origin.cause)[:fields]) == (
            expected and expected[:fields]
        ), seed
