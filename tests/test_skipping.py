"""`watch(on_failure="skip")`: a bad step is dropped, and the run continues."""

import pytest
import torch
from helpers import assert_identical, state_of
from test_watch import FAULT, batches, found, network, train

import nantrace


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scale", [None, 64.0])
def test_a_skipped_step_is_as_if_its_batch_had_never_come(scale, fused):
    def run(data, **options):
        model = network()
        model.drop.p = 0.0
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        train(model, data, scale, optimizer=optimizer, **options)
        return state_of(model, *(value for state in optimizer.state.values() for value in state.values()))

    good = [x for step, x in enumerate(batches(60)) if step % 3]
    assert_identical(run(batches(60, bad=range(0, 60, 3)), on_failure="skip"), run(good, watched=False))


def test_skipping_gives_up():
    model, data = network(), batches(40, bad=range(3, 40))
    with pytest.raises(nantrace.NonFiniteError):
        train(model, data, on_failure="skip")
    assert len(list(data)) == 40 - 3 - 32 and all(t.isfinite().all() for t in model.state_dict().values())


def test_a_skip_puts_back_the_buffers_of_a_model_that_is_never_called():
    model = network()
    model.register_buffer("centre", torch.zeros(()))

    def training_step(x):
        out = model.a(model.log(x))
        model.centre.lerp_(out.detach().mean(), 0.5)
        return (out - model.centre.clone()).square().mean()

    watched = train(model, batches(9, bad=[2]), function=training_step, on_failure="skip")
    assert found(watched) == [(2, FAULT)] and model.centre.isfinite()
