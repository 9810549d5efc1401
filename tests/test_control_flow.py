"""Torch's control-flow operators and flex attention inside a trace."""

import pytest
import torch
from helpers import assert_identical
from torch import cond, nn
from torch._higher_order_ops import scan
from torch.nn.attention.flex_attention import flex_attention

import nantrace

SCAN_HAS_GRADIENTS = pytest.mark.skipif(torch.__version__ < "2.10", reason="scan has no backward pass")
ONES = torch.ones(3, 4)


@pytest.mark.filterwarnings("ignore:nantrace runs compiled code")
@pytest.mark.parametrize("flow", ["cond", pytest.param("scan", marks=SCAN_HAS_GRADIENTS)])
def test_control_flow_operators_give_the_same_gradients(flow):
    model = nn.Linear(4, 4)

    def step():
        model.zero_grad()
        if flow == "cond":
            out = cond(ONES.sum() > 0, lambda x: model(x).sin(), lambda x: model(x).cos(), (ONES,))
        else:
            out = scan(lambda total, row: (total + row, total * model(row)), torch.zeros(4), ONES)[1]
        out.sum().backward()
        return model.weight.grad

    expected = step()
    with nantrace.trace(model):
        assert_identical(step(), expected)


@pytest.mark.filterwarnings("ignore:nantrace runs compiled code")
@SCAN_HAS_GRADIENTS
def test_a_nan_that_is_born_in_a_scan_is_followed_through_its_backward_pass():
    model = nn.Linear(4, 4)
    with nantrace.trace(model) as report:
        _, rows = scan(lambda total, row: (total + row, (-row).log() * model(row)), torch.zeros(4), ONES)
        rows.sum().backward()
    assert (report.origin.phase, report.origin.op, report.origin.file) == ("forward", "scan", __file__)
    assert "could not examine" not in str(report)


@pytest.mark.filterwarnings("ignore")
def test_a_bias_that_flex_attention_closes_over_keeps_its_gradient():
    model, heads = nn.Linear(4, 8), torch.randn(1, 1, 8, 16)

    def step():
        bias = model(ONES[0])
        scores = flex_attention(heads, heads, heads, lambda score, batch, head, query, key: score / 9 + bias[key])
        return torch.autograd.grad(scores.square().sum(), model.weight)

    expected = step()
    with nantrace.trace(model):
        assert_identical(step(), expected)
