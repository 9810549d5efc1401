"""`Origin.samples`: the right rows, or none. Every size is 4, so that no shape gives the answer away."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, chain, traced, verdict
from torch import nn

pytestmark = pytest.mark.usefixtures("either_way")
EYE = torch.eye(4)


def step_by_step(x):
    out = torch.zeros(4, 4, 4)
    for time in range(4):
        out[time] = x[:, time]
    return out


def samples_after(layout):
    """Sample 2 is large throughout, and only large values fail."""
    x = torch.ones(4, 4, 4)
    x[2] = 100
    model = chain(layout=Apply(layout), root=Apply(lambda y: (50 - y).sqrt()))
    origin = traced(model, x.requires_grad_()).origin
    assert origin.op == "sqrt"
    return origin.samples


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x,
        lambda x: x.flatten(0, 1) @ EYE,
        lambda x: x.transpose(0, 1).flatten(0, 1) @ EYE,
        lambda x: (x.transpose(0, 1).contiguous() @ EYE).permute(2, 0, 1) + 0,
        lambda x: (EYE @ x.flatten(0, 1).T).T,
        lambda x: x.permute(1, 2, 0).mean(0),
        lambda x: torch.stack(x.unbind(1)),
        lambda x: torch.cat([x[:, 1:], x[:, :1]], 1)[..., ::2],
        lambda x: F.conv1d(x, EYE[..., None]),
        lambda x: F.pad(x, (1, 1)).flip(2),
        lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3),
        lambda x: F.embedding(x[..., 0].long(), torch.arange(101.0, requires_grad=True)[:, None]),
        lambda x: x - x.mean(0) / 10,
        lambda x: x[:, None].expand(4, 4, 4, 4).reshape(16, 16),
        lambda x: torch.nn.GRU(4, 4)(x.transpose(0, 1))[0] * 0 + x.transpose(0, 1),
        step_by_step,
    ],
)
def test_rows_are_followed(layout):
    assert samples_after(layout) == (2,)


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x.flip(0),
        lambda x: x.roll(1, 0),
        lambda x: x[torch.tensor([2, 0, 1, 3])],
        lambda x: x[1:],
        lambda x: x.sort(0).values,
        lambda x: x + x.flip(0),
        lambda x: x + x.transpose(0, 1),
        lambda x: torch.cat([x[2:], x[:2]]),
        lambda x: F.pad(x, (0, 0, 0, 0, 1, -1)),
        lambda x: EYE.flip(0) @ x.flatten(1),
        lambda x: x + 100,
    ],
)
def test_rows_that_were_mixed_or_are_all_bad_are_not_named(layout):
    assert samples_after(layout) is None


def test_the_rows_of_a_bad_input_and_of_a_bad_slope():
    x = torch.ones(4, 4)
    x[1], x[3, 2] = 0, math.nan
    report = traced(chain(layer=nn.Linear(4, 4)), x)
    assert report.origin.samples == (3,) and "only in row 3 of the batch" in verdict(report)
    slope = traced(chain(layer=nn.Linear(4, 4, bias=False), norm=Apply(lambda y: y.square().sum(1).sqrt())), x[:3])
    assert (slope.origin.phase, slope.origin.samples) == ("backward", (1,))


def test_time_steps_are_not_taken_for_samples():
    x = torch.ones(5, 3, 4)
    x[4, 0] = math.nan
    assert traced(Apply(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(4, 4)), x).origin.samples is None
