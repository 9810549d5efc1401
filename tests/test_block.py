"""`with nantrace.run()`: the command, for a block of code."""

import gc
import sys
import weakref

import pytest
import torch
from torch import nn

import nantrace


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))


def train(model, optimizer=None, bad_step=None, scaler=None, steps=8):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(steps):
        optimizer.zero_grad()
        scaler.scale((model(torch.randn(8, 4)).abs() + 1).mul(-1 if step == bad_step else 1).sqrt().mean()).backward()
        scaler.step(optimizer), scaler.update()
    return [weight.tolist() for weight in model.parameters()]


def patched():
    owners = (nn.Module, torch.Tensor, torch.optim.Optimizer, torch.amp.GradScaler)
    return [dict(vars(owner)) for owner in owners], torch.save, list(sys.meta_path)


def test_it_changes_nothing_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain, before, model = train(network()), patched(), network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with nantrace.run() as run:
        assert train(model, optimizer) == plain and len(run.steps) == 8
    assert patched() == before and not list(tmp_path.iterdir())
    assert "8 steps checked, and none failed" in repr(run) and "<img" in run._repr_mimebundle_()["text/html"]
    alive = weakref.ref(model)
    del model, optimizer
    gc.collect()
    assert alive() is None


def test_it_raises_before_the_update_and_can_be_run_again():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for bad_step in (5, 2):
        with pytest.raises(nantrace.NonFiniteError, match="born in") as raised, nantrace.run() as run:
            train(model, optimizer, bad_step)
        assert (raised.value.report.step, raised.value.report.origin.op, len(run.reports)) == (bad_step, "sqrt", 1)
        assert all(weight.isfinite().all() for weight in model.parameters())


def test_it_can_be_run_again_after_ctrl_c():
    def interrupt(*args):
        raise KeyboardInterrupt

    model, before = network(), patched()
    with pytest.raises(KeyboardInterrupt), nantrace.run(), model[2].register_forward_hook(interrupt):
        train(model)
    assert patched() == before
    with nantrace.run() as run:
        train(model)
    assert "none failed" in repr(run)


def test_strict_makes_it_a_test_for_any_nan():
    with nantrace.run() as run:
        train(network(), bad_step=3, scaler=torch.amp.GradScaler("cpu"))
    assert [report.step for report in run.reports] == [3]
    with pytest.raises(nantrace.NonFiniteError), nantrace.run(strict=True):
        train(network(), bad_step=3, scaler=torch.amp.GradScaler("cpu"))
    with pytest.raises(nantrace.NonFiniteError), nantrace.run(strict=True), torch.no_grad():
        network()(torch.full((2, 4), torch.nan))


def test_a_rescued_step_is_marked_as_skipped_and_the_headline_says_so():
    with nantrace.run(rescue=True) as run:
        train(network(), bad_step=3)
    assert [row.step for row in run.steps if row.skipped] == [3] and "(rescued)" in str(run.reports[0]).split("\n")[0]
    assert run.reports[0]._diagnosis.history[-1].skipped


def test_an_optimizer_from_another_cell_does_not_hide_a_loop_that_updates_by_hand():
    _other, model = torch.optim.SGD(network().parameters(), 0.1), network()
    with nantrace.run() as run:
        for _ in range(4):
            model.zero_grad()
            model(torch.randn(2, 4)).mean().backward()
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
    assert len(run.steps) == 4


def test_a_block_that_gave_way_to_a_trace_does_not_say_that_none_failed():
    model = network()
    with nantrace.run() as run:
        train(model)
        with nantrace.trace(model):
            train(model, steps=1)
    assert "8 steps checked" in repr(run) and "none failed" not in repr(run)


def test_a_nested_block_is_refused_and_the_outer_one_goes_on():
    with nantrace.run() as run:
        with pytest.raises(RuntimeError, match="cannot nest"), nantrace.run():
            pass
        train(network())
    assert len(run.steps) == 8


@pytest.mark.parametrize(
    ("options", "message"), [({"directory": nn.ReLU()}, "must be a path"), ({"strict": True, "rescue": True}, "one of")]
)
def test_useless_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message), nantrace.run(**options):
        pass


def test_a_trace_around_a_loop_points_to_the_block():
    model = network()
    for steps, is_said in (2, False), (9, True):
        with nantrace.trace(model) as report:
            train(model, steps=steps)
        assert ("nantrace.run()" in str(report)) == is_said


class Scaled(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.line = nn.Linear(8, 8)
        self.register_buffer("gain", make(), persistent=False)

    def forward(self, rows):
        return self.line(rows) * self.gain[:8].nan_to_num().clamp(-1, 1).cos()


class Cached(Scaled):
    def forward(self, rows):
        self.gain[4:8] = 1.0
        return self.line(rows) * self.gain[4:8].sum()


class Unused(Scaled):
    def forward(self, rows):
        return self.line(rows) + torch.zeros_like(self.gain).sum()


def from_meta():
    with torch.device("meta"):
        model = Scaled(lambda: torch.ones(64))
    model.to_empty(device="cpu").load_state_dict(Scaled(lambda: torch.ones(64)).state_dict())
    return model


def filled(fill):
    model = from_meta()
    fill(model.gain)
    return model


MODELS = {
    "to_empty": (from_meta, True),
    "empty": (lambda: Scaled(lambda: torch.empty(64)), True),
    "Tensor": (lambda: Scaled(lambda: torch.Tensor(64)), True),
    "cast afterwards": (lambda: Scaled(lambda: torch.empty(64)).double().float(), True),
    "zeros through data": (lambda: filled(lambda gain: gain.data.zero_()), False),
    "NumPy": (lambda: filled(lambda gain: gain.numpy().fill(0)), False),
    "written before it is read": (lambda: Cached(lambda: torch.empty(64)), False),
    "never read": (lambda: Unused(lambda: torch.empty(64)), False),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", MODELS)
def test_a_tensor_that_was_never_filled_is_named_when_it_is_read(name, mode, caplog):
    build, is_named = MODELS[name]
    with nantrace.run() as run:
        model = build()
        with mode():
            model(torch.ones(2, 8))
    assert ("reads gain, which was allocated but" in caplog.text) == ("never initialized" in repr(run)) == is_named


def test_a_tensor_that_the_script_fills_between_two_calls_is_not_named():
    with nantrace.run() as run:
        model, rows = Scaled(lambda: torch.empty(64)), torch.ones(2, 8)
        model.line(rows)
        model.gain.data.fill_(1.0)
        model(rows)
    assert "2 model calls" in repr(run) and "As warned above" not in repr(run)


def test_weights_that_are_corrupted_after_the_last_step_raise_when_the_block_ends():
    model = network()
    with pytest.raises(nantrace.NonFiniteError), nantrace.run():
        train(model)
        model[0].weight.data[0] = torch.nan


def test_a_cache_that_compiled_code_fills_is_not_named():
    with nantrace.run() as run:
        torch.compile(Cached(lambda: torch.empty(64)), backend="aot_eager")(torch.ones(2, 8))
    assert "1 model call" in repr(run) and "As warned above" not in repr(run)
