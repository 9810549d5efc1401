"""When `nantrace run` stops a script, when it lets it go on, and what is left afterwards."""

import gzip
from functools import partial

import pytest
import torch
from scripts import FAULT, forked, launched

import nantrace

BAD_AT_6 = "train(9, lambda step: model(batch(step == 6)).square().mean())\n"
WITH_A_NORM = """
model.drop = nn.BatchNorm1d(4)
def is_sound():
    return all(value.isfinite().all() for value in model.state_dict().values())
"""


@pytest.fixture
def run(tmp_path):
    return partial(forked, tmp_path)


def test_the_script_tidies_up_as_under_python(tmp_path):
    source = """
import atexit, gzip, threading, time
atexit.register(print, "atexit")
stopping = threading.Event()
threading.Thread(target=lambda: (stopping.wait(), time.sleep(0.2), print("thread"))).start()
try:
    with gzip.open("log.gz", "wt") as log:
        train(9, lambda step: print(step, file=log) or model(batch(step == 6)).square().mean())
except Exception:
    print("caught")
finally:
    print("finally", is_sound(), model.drop.num_batches_tracked.item())
    stopping.set()
"""
    done = launched(tmp_path, WITH_A_NORM + source)
    assert (done.returncode, done.stdout) == (1, "finally True 6\nthread\natexit\n"), done.stderr
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()).split()[-1] == b"6" and "Traceback" not in done.stderr


def test_a_script_that_catches_the_stop_is_stopped_again(run):
    done = run("""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    try:
        train(9, lambda step: model(batch(step == 6)).square().mean(), optimizer=optimizer)
    except BaseException:
        print("caught")
    train(1, optimizer=optimizer)
    print("went on")
    """)
    assert (done.returncode, done.stdout, done.found) == (1, "caught\n", [(6, FAULT)]), done.stderr


GUARDS = {
    "skips a bad loss": "if not torch.isfinite(loss): continue\n    loss.backward()",
    "skips a bad number": "if loss.item() != loss.item(): continue\n    loss.backward()",
    "skips a bad norm": "loss.backward()\n    if not nn.utils.clip_grad_norm_(model.parameters(), 1) < 1e9: continue",
    "clears": "loss.backward()\n    if not all(p.grad.isfinite().all() for p in model.parameters()): model.zero_grad()",
    "repairs": "loss.backward()\n    for p in model.parameters(): p.grad.nan_to_num_(0)",
}


@pytest.mark.parametrize("guard", GUARDS)
def test_a_step_that_the_script_guards_is_reported_and_the_script_goes_on(run, guard):
    done = run(f"""
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for step in range(12):
    optimizer.zero_grad()
    loss = model(batch(step == 6)).square().mean()
    {GUARDS[guard]}
    optimizer.step()
print(all(p.isfinite().all() for p in model.parameters()))
""")
    assert (done.returncode, done.stdout, done.found) == (0, "True\n", [(6, FAULT)]), done.stderr
    assert "none failed" not in done.stderr


def test_a_skipped_step_that_has_corrupted_a_buffer_is_stopped_with_the_buffer_put_back(run):
    source = """
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
try:
    for step in range(12):
        optimizer.zero_grad()
        loss = model(batch(step == 6)).square().mean()
        if loss.isfinite():
            loss.backward()
            optimizer.step()
finally:
    print(is_sound())
"""
    done = run(WITH_A_NORM + source)
    assert (done.returncode, done.stdout, done.found) == (1, "True\n", [(6, FAULT)]), done.stderr


def test_a_scaler_of_the_scripts_own_backs_off_in_silence(run):
    done = run("""
    optimizer, scale = torch.optim.SGD(model.parameters(), lr=1e-3), 2.0**22
    for step in range(20):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(batch()).float().square().mean()
        (loss * scale).backward()
        if all(p.grad.isfinite().all() for p in model.parameters()):
            for p in model.parameters():
                p.grad /= scale
            optimizer.step()
        else:
            scale /= 2
    print(scale < 2**20)
    """)
    assert (done.returncode, done.stdout, done.found) == (0, "True\n", []), done.stderr


def test_an_empty_batch_with_finite_gradients_does_not_stop_it(run):
    done = run("train(9, lambda step: model(batch()[: 0 if step == 6 else 3]).mean())\nprint('finished')")
    assert (done.returncode, done.stdout) == (0, "finished\n")
    assert done.found == [(6, ("forward", None, "mean", "empty_reduction"))], done.stderr


@pytest.mark.parametrize("late", [False, True])
def test_an_update_that_corrupts_the_weights_is_stopped_before_they_are_saved(run, late):
    source = f"""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(9):
        optimizer.param_groups[0]["lr"] = 1e38 if step == {6 * late} else 1e-3
        train(1, lambda _: model(batch()).sum() * 1e3, optimizer=optimizer)
        torch.save(model.state_dict(), "last.pt")
    """
    done = run(source)
    expected = (6, ("optimizer", "head", None, "unknown")) if late else (0, ("optimizer", "head", "add_", "overflow"))
    assert (done.returncode, done.found) == (1, [expected]), done.stderr
    if late:
        assert all(weight.isfinite().all() for weight in torch.load(done.folder / "last.pt").values())
        assert "`nantrace run --from-step 6 train.py`" in done.said
        assert run(source, "--from-step", "6", "train.py").found == [(6, ("optimizer", "head", "add_", "overflow"))]


def test_a_second_optimizers_bad_gradients_are_explained_before_any_update(run):
    done = run("""
    gain = nn.Linear(1, 1, bias=False)
    first, second = torch.optim.SGD(model.parameters(), lr=1e-3), torch.optim.SGD(gain.parameters(), lr=1e-3)
    for step in range(9):
        first.zero_grad(), second.zero_grad()
        (model(batch()).mean() + gain(torch.ones(1) * (step != 6)).abs().sqrt().sum()).backward()
        first.step(), second.step()
    """)
    assert (done.returncode, done.found) == (1, [(6, ("backward", None, "sqrt", "division_by_zero"))]), done.stderr


def test_the_warnings_of_the_first_steps_are_printed_once(run):
    done = run("""
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", init_scale=1024.0)
    for step in range(8):
        optimizer.zero_grad()
        scaler.scale(model(batch()).square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    """)
    assert (done.returncode, done.stderr.count("clipped while still scaled")) == (0, 1), done.stderr


def test_an_earlier_runs_files_are_moved_aside(run, tmp_path):
    (tmp_path / "nan-reports").mkdir()
    (tmp_path / "nan-reports" / "notes.txt").write_text("mine")
    for _ in range(2):
        assert run(BAD_AT_6).found == [(6, FAULT)]
    assert run("train(2)").found == []
    moved = sorted(path.parent for path in tmp_path.glob("nan-reports/earlier-*/step-000006.json"))
    assert [len(list(folder.iterdir())) for folder in moved] == [7, 7]
    assert nantrace.load(moved[0] / "step-000006.json").step == 6 and (tmp_path / "nan-reports" / "notes.txt").exists()


def test_a_buffer_that_the_script_corrupts_between_steps(run):
    done = run("""
    model.register_buffer("average", torch.zeros(()))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    try:
        for step in range(9):
            train(1, optimizer=optimizer)
            model.average.lerp_(torch.ones(0 if step == 5 else 2).mean(), 0.5)
    finally:
        print(model.average.isfinite().item())
    """)
    assert (done.stdout, done.found) == ("True\n", [(6, ("forward", None, "mean", "empty_reduction"))]), done.stderr


def test_the_buffers_of_a_model_that_is_never_called_are_put_back_however_they_are_written(run):
    done = run("""
    model.register_buffer("centre", torch.zeros(()))
    model.register_buffer("codebook", torch.zeros(100_000))
    def loss_of(step):
        out = model.head(model.log(batch(step == 6)))
        model.centre.add_(out.detach().mean() * 0 + 1)
        model.codebook.data += 1
        return out.mean()
    try:
        train(9, loss_of)
    finally:
        print(model.centre.item(), model.codebook[0].item())
    """)
    assert (done.stdout, done.found) == ("6.0 6.0\n", [(6, FAULT)]), done.stderr


def test_corrupted_weights_do_not_replace_a_finite_checkpoint_on_the_way_out(run):
    done = run("""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    torch.save(model.state_dict(), "last.pt")
    try:
        for step in range(9):
            optimizer.param_groups[0]["lr"] = float("nan") if step == 6 else 1e-3
            train(1, optimizer=optimizer)
    finally:
        torch.save(model.state_dict(), "last.pt")
    """)
    assert (
        done.found == [(6, ("optimizer", "head", None, "hyperparameter"))]
        and "prevents the script from saving" in done.stderr
    )
    assert all(weight.isfinite().all() for weight in torch.load(done.folder / "last.pt").values())


@pytest.mark.parametrize("steps, found_at", [(12, 11), (40, 33)])
def test_an_overflow_in_the_optimizers_state_is_reported_and_stops_nothing(run, steps, found_at):
    done = run(f"""
    def main():
        net = nn.Sequential(nn.Linear(4, 1))
        optimizer = torch.optim.Adam(net.parameters())
        train({steps}, lambda step: net(batch()).mean() * (1e25 if step == 9 else 1), net, optimizer)
        net.state_dict()
    main()
    """)
    [report] = done.reports
    assert (done.returncode, report.step, report.origin.module) == (0, found_at, "0")
    assert report.origin.tensor == "weight.exp_avg_sq"


@pytest.mark.parametrize(("value", "is_spoilt"), [(1e5, True), (6e4, False), (-1e9, False)])
def test_a_cast_that_makes_a_buffer_inf_is_pointed_out(run, value, is_spoilt):
    done = run(f"train(6)\naverage = nn.BatchNorm1d(4)\naverage.running_var[1] = {value}\naverage.half().float()")
    assert ("running_var of a BatchNorm1d from 100,000 into inf" in done.said) == is_spoilt
    assert (done.returncode, "none failed" in done.said) == (0, not is_spoilt)


def test_a_nan_output_that_no_replay_brings_back_is_still_reported(run):
    done = run("""
    train(6)
    torch.use_deterministic_algorithms(True)  # so that new memory holds NaN
    unwritten = torch.empty(3, 4)
    torch.use_deterministic_algorithms(False)
    with torch.no_grad():
        model.head(unwritten * 0).argmax()
    """)
    assert [report.status for report in done.reports] == ["non_finite"] and "none failed" not in done.said


def test_a_validation_whose_nan_outputs_only_lower_the_accuracy(run):
    done = run("""
    with torch.no_grad():
        print((model(batch(bad=True)).argmax(1) == 1).float().mean().item())
    train(6)
    """)
    assert (done.returncode, done.found) == (0, [(0, FAULT)]), done.stderr


UPDATES = {
    "by hand": "for p in model.parameters(): p.data -= 1e-3 * p.grad",
    "subclass": "optimizer.step()",
}
SUBCLASS = """
class Mine(torch.optim.Adam):
    def step(self):
        super().step()
optimizer = Mine(model.parameters())
"""


@pytest.mark.parametrize("update", UPDATES)
def test_another_kind_of_update_is_undone_once_it_has_done_harm(run, update):
    source = f"""
try:
    for step in range(9):
        model.zero_grad()
        model(batch(step == 6)).square().mean().backward()
        before = model.head.weight.clone()  if step <= 6 else before
        {UPDATES[update]}
finally:
    print(torch.equal(before, model.state_dict()["head.weight"]))
    states = optimizer.state.values() if "optimizer" in globals() else []
    print(all(value.isfinite().all() for state in states for value in state.values()))
"""
    done = run(SUBCLASS * (update == "subclass") + source)
    assert (done.returncode, done.stdout, done.found) == (1, "True\nTrue\n", [(6, FAULT)]), done.stderr


def test_a_scaler_that_has_already_unscaled_does_not_skip_what_turns_nan_later(run):
    done = run("""
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1e-3), torch.amp.GradScaler("cpu", 4.0)
    try:
        for step in range(9):
            optimizer.zero_grad()
            scaler.scale(model(batch()).mean()).backward()
            scaler.unscale_(optimizer)
            model.head.weight.grad *= torch.tensor(-1.0 if step == 6 else 1.0).sqrt()
            scaler.step(optimizer)
            scaler.update()
    finally:
        print(model.head.weight.isfinite().all().item())
    """)
    assert (done.returncode, done.stdout, done.found) == (1, "True\n", [(6, ("optimizer", "head", "sqrt", "domain"))])


def test_32_skips_that_no_scale_would_cure_stop_the_run(run):
    done = run("""
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1e-3), torch.amp.GradScaler("cpu")
    for step in range(99):
        print(step)
        optimizer.zero_grad()
        scaler.scale(model(batch(step >= 6)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    """)
    assert (done.returncode, done.stdout.split()[-1], done.found) == (1, "37", [(6, FAULT)]), done.stderr
    assert "skipped 32 steps in a row" in str(done.reports[0])


def test_a_stop_ends_one_training_and_the_next_starts_clean(run):
    done = run("""
    for trial in range(3):
        net = nn.Sequential(Log(), nn.Linear(4, 1))
        try:
            train(4, lambda step: net(batch(trial == 1 and step == 2)).square().mean(), net)
            print("finished")
        except SystemExit:
            print("stopped")
    """)
    assert (done.returncode, done.stdout.split()) == (1, ["finished", "stopped", "finished"]), done.stderr


@pytest.mark.parametrize("saved", ["model", "{'net': model}", "[p.detach().clone() for p in model.parameters()]"])
def test_torch_save_is_refused_before_it_has_emptied_the_file(run, saved):
    done = run(f"""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    open("last.pt", "w").write("good")
    try:
        optimizer.param_groups[0]["lr"] = float("nan")
        train(1, optimizer=optimizer)
    finally:
        torch.save({saved}, "last.pt")
    """)
    assert (done.returncode, (done.folder / "last.pt").read_text()) == (1, "good"), done.stderr


AVERAGE = """
import copy
average = copy.deepcopy(model)
def spoil_the_average():
    average.head.bias.data.div_(0).mul_(0)
"""


def test_an_average_that_was_finite_does_not_replace_its_checkpoint(run):
    save = "torch.save(average.state_dict(), 'last.pt')\n"
    done = run(AVERAGE + "train(3)\n" + save + "spoil_the_average()\n" + save)
    assert (done.returncode, done.reports[0].origin.tensor) == (1, "bias"), done.stderr
    assert torch.load(done.folder / "last.pt")["head.bias"].isfinite().all()


@pytest.mark.parametrize(("then", "is_reported"), [("", True), ("average.load_state_dict(model.state_dict())", False)])
def test_a_nan_in_a_model_that_was_never_seen_finite_counts_unless_it_is_loaded_over(run, then, is_reported):
    done = run(AVERAGE + f"train(3)\nspoil_the_average()\naverage.state_dict()\n{then}")
    assert (done.returncode, bool(done.reports), "none failed" in done.said) == (0, is_reported, not is_reported)


def test_the_last_hand_written_update_is_checked(run):
    done = run("""
    weight = torch.ones(3, requires_grad=True)
    for step in range(4):
        weight.sum().backward()
        weight.data -= weight.grad * (float("nan") if step == 3 else 0.1)
    """)
    assert (done.returncode, [report.step for report in done.reports]) == (1, [3]), done.stderr


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_mask_that_is_built_on_demand_is_no_harm(run, is_saved):
    done = run(f"""
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.zeros(4), persistent={is_saved})
        def forward(self, x, is_late):
            if is_late:
                self.mask = torch.tensor([0, 0, 0, float("-inf")])
            return (x + self.mask).softmax(1) + 1
    masked = Masked()
    def loss_of(step):
        if step == 9:
            model.head.bias.data.fill_(float("-inf"))
        return model(masked(batch(), step >= 6)).exp().mean()
    train(12, loss_of)
    masked.state_dict(), model.state_dict()
    """)
    assert (done.returncode, done.reports) == (0, []) and "none failed" in done.said, done.stderr


@pytest.mark.parametrize("start", [10, 150])
def test_an_overflow_that_a_later_op_hides_is_found_late_in_the_run(run, start):
    done = run(f"""
    class Norm(nn.Module):
        def forward(self, x):
            return x * (x * x).mean(-1, keepdim=True).rsqrt()
    net = nn.Sequential(Norm(), nn.Linear(4, 1))
    def loss_of(step):
        with torch.autocast("cpu", torch.float16):
            return net((torch.rand(8, 4) + 1).half() * (1000 if step >= {start} else 1)).float().mean()
    train({start} + 10, loss_of, net)
    """)
    assert f"Warning at step {start + 1}" in done.said and "none failed" not in done.said, done.stderr
