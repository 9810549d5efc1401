"""`find_fix` and `keep_fp32`."""

import copy
import pickle
import random

import pytest
import torch
from helpers import Apply, assert_identical, chain, half_autocast, linear, state_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import nantrace

ONES = torch.ones(2, 4)


def loss_of(model, x=ONES, autocast=True):
    def compute_loss():
        compute_loss.calls += 1
        with half_autocast(autocast):
            return model(x).float().mean()

    compute_loss.calls = 0
    return compute_loss


def spike():
    """Its first layer makes 80,000 from ones, and its norm brings that back to about 1."""
    return chain(up=linear(2e4), norm=Apply(lambda x: x / x.abs().amax()))


def test_finds_every_module_that_needs_fp32_and_the_printed_lines_work():
    model = chain(a=spike(), calm=linear(0.25), b=spike(), head=linear(0.25))
    compute_loss = loss_of(model)
    fix = nantrace.find_fix(compute_loss, model)
    assert (fix.fp32_modules, fix.verified, fix.fails_in_fp32) == (["a.up", "b.up"], True, False)
    assert "Loss 1, against 1 in fp32" in str(fix) and compute_loss().isnan()
    pasted = {"nantrace": nantrace, "torch": torch, "model": model}
    exec(str(fix), pasted)
    pasted["scaler"].scale(compute_loss()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_many_overflowing_layers_take_a_handful_of_reruns():
    model = nn.Sequential(*(spike() for _ in range(30)))
    compute_loss = loss_of(model)
    assert nantrace.find_fix(compute_loss, model).fp32_modules == [f"{index}.up" for index in range(30)]
    assert compute_loss.calls <= 9


def test_the_largest_safe_scale_lies_behind_the_first_overflow():
    model = chain(first=linear(1e-3), second=linear(10.0), last=linear(10.0))
    fix = nantrace.find_fix(loss_of(model), model, scaler=torch.amp.GradScaler("cpu"))
    assert (fix.fp32_modules, fix.loss_scale, fix.verified) == ([], 128, True)  # 400 times the scale reaches a weight


def test_a_zero_that_was_rounded_earlier_is_cured_where_it_was_made():
    model = chain(calm=linear(0.25), logit=linear(-5.0), squash=Apply(torch.sigmoid), log=Apply(torch.log))
    assert nantrace.find_fix(loss_of(model), model).fp32_modules == ["squash"]


def test_a_half_model_is_widened_until_the_values_fit():
    model = chain(calm=linear(0.25), up=linear(2e4), down=linear(1e-4), head=linear(0.25)).half()
    fix = nantrace.find_fix(loss_of(model, ONES.half(), autocast=False), model)
    assert (fix.fp32_modules, fix.verified) == (["up", "down"], True)


def test_an_absorbed_overflow_is_something_to_fix():
    model = chain(up=linear(2e4), guard=Apply(torch.nan_to_num)).half()
    assert nantrace.find_fix(loss_of(model, ONES.half(), autocast=False), model).fp32_modules == ["up"]


def test_a_bug_fails_in_fp32_too():
    model = chain(layer=linear(-1.0), root=Apply(torch.sqrt))
    fix = nantrace.find_fix(loss_of(model), model)
    assert (fix.fp32_modules, fix.loss_scale, fix.fails_in_fp32, fix.verified) == ([], None, True, False)
    assert "root" in str(fix)


def test_no_fix_is_claimed_for_a_cast_in_the_users_own_code():
    model = chain(layer=linear(2e4))
    fix = nantrace.find_fix(lambda: model(ONES).half().float().sum(), model)
    assert not fix.verified


def test_everything_is_left_as_it_was(capsys, monkeypatch):
    monkeypatch.setattr("nantrace._rerun.trial.QUIET_SECONDS", 0.0)
    table, criterion = nn.Embedding(4, 4, max_norm=0.1), nn.Linear(4, 1)
    model = chain(table=table, norm=nn.BatchNorm1d(4), drop=nn.Dropout(0.2), spike=spike())
    model.spike.up.weight.grad = gradient = torch.ones(4, 4)
    model.counter, scaler = 0, torch.amp.GradScaler("cpu")

    def compute_loss():
        model.counter += 1
        with half_autocast():
            return criterion(model(torch.arange(4)) * random.uniform(1, 2)).float().mean()

    before = state_of(model), random.getstate(), scaler.state_dict()
    assert nantrace.find_fix(compute_loss, model, scaler=scaler).verified
    assert_identical(state_of(model), before[0])
    assert (random.getstate(), scaler.state_dict(), model.counter) == (*before[1:], 0)
    assert model.spike.up.weight.grad is gradient and criterion.weight.grad is None
    assert not any("forward" in vars(module) for module in model.modules())
    assert "rerun 1 (all in fp32)" in capsys.readouterr().err


def test_bad_arguments():
    model = chain(layer=linear(1.0))
    with pytest.raises(TypeError, match="lambda"):
        nantrace.find_fix(model(ONES).sum(), model)
    with pytest.raises(TypeError, match="returned a NoneType"):
        nantrace.find_fix(lambda: print(model(ONES)), model)
    with pytest.raises(ValueError, match="never called the model"):
        nantrace.find_fix(lambda: ONES.sum(), model)
    with pytest.raises(ValueError, match="Did you mean 'layer'"):
        nantrace.keep_fp32(model, ["layer", "layr"])
    assert "forward" not in vars(model.layer)


@pytest.mark.parametrize("half", [False, True])
def test_keep_fp32_and_its_removal(half):
    model = chain(up=linear(2e4), norm=nn.BatchNorm1d(4)).to(torch.float16 if half else torch.float32)
    x, weight, keys = ONES.to(model.up.weight.dtype), model.up.weight, list(model.state_dict())
    first, second = nantrace.keep_fp32(model, "up"), nantrace.keep_fp32(model, ["up", "norm"])
    with half_autocast(not half):
        for version in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_identical(version.up(x), torch.full((2, 4), 8e4))
        model(x).sum().backward()
    assert model.up.weight is weight and weight.grad.dtype == weight.dtype == x.dtype
    for handle in (first, second, first):
        handle.remove()
    with half_autocast(not half):
        assert model.up(x).isinf().all()
    assert list(model.state_dict()) == keys and model.norm.running_mean.dtype == x.dtype
    assert model.norm.running_mean[0] == 8000 and not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    "consume",
    [
        lambda m, y, x: m.linear(y),
        lambda m, y, x: m.norm(y),
        lambda m, y, x: m.rnn(y)[0],
        lambda m, y, x: m.attention(y, x, x)[0],
        lambda m, y, x: y @ x.T,
        lambda m, y, x: x.clone().index_add_(0, torch.arange(2), y),
        lambda m, y, x: checkpoint(lambda x: m.linear(m.kept(x)), x, use_reentrant=False) + y.half(),
    ],
)
def test_half_consumers_accept_fp32_outputs(consume):
    parts = {
        "linear": linear(1.0),
        "norm": nn.LayerNorm(4),
        "rnn": nn.GRU(4, 4),
        "attention": nn.MultiheadAttention(4, 2),
    }
    model = Apply(lambda m, x: consume(m, m.kept(x), x), kept=nn.Linear(4, 4), **parts).half()
    expected = model(ONES.half())
    with nantrace.keep_fp32(model, ["kept"]):
        actual = model(ONES.half())
        actual.sum().backward()
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02)


def test_norms_that_hide_their_overflow_are_chosen_over_the_layers_that_feed_them():
    blocks = [chain(up=linear(100.0), norm=Apply(lambda x: x * x.pow(2).mean().rsqrt())) for _ in range(12)]
    model = nn.Sequential(*blocks).half()
    compute_loss = loss_of(model, ONES.half(), autocast=False)
    assert nantrace.find_fix(compute_loss, model).fp32_modules == [f"{index}.norm" for index in range(12)]
    assert compute_loss.calls <= 10


def test_a_half_weights_gradient_that_needs_a_scale_below_one():
    model = chain(layer=linear(1e-3)).half()
    fix = nantrace.find_fix(lambda: model(ONES.half() * 100).float().sum() * 1000, model)
    assert (fix.fp32_modules, fix.loss_scale, fix.fails_in_fp32, fix.verified) == ([], 0.25, False, True)


@pytest.mark.parametrize("halved", ["whole", "part"])
def test_keep_fp32_holds_when_the_model_is_halved_afterwards(halved):
    model = chain(body=chain(up=linear(1.0), norm=nn.BatchNorm1d(4), head=linear(1.0))).eval()
    model.body.norm.running_var.fill_(1e10)
    with nantrace.keep_fp32(model, ["body.up", "body.norm"]):
        (model if halved == "whole" else model.body).half()
        assert model(torch.ones(3, 4).half() * 3e4)[0, 0].item() == pytest.approx(4.8, rel=1e-2)
    assert all(
        vars(module).keys() == vars(type(module)(*[4] * n)).keys() for module, n in [(model.body.norm, 1), (model, 0)]
    )


def test_a_replica_of_a_kept_module_uses_its_own_weights():
    model = chain(layer=linear(1.0))
    nantrace.keep_fp32(model, ["layer"])
    replica = model.layer._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(4, 4), None
    with torch.autocast("cpu"):
        assert_identical(replica(torch.ones(3, 4)), torch.zeros(3, 4))
