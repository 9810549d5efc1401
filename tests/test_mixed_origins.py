"""The origin of a NaN in a tensor that holds non-finite values from several places."""

import pytest
import torch
from helpers import Apply, blamed, chain, linear, verdict

import nantrace

ONES = torch.ones(3, 4)


@pytest.mark.parametrize("steps", [1, 30, 600])
@pytest.mark.parametrize("trains", [False, True])
def test_padding_that_is_dropped_is_never_blamed(steps, trains, either_way):
    model, present = linear(1.0), torch.tensor([[1.0], [1.0], [0.0]])
    with nantrace.trace(model) as report, torch.set_grad_enabled(trains):
        error = model(ONES) - present / present
        for _ in range(steps):
            error = error + 0.1
        loss = (error + torch.tensor([[-1.0], [1.0], [1.0]]).sqrt())[:2].mean()
        loss.backward() if trains else loss.item()
    assert blamed(report) == ("forward", None, "sqrt", "domain")


def test_padding_is_not_blamed_for_a_nan_that_has_come_a_long_way(either_way):
    model = chain(root=Apply(torch.sqrt), **{f"layer{n}": linear(0.25) for n in range(40)})
    with nantrace.trace(model) as report:
        target = torch.tensor([[1.0], [1.0], [-1.0]]).log()
        (model(ONES * torch.tensor([[-1.0], [1.0], [1.0]])) - target)[:2].sum().backward()
    assert blamed(report) == ("forward", "root", "sqrt", "domain")


def sliced_from_many_nans(count):
    model = linear(1.0, outputs=count + 1)
    with nantrace.trace(model) as report:
        others = [(1 - 2 * torch.eye(count + 1)[at]).log() for at in range(count - 1)]
        kept = (1 - 2 * torch.eye(count + 1)[count - 1]).sqrt()
        (model(ONES) + torch.stack([*others, kept]).sum(0))[:, count - 1 :].sum().backward()
    return report


def test_of_many_unrelated_nans_the_one_that_a_slice_keeps_is_named():
    assert blamed(sliced_from_many_nans(9)) == ("forward", None, "sqrt", "domain")


def test_origins_that_cannot_be_told_apart_get_no_blame():
    report = sliced_from_many_nans(30)
    assert blamed(report) == ("forward", None, None, "unknown") and "one of several places" in verdict(report)
