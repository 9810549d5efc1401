"""`replay`: a saved step runs again as it ran."""

import collections
import dataclasses
import enum
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Apply, assert_identical, blamed, chain, half_autocast, linear, state_of, verdict
from test_watch import FAULT, batches, network, train
from torch import nn

import nantrace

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
