"""`find_fix` and `compare` on a function that returns outputs, and no loss."""

import pytest
import torch
from helpers import Apply, chain, half_autocast, linear
from torch import nn

import nantrace

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


def serving(model, then=lambda output: output, autocast=half_autocast):
    def serve():
        with torch.no_grad(), autocast():
            return then(model(X))

    return serve


def overflowing(first):
    torch.manual_seed(0)
    up = nn.Linear(4, 8)
    nn.init.normal_(up.weight, std=3000)
    return chain(first=first, up=up, norm=nn.LayerNorm(8), head=nn.Linear(8, 5))


@pytest.mark.parametrize("then", [lambda output: output, lambda output: {"embeddings": [output]}])
def test_a_fix_is_judged_against_the_outputs_in_fp32(then):
    model = overflowing(linear(30.0))
    fix = nantrace.find_fix(serving(model, then), model)
    assert (fix.fp32_modules, fix.loss_scale, fix.verified) == (["up"], None, True) and "differ from fp32 by" in str(
        fix
    )


def test_tokens_that_are_finite_but_garbled():
    model = overflowing(linear(30.0))
    generate = serving(model, lambda logits: logits.argmax(-1))
    fix = nantrace.find_fix(generate, model)
    assert (fix.fp32_modules, fix.verified) == (["up"], True)
    with nantrace.keep_fp32(model, fix.fp32_modules):
        assert torch.equal(generate(), model(X).argmax(-1))


def test_a_quantised_weight_is_left_as_it_is():
    packed = Apply(lambda self, x: x @ self.codes.to(x.dtype), codes=nn.Parameter(torch.eye(4).char() * 30, False))
    model = overflowing(packed)
    assert nantrace.find_fix(serving(model), model).fp32_modules == ["up"] and packed.codes.dtype is torch.int8


@pytest.mark.parametrize(("offset", "found"), [(0.0, ("healthy", None)), (300.0, ("imprecise", "head"))])
def test_compare_judges_the_outputs(offset, found):
    torch.manual_seed(0)
    model = chain(body=nn.Linear(4, 8), head=nn.Linear(8, 5), centred=Apply(lambda x: x.float().softmax(-1)))
    model.head.bias.data += offset
    report = nantrace.compare(serving(model, autocast=lambda: torch.autocast("cpu", torch.bfloat16)), model)
    assert (report.status, report.origin and report.origin.module) == found
