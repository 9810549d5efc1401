"""What becomes of a watched run's bad step: skipping, alerts, and `replay` the next day."""

import collections
import dataclasses
import enum
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Apply, assert_identical, blamed, chain, half_autocast, linear, state_of, verdict
from test_watch import FAULT, batches, found, network, train
from torch import nn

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


def test_a_function_is_given_each_new_report_and_may_fail(caplog):
    seen = []
    train(network(), batches(9, bad=[2, 5]), 4.0, on_failure=lambda report: seen.append(report.step) or 1 / 0)
    assert seen == [2] and "ZeroDivisionError" in caplog.text


def test_a_bad_learning_rate_is_named_and_its_batch_saved(tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def data():
        for step, x in enumerate(batches(5)):
            optimizer.param_groups[0]["lr"] = math.nan if step == 2 else 0.1
            yield x

    watched = train(model, data(), optimizer=optimizer, directory=tmp_path, snapshot=True)
    assert found(watched) == [(2, ("optimizer", "a", None, "hyperparameter"))] and "lr = nan" in str(watched.reports[0])
    assert_identical(torch.load(tmp_path / "step-000002.batch.pt", weights_only=True)["args"][0], list(batches(3))[2])
    with pytest.raises(FileNotFoundError, match="trace the optimizer's step"):
        nantrace.replay(tmp_path / "step-000002.json", network(), print)


Pair = collections.namedtuple("Pair", "x weights")
Kind = enum.Enum("Kind", "TRAIN TEST")


@dataclasses.dataclass(frozen=True)
class Batch:
    pair: Pair
    kind: Kind
    extra: object


class Extra:
    def __init__(self):
        self.by_key = collections.UserDict({(1, 2): np.float32(1.5)})


def overflowing():
    model = chain(drop=nn.Dropout(0.1), stem=linear(1.0), norm=nn.BatchNorm1d(4))

    def compute_loss(batch):
        assert batch.kind is Kind.TRAIN and type(batch.pair.weights) is np.ndarray and type(batch.extra) is Extra
        return model(batch.pair.x * np.random.uniform(1, 1.1) * float(batch.extra.by_key[1, 2])).float().mean()

    return model, compute_loss


@pytest.fixture
def night(tmp_path):
    model, compute_loss = overflowing()
    watched = nantrace.watch(compute_loss, model, directory=tmp_path, snapshot=True)
    for size in (1.0, 2.0, 2e4):
        with half_autocast():
            loss = watched(Batch(Pair((torch.rand(6, 4) / 9 + 1) * size, np.ones(2)), Kind.TRAIN, Extra()))
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=1e-3).step()
    watched.close()
    return tmp_path / "step-000002.json", watched.reports[0]


def test_replay_runs_the_step_as_it_ran(night):
    path, report = night
    assert f"nantrace.replay({str(path)!r}, model, compute_loss)" in verdict(nantrace.load(path))
    model, compute_loss = overflowing()
    step, random = nantrace.replay(path, model.eval(), compute_loss), torch.get_rng_state()
    for _ in range(2):
        model.zero_grad()
        with nantrace.trace(model) as again:
            step().backward()
        assert (blamed(again), again.origin.magnitude) == (blamed(report), report.origin.magnitude)
    assert_identical(torch.get_rng_state(), random)
    fix = nantrace.find_fix(step, model)
    assert fix.verified and "stem" in fix.fp32_modules and "16 sets of random numbers" in str(fix)


def test_replay_refuses_bad_input_and_changes_nothing(night):
    path, (model, compute_loss) = night[0], overflowing()
    other = chain(drop=nn.Dropout(), stem=linear(2.0), norm=nn.BatchNorm1d(5), more=linear(1.0))
    before = state_of(model) + state_of(other)
    with pytest.raises(ValueError, match=r"snapshot has no more.weight; its norm.weight has shape \[5\], not \[4\]"):
        nantrace.replay(path, other, compute_loss)
    with pytest.raises(TypeError, match="Pass it too"):
        nantrace.replay(path, model)
    with pytest.raises(FileNotFoundError, match="no file"):
        nantrace.replay(path.with_name("absent.json"), model, compute_loss)
    path.with_suffix(".batch.pt").write_bytes(b"cut")
    with pytest.raises(ValueError, match="damaged"):
        nantrace.replay(path, model, compute_loss)
    path.with_suffix(".snapshot.pt").unlink()
    with pytest.raises(FileNotFoundError, match="snapshot=True"):
        nantrace.replay(path, model, compute_loss)
    assert_identical(state_of(model) + state_of(other), before)


def test_a_snapshot_of_the_trainable_weights(tmp_path):
    def build():
        model = network()
        model.a.requires_grad_(False)
        return model

    train(build(), batches(3, bad=[2]), directory=tmp_path, snapshot="trainable")
    assert "a.weight" not in torch.load(tmp_path / "step-000002.snapshot.pt", weights_only=True)["state_dict"]
    step = nantrace.replay(tmp_path / "step-000002.json", model := build(), lambda x: model(x).mean())
    with nantrace.trace(model) as report:
        step().backward()
    assert blamed(report) == FAULT


def test_the_first_releases_files_replay(tmp_path):
    """It watched `model(x).float().mean()` under an outer fp16 autocast, which it did not save."""
    for file in (Path(__file__).parent / "data").glob("version-1-step.*"):
        shutil.copy(file, tmp_path)
    model = chain(drop=nn.Dropout(0.1), stem=linear(0.0), act=Apply(torch.relu)).eval()
    step = nantrace.replay(tmp_path / "version-1-step.json", model, lambda x: model(x).float().mean())
    with nantrace.trace(model) as report:
        step().backward()
    assert report.origin.magnitude == nantrace.load(tmp_path / "version-1-step.json").origin.magnitude > 65504


def test_a_skip_puts_back_the_buffers_of_a_model_that_is_never_called():
    model = network()
    model.register_buffer("centre", torch.zeros(()))

    def training_step(x):
        out = model.a(model.log(x))
        model.centre.lerp_(out.detach().mean(), 0.5)
        return (out - model.centre.clone()).square().mean()

    watched = train(model, batches(9, bad=[2]), function=training_step, on_failure="skip")
    assert found(watched) == [(2, FAULT)] and model.centre.isfinite()


def test_an_earlier_runs_reports_are_moved_aside_but_not_those_of_a_watcher_beside_it(tmp_path):
    train(network(), batches(3, bad=[2]), directory=tmp_path)
    model = network()
    beside = nantrace.watch(lambda x: model(x).mean(), model, directory=tmp_path)
    train(model, batches(2, bad=[1]), function=beside, watched=False)
    train(network(), batches(4, bad=[3]), directory=tmp_path)
    beside.close()
    assert sorted(path.stem for path in tmp_path.glob("*.json")) == ["step-000001", "step-000003"]
    assert [path.stem for path in tmp_path.glob("earlier-*/*.json")] == ["step-000002"]
