"""What a run leaves on disk: its history, across restarts too, and the step that stopped it."""

import gc
import json
import math
import subprocess
import sys
from functools import partial

import pytest
import torch
from scripts import forked
from torch import nn

import nantrace


@pytest.fixture
def script(tmp_path):
    return partial(forked, tmp_path)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 1))


def train(model, optimizer, steps, gain=lambda step: 1.0):
    losses = []
    for step in steps:
        rows = torch.randn(32, 8, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        loss = (model(rows * gain(step)) - rows[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def night(folder, steps, saved=None, rate=0.01, keeps_the_optimizer=True, **options):
    """Returns the checkpoint at its end."""
    model = network(seed=0 if saved is None else 1)
    optimizer = torch.optim.Adam(model.parameters(), rate)
    if saved is not None:
        model.load_state_dict(saved[0])
        if keeps_the_optimizer:
            optimizer.load_state_dict(saved[1])
        optimizer.param_groups[0]["lr"] = rate
    with nantrace.run(folder, keep_going=True):
        train(model, optimizer, steps, **options)
    return model.state_dict(), optimizer.state_dict()


def numbers(folder):
    return [row.step for row in nantrace.load_run(folder).steps]


def test_each_step_has_its_loss_rate_scale_and_skip(tmp_path):
    model, seen = network(), []
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", 2.0**20)
    with nantrace.run(tmp_path):
        for step in range(12):
            optimizer.param_groups[0]["lr"] = rate = 0.01 / (step + 1)
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(4, 8)).float().square().mean()
            scale = scaler.get_scale()
            scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
            seen.append((step, loss.item(), rate, scale, scaler.get_scale() < scale))
    rows = [(row.step, row.loss, row.rate, row.scale, row.skipped) for row in nantrace.load_run(tmp_path).steps]
    assert seen[0][4] and not seen[-1][4]
    assert rows == [pytest.approx(row, rel=1e-5) for row in seen]


def test_a_layers_peaks_are_those_of_its_output_before_a_later_op_overwrites_it(tmp_path):
    model, seen = network(), []

    def record(module, args, output):
        seen.append([output.abs().max().item()])
        output.register_hook(lambda gradient: seen[-1].append(gradient.abs().max().item()))

    model[0].register_forward_hook(record)
    with nantrace.run(tmp_path):
        train(model, torch.optim.SGD(model.parameters(), 1e-6), range(160), gain=lambda step: 1.02**step)
    rows = nantrace.load_run(tmp_path).layers["0"]
    assert len(rows) > 10 and rows[-1].step > 140
    assert [[row.activation, row.gradient] for row in rows] == [pytest.approx(seen[row.step], rel=1e-3) for row in rows]


def test_a_failed_step_and_the_largest_value_are_in_the_history(tmp_path):
    night(tmp_path, range(16), gain=lambda step: math.inf if step == 14 else 1.0)
    assert [row.step for row in nantrace.load_run(tmp_path).layers["0"] if row.non_finite == "activation"] == [14]
    model = network()
    with nantrace.run() as run:
        train(model, torch.optim.SGD(model.parameters(), 1e-9), range(13), gain=lambda step: 3.0 if step == 11 else 1.0)
    assert f"Largest value seen: {run.layers['0'][-1].activation:.3g}, in module 0." in repr(run)


def test_watch_writes_a_history_that_can_be_read_while_it_runs(tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    watched = nantrace.watch(lambda rows: model(rows), model, directory=tmp_path)
    train(watched, optimizer, range(120))
    assert numbers(tmp_path)[:100] == list(range(100)) and "still running" in repr(nantrace.load_run(tmp_path))
    watched.close()
    assert numbers(tmp_path) == list(range(120)) and "<svg" in (tmp_path / "run.html").read_text()


def test_a_watch_that_is_never_closed_still_writes_its_last_steps(tmp_path):
    model = network()
    train(
        nantrace.watch(lambda rows: model(rows), model, directory=tmp_path),
        torch.optim.SGD(model.parameters()),
        range(7),
    )
    gc.collect()
    assert numbers(tmp_path) == list(range(7))


def test_a_job_that_goes_back_to_a_checkpoint_is_the_same_run(tmp_path):
    saved = night(tmp_path / "reference", range(20))
    night(tmp_path, range(26))
    night(tmp_path, range(20, 30), saved)
    assert numbers(tmp_path) == list(range(30)) and not list(tmp_path.glob("earlier-*"))


def test_a_resume_is_found_from_the_last_weights_and_past_a_job_that_came_between(tmp_path):
    saved = night(tmp_path, range(10))
    with nantrace.run(tmp_path):
        other = network(seed=5)
        train(other, torch.optim.SGD(other.parameters(), 0.1), range(3))
    night(tmp_path, range(10, 15), saved, gain=lambda step: math.nan if step == 13 else 1.0)
    run = nantrace.load_run(tmp_path)
    assert numbers(tmp_path) == list(range(15)) and [report.step for report in run.reports] == [13]


def test_the_same_start_again_is_a_new_run(tmp_path):
    night(tmp_path, range(10)), night(tmp_path, range(4))
    assert numbers(tmp_path) == list(range(4)) and [numbers(each) for each in tmp_path.glob("earlier-*")] == [
        list(range(10))
    ]


@pytest.mark.parametrize(("rate", "cause"), [(1.0, "rate_jump"), (0.01, None)])
def test_a_wrong_rate_at_the_resume_is_named(tmp_path, rate, cause):
    night(tmp_path, range(80, 110), night(tmp_path, range(80)), rate)
    onsets = [(report.onset.cause, report.onset.step) for report in nantrace.load_run(tmp_path).reports]
    assert onsets == ([(cause, 80)] if cause else [])


def test_a_lost_optimizer_state_at_the_resume_is_named(tmp_path):
    saved = night(tmp_path, range(200), rate=0.05)
    night(tmp_path, range(200, 230), saved, rate=0.05, keeps_the_optimizer=False)
    (report,) = nantrace.load_run(tmp_path).reports
    assert (report.onset.cause, report.onset.step) == ("optimizer_reset", 200)
    assert {layer.name for layer in report._diagnosis.layer_history} == {"", "0", "1", "2"}


def test_a_rescues_fix_that_is_missing_after_a_resume_is_pointed_out(tmp_path, caplog):
    def go(model, steps):
        optimizer = torch.optim.SGD(model.parameters(), 1e-9)
        with nantrace.run(tmp_path, rescue=True):
            for _ in range(steps):
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    loss = model(torch.full((2, 4), 100.0)).float().square().mean()
                loss.backward()
                optimizer.step()

    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1))
        model[0].weight.data = torch.arange(16.0).view(4, 4) * 100
        return model

    first = build()
    go(first, 8)
    second = build()
    second.load_state_dict(first.state_dict())
    caplog.clear()
    go(second, 1)
    assert "kept modules in fp32, but this job does not" in caplog.text and "'0'" in caplog.text


def test_a_long_run_keeps_fewer_steps_and_can_resume_from_any(tmp_path, monkeypatch):
    monkeypatch.setattr("nantrace._store.history._ALL_STEPS", 10)
    saved = night(tmp_path / "reference", range(83))
    night(tmp_path, range(100))
    kept = numbers(tmp_path)
    assert kept[:10] == list(range(10)) and kept[-1] == 99 and len(kept) < 45 and 83 not in kept
    night(tmp_path, range(83, 85), saved)
    assert numbers(tmp_path)[-1] == 84
    assert all(row.step < 85 for row in nantrace.load_run(tmp_path).layers["0"])


def test_a_long_run_keeps_each_spike(tmp_path, monkeypatch):
    monkeypatch.setattr("nantrace._store.history._ALL_STEPS", 10)
    night(tmp_path, range(100), rate=1e-6, gain=lambda step: 100.0 if step in (83, 90) else 1.0)
    assert {83, 90} < set(numbers(tmp_path))


def test_a_line_that_was_cut_off_is_dropped_and_a_resume_writes_over_it(tmp_path):
    saved = night(tmp_path, range(5))
    with (tmp_path / "run.jsonl").open("a") as file:
        file.write("[5,0.1")
    assert numbers(tmp_path) == list(range(5))
    night(tmp_path, range(5, 8), saved)
    assert numbers(tmp_path) == list(range(8))


HEADER = '{"format":"nantrace-history","version":1,"rank":null}\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"loss": 1}\n', "not a nantrace history"),
        (b"\x89PNG\xff\xfe", "not a nantrace history"),
        (HEADER.replace(":1", ":2").encode(), "Upgrade nantrace"),
        (HEADER.encode() + b"[1,2]\n", "line 2 cannot be read"),
        (HEADER.encode() + b'{"flow":[["a",[7]]]}\n', "line 2 cannot be read"),
        (HEADER.encode() + b"7\n", "line 2 cannot be read"),
    ],
)
def test_a_bad_file_gets_a_clear_error_and_does_not_stop_a_new_run(tmp_path, content, message):
    (tmp_path / "run.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        nantrace.load_run(tmp_path)
    night(tmp_path, range(3))
    assert numbers(tmp_path) == [0, 1, 2]
    assert [path.read_bytes() for path in tmp_path.glob("earlier-*/run.jsonl")] == [content]


def test_a_history_that_windows_has_saved_again_opens(tmp_path):
    night(tmp_path, range(3))
    path = tmp_path / "run.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert numbers(tmp_path) == [0, 1, 2]


def test_a_mark_links_only_to_a_reports_page(tmp_path):
    mark = {"mark": "report", "step": 0, "text": "<b>x</b>", "page": "javascript:alert(1)"}
    (tmp_path / "run.jsonl").write_text(f'{HEADER}[0,1,1,null,0,0,0,""]\n{json.dumps(mark)}\n')
    nantrace.load_run(tmp_path).save(tmp_path / "page.html")
    assert not any(text in (tmp_path / "page.html").read_text() for text in ("javascript:", "<b>x"))


def test_a_killed_run_opens_without_torch(script, tmp_path):
    script("import os\ntrain(230)\nos.kill(os.getpid(), 9)")
    code = "import sys, nantrace; print(len(nantrace.load_run('nan-reports').steps), 'torch' in sys.modules)"
    count, has_torch = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert int(count) >= 130 and has_torch == "False"


STOPS = """
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
def loss_of(step):
    rows, wanted = torch.randn(6, 4), torch.rand(6, 1) + (step != 5)
    wanted[2] *= step != 5
    torch.save(model.state_dict(), "before.pt")
    with torch.autocast("cpu", torch.bfloat16):
        outputs = model(rows)
    torch.save(outputs.detach(), "outputs.pt")
    return (outputs.float() - wanted.log()).square().mean()
train(8, loss_of)
"""


def test_the_step_that_stopped_a_run_loads_again_with_its_labels_and_its_dropout(script, tmp_path):
    done = script(STOPS)
    assert done.returncode == 1 and done.stderr.index("division by zero") < done.stderr.index("nantrace.replay(")
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    path = tmp_path / "nan-reports/step-000005.json"
    step = nantrace.replay(path, model)
    assert all(torch.equal(value, model.state_dict()[key]) for key, value in torch.load(tmp_path / "before.pt").items())
    assert torch.equal(step(), torch.load(tmp_path / "outputs.pt"))
    step = nantrace.replay(path, model, lambda rows, wanted: (model(rows).float() - wanted.log()).square().mean())
    with nantrace.trace(model) as report:
        step().backward()
    assert (report.origin.op, report.origin.cause) == ("log", "division_by_zero")


@pytest.mark.parametrize(
    ("options", "count"), [(["--no-snapshot"], 0), (["--keep-going"], 0), (["--keep-going", "--snapshot"], 1)]
)
def test_the_options_say_when_the_weights_are_saved(script, tmp_path, options, count):
    assert script(STOPS, *options, "train.py").reports
    assert len(list(tmp_path.glob("nan-reports/*.snapshot.pt"))) == count


def test_an_early_snapshot_does_not_let_untested_advice_out_before_the_fix(script):
    said = script(STOPS, "--snapshot", "train.py").said
    assert said.count("nantrace.replay(") == 1 and "Not tested" not in said


def test_weights_that_are_corrupted_already_are_not_saved(script, tmp_path):
    done = script("train(3)\nmodel.head.weight.data.fill_(torch.nan)\ntrain(1)")
    assert done.returncode == 1 and done.reports and not list(tmp_path.glob("nan-reports/*.snapshot.pt"))


def test_weights_that_are_too_large_are_left_out_and_that_is_said(script, tmp_path):
    done = script("import nantrace._monitor.snapshots as snapshots\nsnapshots._MOST_BYTES = 10\n" + STOPS)
    assert "Use --snapshot to save them" in done.said and not list(tmp_path.glob("nan-reports/*.snapshot.pt"))


def test_the_figures_reach_tensorboard(script, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert script("train(15)", "--tensorboard", "board", "train.py").returncode == 0
    board, run = events.EventAccumulator(str(tmp_path / "board")).Reload(), nantrace.load_run(tmp_path / "nan-reports")
    for tag, rows, name in ("nantrace/loss", run.steps, "loss"), ("gradient/head", run.layers["head"], "gradient"):
        wanted = [(row.step, pytest.approx(getattr(row, name), rel=1e-3)) for row in rows]
        assert wanted and [(each.step, each.value) for each in board.Scalars(tag)] == wanted
