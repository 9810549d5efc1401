"""`nantrace run`, in real processes, and `trace()` with no model."""

import os
import re
import textwrap
from functools import partial

import pytest
import scripts
import torch
from helpers import Apply, blamed, chain, half_autocast, linear, verdict
from scripts import FAULT, forked, forked_without_nantrace, launched
from torch import nn

import nantrace

LOOP = """
optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", init_scale=2.0**20)
try:
    for step in range(20):
        optimizer.zero_grad()
        for micro in range(2):
            with torch.autocast("cpu", torch.float16):
                loss = nn.MSELoss()(model(batch(str(step) in sys.argv and micro)).float(), torch.zeros(3, 1))
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        print("done", step)
finally:
    print("checkpoint", model.head.weight.tolist())
sys.exit(7)
"""


@pytest.fixture
def run(tmp_path):
    return partial(forked, tmp_path)


@pytest.fixture
def launch(tmp_path):
    return partial(launched, tmp_path)


def test_strict_stops_at_the_first_failure_with_a_finite_checkpoint(run):
    done = run(LOOP, "--strict", "train.py", "12")
    assert (done.returncode, done.found) == (1, [(12, FAULT)]), done.stderr
    assert "done 11\ncheckpoint" in done.stdout and "nan" not in done.stdout
    assert "Step 12: NaN born in log" in done.stderr and "micro-batch 1 of this step's 2" in done.stderr


@pytest.mark.parametrize("options", [[], ["--keep-going"], ["--from-step", "0"], ["--from-step", "10"]])
def test_steps_that_the_scaler_skips_are_reported_and_change_nothing(run, launch, options):
    """At step 3 the scale is still too high, and that overflow stands in front of the fault."""
    done = run(LOOP, *options, "-m", "train", "3", "12", "15")
    assert (done.returncode, done.found) == (7, [(3, FAULT)]), done.stderr
    assert "20 steps checked, and 3 failed. An inf or NaN was reported at step 3." in done.stderr
    assert "skipped 7 steps: 3 because of a failure, and 4 to find a scale that fits, which is routine." in done.stderr
    assert done.stdout == launch(LOOP, "train.py", "3", "12", "15", launcher=()).stdout


@pytest.mark.parametrize("words", [["train.py"], ["-m", "train"]])
def test_the_script_runs_as_python_would_run_it(launch, words):
    source = """
    import sys
    print(sys.argv, sys.path[0], __name__, __file__, __package__, sorted(globals()), "torch" in sys.modules)
    raise KeyError(sys.modules["__main__"].__file__)
    """
    ours, theirs = (launch(source, *words, "--", "-o", "x", start="", **how) for how in ({}, {"launcher": ()}))
    assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout) and ours.stderr.startswith(
        theirs.stderr
    )


def test_spawned_workers_and_ctrl_c(launch):
    done = launch("""
    if __name__ == "__main__":
        for x in torch.utils.data.DataLoader([batch()] * 2, num_workers=1, multiprocessing_context="spawn"):
            model(x).sum().backward()
        raise KeyboardInterrupt
    """)
    assert done.returncode == -2 and "KeyboardInterrupt\nnantrace: 2 steps checked, and none failed" in done.stderr


def test_a_collapse_and_an_unwritable_folder(run):
    source = LOOP.replace("scaler.update()", "scaler.update(2.0**30)").replace("range(20)", "range(50)")
    done = run(source, "-o", "train.py/reports", "train.py")
    assert done.returncode == 7 and "skipped 32 steps in a row" in done.stderr  # a smaller scale would help
    assert done.stderr.count("routine") == 1 and "skipped 50 steps and stalled, which is not routine" in done.stderr


def test_a_script_with_no_module_and_no_optimizer(run):
    source = """
    import torch
    w = torch.tensor(3.0, requires_grad=True)
    for _ in range(4):
        w.sqrt().backward()
        w.data -= 1
    """
    assert run(source, start="").found == [(3, ("backward", None, "sqrt", "division_by_zero"))]


def test_a_long_evaluation_stays_flat_and_its_bad_metric_is_reported_once(run):
    done = run("""
    import gc
    optimizer, counts = torch.optim.SGD(model.parameters(), lr=0.01), []
    for epoch in range(3):
        model(batch()).sum().backward()
        optimizer.step()
        with torch.set_grad_enabled(epoch == 1):
            for index in range(4000):
                model(batch(index == 5)).mean().item()
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert max(counts) - min(counts) < 30_000, counts
    """)
    assert (done.returncode, done.found) == (0, [(1, FAULT)]), done.stderr


def test_a_script_that_dies_of_a_nan_shows_its_traceback_first(run):
    done = run("torch.distributions.Normal(model(batch(True)), 1)")
    assert (done.returncode, done.found) == (1, [(0, FAULT)]) and nantrace.__path__[0] + os.sep not in done.stderr
    assert done.stderr.index("ValueError") < done.stderr.index("NaN born in log")


def test_each_rank_saves_its_report(launch):
    source = """
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
    sys.argv += ["12"] * torch.distributed.get_rank()
    """
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29641")
    done = launch(textwrap.dedent(source) + LOOP, launcher=(*launcher, "-m", "nantrace", "run"))
    assert [(r.rank, r.step, r.origin.cause) for r in done.reports] == [(0, 12, "other_rank"), (1, 12, "domain")]


TRAINERS = {
    "lightning": """
    import lightning

    class Task(lightning.LightningModule):
        def training_step(self, x):
            return self.net(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    task = Task()
    task.net = model
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, logger=False)
    trainer.fit(task, torch.utils.data.DataLoader([batch(i == 7) for i in range(12)]))
    """,
    "transformers": """
    import transformers

    class Task(nn.Module):
        def forward(self, x):
            return {"loss": self.net(x).square().mean()}

    class Data(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"x": batch(i == 7)} for i in range(12))

    task = Task()
    task.net = model
    options = dict(use_cpu=True, max_steps=6, per_device_train_batch_size=1, gradient_accumulation_steps=2)
    transformers.Trainer(task, transformers.TrainingArguments("out", **options), train_dataset=Data()).train()
    """,
    "accelerate": """
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16")
    task, optimizer = accelerator.prepare(nn.ModuleDict({"net": model}), torch.optim.Adam(model.parameters()))
    for i in range(12):
        with accelerator.accumulate(task):
            accelerator.backward(model(batch(i == 7)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    """,
}


@pytest.mark.parametrize("package", TRAINERS)
def test_trainers_with_gradient_accumulation(run, package):
    pytest.importorskip(package)
    done = run(TRAINERS[package])
    assert (done.returncode, done.found) == (1, [(3, ("forward", "net.log", "log", "domain"))]), done.stderr


@pytest.mark.parametrize(
    "words",
    [
        ["absent.py"],
        ["-m", "absent.train"],
        ["--from-step", "x", "train.py"],
        ["-o", "x"],
        ["--strict", "--keep-going", "train.py"],
        ["--strict", "--rescue", "train.py"],
    ],
)
def test_bad_input_gets_one_line(run, words):
    done = run("", *words)
    assert done.returncode == 2 and done.stderr.startswith("nantrace: ") and done.stderr.count("\n") == 1


def test_a_script_that_uses_nantrace_itself_goes_on(run):
    done = run("""
    import nantrace
    with nantrace.trace(model) as report:
        model(batch(True)).sum().backward()
    print(report.origin.module)
    """)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (0, "log\n", 1)


def test_trace_names_modules_after_their_outermost_owner():
    owner = nn.ModuleDict({"body": chain(a=linear(1.0), b=linear(2e4))})
    teacher, other, scaler = linear(1.0), linear(1.0), torch.amp.GradScaler("cpu")
    with nantrace.trace() as report:
        with half_autocast():
            target = other(teacher(torch.ones(4)))
            loss = nn.MSELoss()(owner["body"](torch.ones(4)), target)
        scaler.scale(loss).backward()
    assert list(report.layers) == ["Linear", "Linear_2", "body", "body.a", "body.b", "MSELoss"]
    assert blamed(report) == ("forward", "body.b", "mm", "overflow") and "the scaler skips each step" in verdict(report)
    assert ("body.a", "body.b") in report.graph.edges


def test_trace_with_nothing_to_find():
    with nantrace.trace() as report:
        torch.ones(3).sum()
    assert report.status == "incomplete"
    weight = torch.ones(3, requires_grad=True)
    with nantrace.trace(ops=False) as report:
        Apply(torch.exp)(weight).sum().backward()
    assert (report.status, list(report.layers)) == ("healthy", [""])


@pytest.mark.parametrize("steps", [1, 6])
def test_warnings_keep_the_scripts_file_and_line(run, steps):
    """The first is given in Python, and the second in C++. The first steps are also traced."""
    source = f"""
    train({steps} - 1)
    for step in range(2):
        nn.functional.mse_loss(model(batch()), torch.ones(3))
        nn.functional.mse_loss(model(batch()), torch.ones(3))
        torch.ones(2, 2, 2).T
        torch.ones(1).std()
        nn.functional.softmax(batch())
    """
    done = run(source)
    plain = forked_without_nantrace(done.folder, (done.folder / "train.py").read_text())
    places = [re.findall(r"(\w+\.py:\d+): UserWarning", each.stderr) for each in (done, plain)]
    assert places[0] == places[1] and len(places[0]) == 5


def test_meta_tensors_are_no_error(run):
    done = run("with torch.device('meta'), torch.no_grad():\n    nn.Linear(4, 2)(torch.empty(3, 4)).sum()\ntrain(4)")
    assert "4 steps checked, and none failed" in done.said


def test_fabrics_wrapper_is_left_out_of_the_names(run):
    pytest.importorskip("lightning")
    done = run("""
    import lightning
    net = lightning.Fabric(accelerator="cpu").setup_module(model)
    train(9, lambda step: net(batch(step == 6)).square().mean())
    """)
    assert done.found == [(6, FAULT)]


@pytest.mark.parametrize("bad", [0, 1])
def test_bad_data_is_named_in_any_fold(run, bad):
    done = run(f"""
    for fold in range(2):
        rows = torch.rand(8, 4) / (fold != {bad})
        net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        train(5, lambda step: net(rows).square().mean(), net)
        net(rows).mean().item()
    """)
    assert done.found == [(5 * bad, ("forward", None, "div", "division_by_zero"))], done.stderr


def test_a_scaler_passes_any_keyword_on_to_the_optimizer(run):
    done = run("""
    class Mine(torch.optim.SGD):
        def step(self, step, scaler):
            print(step, scaler)
    scaler = torch.amp.GradScaler("cpu", 4.0)
    scaler.scale(model(batch()).mean()).backward()
    scaler.step(Mine(model.parameters()), step=3, scaler=4)
    """)
    assert (done.returncode, done.stdout) == (0, "3 4\n"), done.stderr


def test_the_history_has_each_steps_loss_unscaled(run):
    done = run("""
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-3), torch.amp.GradScaler("cpu", 64.0)
    for step in range(3):
        optimizer.zero_grad()
        for part in (1.0, 2.0):
            scaler.scale((model(batch(step == 2)).mean() * 0 + part) / 2).backward()
        scaler.step(optimizer)
        scaler.update()
    """)
    assert [moment.loss for moment in done.reports[0]._diagnosis.history] == [1.5, 1.5, None]


def test_debug_topics_tell_what_was_decided_and_why(launch, monkeypatch):
    source = "train(3, lambda step: model(batch(step == 2)).square().mean())"
    monkeypatch.setenv("NANTRACE_DEBUG", "steps, hooks")
    said = launch(source).said
    assert "READY -> CHECKING" in said and "step 2: STOP, since the optimizer" in said and "patched torch.nn:" in said
    monkeypatch.setenv("NANTRACE_DEBUG", "step")
    done = launch(source)
    assert done.returncode == 2 and "steps,hooks,ranks" in done.stderr


@pytest.mark.parametrize("is_data", [False, True])
def test_a_fault_is_named_though_an_earlier_micro_batch_overflows_at_the_scale(run, is_data):
    done = run(f"""
    data = [batch(), torch.from_numpy(batch(True).log().numpy().copy()) if {is_data} else batch(True)]
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu", 2.0**20)
    model.drop = nn.BatchNorm1d(4)
    for part in range(2):
        with torch.autocast("cpu", torch.float16):
            loss = model(data[part]).float().square().mean()
        if part == 0:
            scaler.scale(loss).backward()
    scaler.step(optimizer)
    """)
    (report,) = done.reports
    assert report.origin.cause != "loss_scale" and report.fix.fails_in_fp32, done.stderr


def test_run_counts_steps_under_a_scaler_that_replaces_its_parents_methods(tmp_path):
    source = """
    import os
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    scaler, optimizer = ShardedGradScaler("cpu", init_scale=4.0), torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(9):
        optimizer.zero_grad()
        scaler.scale(model(batch(bad=step == 4)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    """
    done = scripts.forked(tmp_path, source, "--keep-going", "train.py")
    assert done.found == [(4, scripts.FAULT)] and "9 steps" in done.said, done.stderr
