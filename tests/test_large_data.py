"""Data that a step does not touch costs nothing, and is still found if it is corrupted."""

import weakref
from functools import partial

import pytest
import torch
from helpers import linear
from scripts import FAULT, forked
from torch import nn

import nantrace

ROWS = 200_000


@pytest.fixture
def run(tmp_path):
    return partial(forked, tmp_path)


class Bank(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.table, self.head = nn.Embedding(ROWS, 32, sparse=sparse), nn.Linear(32, 1)
        self.table.weight.requires_grad_(sparse)
        self.register_buffer("bank", torch.ones(ROWS, 32))

    def forward(self, features, rows):
        return self.head(self.table(rows) + self.bank[rows] + features[rows]).mean()


@pytest.mark.parametrize("sparse", [False, True])
def test_most_steps_read_no_large_tensor_as_a_whole(sparse):
    model, features = Bank(sparse), torch.ones(ROWS, 32)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    watched = nantrace.watch(lambda rows: model(features, rows), model)

    def step():
        optimizer.zero_grad()
        watched(torch.randint(ROWS, (8,))).backward()
        optimizer.step()

    for _ in range(3):
        step()
    with torch.profiler.profile(record_shapes=True) as profile:
        for _ in range(20):
            step()
    watched.close()
    whole = ("aten::sum", "aten::aminmax", "aten::clone", "aten::copy_", "aten::cat")
    reads = [event for event in profile.events() if event.name in whole and [ROWS, 32] in event.input_shapes]
    assert len(reads) < 20 and not watched.reports


@pytest.mark.parametrize("write", ["model.bank.data[7, 1] = torch.nan", "model.bank.numpy()[7, 1] = float('nan')"])
def test_an_idle_buffer_that_is_corrupted_is_not_saved(run, write):
    done = run(f"""
    model.register_buffer("bank", torch.ones({ROWS}, 32))
    train(8)
    torch.save(model.state_dict(), "model.pt")
    {write}
    torch.save(model.state_dict(), "model.pt")
    """)
    assert done.returncode == 1 and done.reports[0].origin.tensor == "bank", done.stderr
    assert torch.load(done.folder / "model.pt")["bank"].isfinite().all()


def test_a_buffer_that_is_written_in_part_is_put_back_after_a_bad_batch(run):
    source = f"""
    class Memory(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model
            self.register_buffer("bank", torch.ones({ROWS}, 32))

        def forward(self, x, row):
            y = self.inner(x)
            self.bank[row] = y.detach().mean()
            return y

    memory = Memory()
    train(12, lambda step: memory(batch(step == 6), step).mean())
    print(bool(memory.bank.isfinite().all()), float(memory.bank[6, 0]), float(memory.bank[5, 0]) != 1)
    """
    done = run(source, "--rescue", "train.py")
    assert done.stdout.split() == ["True", "1.0", "True"] and done.found[0][1][2:] == FAULT[2:], done.stderr


def test_an_update_that_corrupts_a_row_of_a_sparse_table_is_found_at_once(run):
    done = run(f"""
    table = nn.Embedding({ROWS}, 32, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), 1.0)
    def loss_of(step):
        optimizer.param_groups[0]["lr"] = 1e30 if step == 6 else 1e-3
        return table(torch.tensor([step])).sum() * 1e10
    train(12, loss_of, optimizer=optimizer)
    """)
    assert done.returncode == 1 and [(report.step, report.origin.phase) for report in done.reports] == [
        (6, "optimizer")
    ]


def test_a_large_batch_that_the_model_overwrites_is_replayed_as_it_was(run):
    done = run("""
    class Shift(nn.Module):
        def forward(self, x):
            return model(x.sub_(1))
    shift = Shift()
    train(9, lambda step: shift(torch.rand(30_000 + step, 4) + (0.5 if step == 6 else 2)).mean())
    """)
    assert [(step, fault[2:]) for step, fault in done.found] == [(6, FAULT[2:])], done.stderr
    saved = torch.load(done.folder / "nan-reports/step-000006.batch.pt")["args"][0]
    assert saved.min() >= 0.5


def test_a_buffer_that_is_added_late_is_followed(run):
    done = run("""
    class Late(nn.Module):
        def forward(self, x, step):
            if step == 4:
                self.register_buffer("mean", torch.zeros(()))
            if step >= 4:
                self.mean += x.detach().mean() / (step - 6)
            return x
    model.late = late = Late()
    train(9, lambda step: late(model.head(batch()), step).mean())
    """)
    assert done.returncode == 1 and done.found == [(6, ("forward", "late", "div", "division_by_zero"))], done.stderr


def test_a_nan_late_in_a_long_loop_with_no_gradients_is_named(run):
    done = run("""
    with torch.no_grad():
        x = batch()
        for step in range(3000):
            x = x * 1.0 if step != 2500 else x - 5
            model(x).sum().item()
    """)
    assert [fault for _, fault in done.found] == [FAULT], done.stderr


def test_large_batches_with_no_backward_pass_are_let_go():
    model = nn.Linear(1000, 1)
    watched, batches = nantrace.watch(lambda x: model(x).mean(), model), []
    for _ in range(20):
        batches.append(weakref.ref(x := torch.ones(250, 1000)))
        watched(x).item()
    watched.close()
    assert sum(batch() is not None for batch in batches) == 1


def test_a_rerun_copies_only_the_slices_that_it_writes():
    model, data = linear(1.0), torch.ones(4_000_000, 4)

    def compute_loss():
        data[8:16, ::2].zero_()
        return model(data[:8].mul_(2).sub_(3).log()).mean()

    with torch.profiler.profile(profile_memory=True) as profile:
        assert nantrace.find_fix(compute_loss, model).fails_in_fp32
    assert data.eq(1).all() and max(event.cpu_memory_usage for event in profile.events()) < data.nbytes / 100
