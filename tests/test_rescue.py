"""The fix that a run's report carries, and `--rescue`, which applies it."""

import re
import textwrap
from functools import partial

import pytest
import torch
from helpers import assert_identical, chain, half_autocast, linear, watched_steps
from scripts import forked, launched
from torch import nn

import nantrace
from nantrace._cli import main
from nantrace._monitor import search

# From step `loud` on, `one` and `two` both overflow in fp16, and the norms after them would have coped.
NETWORK = """
import sys, torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential()
model.one, model.between, model.drop = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1)
model.two, model.after, model.head = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)
nn.init.normal_(model.one.weight, std=300)
# the model is built

def batch(step, loud=1e9, broken=()):
    x = torch.randn(16, 4, generator=torch.Generator().manual_seed(step))
    y = x.sum(1, keepdim=True)
    return x * (500 if step >= loud else 1), y * float("nan") if step in broken else y

def compute_loss(x, y, net=None):
    with torch.autocast("cpu", torch.float16):
        return ((net or model)(x).float() - y).square().mean()

def train(steps, net=None, loss_of=compute_loss, **faults):
    optimizer, scaler = torch.optim.Adam(model.parameters(), 2e-2), torch.amp.GradScaler("cpu", init_scale=16.0)
    for step in steps:
        optimizer.zero_grad()
        loss = loss_of(*batch(step, **faults), net)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return loss.item()

def is_sound():
    return all(value.isfinite().all() for value in model.state_dict().values())
"""
SAVE = "torch.save(model.state_dict(), 'weights.pt')"
ONES = torch.ones(2, 4)


@pytest.fixture
def run(tmp_path):
    return partial(forked, tmp_path, start=NETWORK)


def network():
    made = {}
    exec(NETWORK, made)
    return made


def pasted(lines):
    return NETWORK.replace("# the model is built", str(lines))


def test_the_fix_is_proven_after_the_verdict_and_not_applied(run, tmp_path):
    done = run("print('once')\ntrain(range(20), loud=6)")
    (report,) = done.reports
    assert (done.returncode, done.stdout, report.step) == (1, "once\n", 6), done.stderr
    assert (report.fix.fp32_modules, report.fix.verified) == (["one"], True)
    assert done.said.index("inf born in one") < done.said.index("nantrace.keep_fp32(model, ['one'])")
    assert done.said.count("keep_fp32(") == 1 and "rescue" not in done.said

    mended = forked(
        tmp_path, "print(train(range(20), loud=6) < 9)", "-o", "again", "train.py", start=pasted(report.fix)
    )
    assert (mended.returncode, mended.stdout) == (0, "True\n") and "none failed" in mended.said


def test_the_fix_covers_every_layer_that_overflows(run):
    done = run("model.between.weight.data.fill_(3000)\nnn.init.normal_(model.two.weight, std=30)\ntrain([6], loud=6)")
    assert done.reports[0].fix.fp32_modules == ["one", "two"]


def test_the_names_to_paste_are_those_of_the_model_before_it_was_wrapped(run):
    source = """
    import peft
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["head"]))
    train(range(9), wrapped, loud=6)
    """
    pytest.importorskip("peft")
    assert "nantrace.keep_fp32(model, ['one'])" in run(source).said


@pytest.mark.parametrize("bound", ["encoder = model[:3]", "parts = [model[:3]]"])
def test_of_two_models_the_fix_names_the_one_that_it_is_for(run, bound):
    source = f"""
    {bound}
    head = nn.Sequential(*model[3:], nn.Linear(1, 999), nn.Linear(999, 1))
    del model
    first = lambda: globals().get("encoder") or parts[0]
    optimizer = torch.optim.SGD([*first().parameters(), *head.parameters()])
    compute_loss(*batch(0, loud=0), lambda x: head(first()(x))).backward()
    optimizer.step()
    """
    variable = "encoder" if "encoder" in bound else "your_sequential"
    assert f"nantrace.keep_fp32({variable}, ['one'])" in run(source).said


def test_a_run_with_no_scaler_is_not_told_to_take_one(run):
    done = run("compute_loss(*batch(0, loud=0)).backward()")
    assert "keep_fp32(model, ['one'])" in done.said and "GradScaler(" not in done.said


def test_a_fix_for_an_odd_batch_says_that_the_model_will_learn_from_it(run):
    assert "If it is bad data, remove it" in str(run("train(range(21), loud=20)").reports[0].fix)


def test_a_bug_gets_no_precision_fix(run):
    done = run("train(range(9), broken=[5])", "--keep-going", "train.py")
    fix = done.reports[0].fix
    assert (fix.fails_in_fp32, fix.verified, fix.fp32_modules) == (True, False, [])
    assert "fails in fp32" in done.said and "keep_fp32" not in done.said


def test_a_rescue_applies_the_fix_drops_a_bad_batch_and_sums_up(run):
    done = run("model.drop.p = 0\nprint(train(range(60), loud=6, broken=[20]))", "--rescue", "train.py")
    plain = network()
    plain["model"].drop.p = 0
    in_fp32 = plain["train"](
        sorted(set(range(60)) - {6, 7, 8, 9, 20}),
        loss_of=lambda x, y, _: (plain["model"](x) - y).square().mean(),
        loud=6,
    )
    assert (done.returncode, float(done.stdout)) == (0, pytest.approx(in_fp32, rel=0.05)), done.stderr
    assert done.said.count("From now on one runs in fp32") == 1
    assert (
        "kept 1 module in fp32 and dropped 5 steps (6, 7, 8, 9, 20)" in done.said and "scaler skipped" not in done.said
    )
    assert "left non-finite" not in str(done.reports[0])
    assert (
        "    import nantrace\n    nantrace.keep_fp32(model, ['one'])\n" in done.stderr.partition("The rescue kept")[2]
    )


def test_a_dropped_step_leaves_the_run_as_if_its_batch_had_never_come(run, tmp_path):
    assert run(f"model.drop.p = 0\ntrain(range(9), broken=[5])\n{SAVE}", "--rescue", "train.py").returncode == 0
    plain = network()
    plain["model"].drop.p = 0
    plain["train"]([0, 1, 2, 3, 4, 6, 7, 8])
    assert_identical(dict(torch.load(tmp_path / "weights.pt")), dict(plain["model"].state_dict()))


def test_a_healthy_run_is_the_same_bit_for_bit(run, tmp_path):
    done = run(f"train(range(30))\n{SAVE}", "--rescue", "train.py")
    plain = network()
    plain["train"](range(30))
    assert_identical(dict(torch.load(tmp_path / "weights.pt")), dict(plain["model"].state_dict()))
    assert "none failed" in done.said and "rescue" not in done.said


def test_a_bug_in_every_step_ends_the_run_with_finite_weights(run):
    source = "try: train(range(99), broken=range(4, 99))\nfinally: print(is_sound())"
    done = run(source, "--rescue", "train.py")
    assert (done.returncode, done.stdout) == (1, "True\n") and "32 steps in a row have failed" in done.said


def test_compiled_code_stays_compiled(run):
    source = """
    ran = []
    def backend(graph, inputs):
        return lambda *operands: ran.append(1) or graph(*operands)
    net = torch.compile(model, backend=backend)
    train(range(12), net, loud=6)
    ran.clear()
    print(train(range(12, 17), net, loud=6) < 9, len(ran))
    """
    done = run(source, "--rescue", "train.py")
    assert (done.returncode, done.stdout) == (0, "True 5\n") and "kept 1 module" in done.said, done.stderr


def test_ranks_are_rescued_together_and_stay_alike(tmp_path):
    """Only rank 1 ever overflows."""
    source = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    net = nn.parallel.DistributedDataParallel(model)
    loss = train(range(14), net, loud=6 if dist.get_rank() else 1e9)
    mine = nn.utils.parameters_to_vector(model.parameters()).detach()
    both = [mine.clone(), mine.clone()]
    dist.all_gather(both, mine)
    sys.stdout.write(f"{torch.equal(*both) and is_sound() and loss < 9}\\n")
    """
    words = ["--rescue", "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py"]
    done = launched(tmp_path, source, *words, start=NETWORK)
    assert (done.returncode, done.stdout.split()[-2:]) == (0, ["True", "True"]), done.stderr
    assert done.said.count("The rescue kept 1 module in fp32 and dropped 4 steps (6, 7, 8, 9)") == 2


TRAINERS = {
    "transformers": """
        class Task(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = model
            def forward(self, x, y):
                return {"loss": compute_loss(x[0], y[0])}
        import transformers
        arguments = transformers.TrainingArguments(
            "out", use_cpu=True, max_steps=12, per_device_train_batch_size=1, save_strategy="no", disable_tqdm=True
        )
        data = [dict(zip("xy", batch(step, loud=4))) for step in range(12)]
        transformers.Trainer(Task(), arguments, train_dataset=data).train()
    """,
    "lightning": """
        import lightning
        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = model
            def training_step(self, data, index):
                return compute_loss(*data)
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, barebones=True)
        trainer.fit(Task(), torch.utils.data.DataLoader([batch(step, loud=4) for step in range(12)], batch_size=None))
    """,
    "accelerate": """
        import accelerate
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        net, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        for step in range(24):
            with accelerator.accumulate(net):
                accelerator.backward(compute_loss(*batch(step, loud=9), net))
                optimizer.step()
                optimizer.zero_grad()
    """,
}


@pytest.mark.parametrize("package", TRAINERS)
def test_under_a_trainer(run, package):
    pytest.importorskip(package)
    done = run(textwrap.dedent(TRAINERS[package]) + "print('sound', is_sound())", "--rescue", "train.py")
    assert done.returncode == 0 and "sound True" in done.stdout, done.stderr
    assert re.search(r"12 steps checked, and (\d) failed.* kept 1 module in fp32 and dropped \1 steps", done.said)


def watched_run(steps=12, **options):
    made = network()
    watched = nantrace.watch(made["compute_loss"], made["model"], **options)
    loss = made["train"](range(steps), loss_of=watched, loud=6)
    watched.close()
    return loss, watched.reports


def test_watch_rescues_only_on_request():
    loss, (report,) = watched_run(on_failure="rescue")
    assert loss < 9 and "From now on one runs in fp32" in str(report)
    loss, (report, *_) = watched_run()
    assert not loss < 9 and report.fix.verified


def test_a_search_that_is_cut_short_leaves_the_verdict_and_applies_nothing(monkeypatch):
    monkeypatch.setattr(search, "MOST_SECONDS", 0.0)
    _, (report, *_) = watched_run(on_failure="rescue")
    assert (report.origin.module, report.fix.verified) == ("one", False)
    assert "ran out of time" in str(report) and "From now on" not in str(report)


def test_a_search_that_runs_out_of_memory_leaves_the_verdict():
    made = network()

    def too_large_in_fp32(module, inputs, output):
        if output.dtype is torch.float32:
            torch.empty(1 << 50)

    made["model"].head.register_forward_hook(too_large_in_fp32)
    watched = nantrace.watch(made["compute_loss"], made["model"])
    made["train"](range(7), loss_of=watched, loud=6)
    watched.close()
    (report,) = watched.reports
    assert (report.origin.module, report.fix.verified) == ("one", False) and "ran out of memory" in str(report)


def test_show_tells_a_folder_in_order(run, tmp_path, capsys):
    run("train(range(30), loud=20, broken=[5])", "--rescue", "train.py")
    assert main(["show", str(tmp_path / "nan-reports")]) == 0
    story, first = capsys.readouterr().out.split("\n\n")
    told = [
        "step 5: ",
        "dropped this step",
        "step 20: inf born in one",
        "A fix was verified",
        "From now on one runs in fp32",
    ]
    assert sorted(told, key=story.index) == told
    assert first.startswith("The earliest is step-000005.json:\nStep 5: ")


def test_a_lone_overflow_is_dropped_and_gets_no_fix(run):
    done = run("for step in range(40):\n    train([step], loud=0 if step % 10 == 5 else 1e9)", "--rescue", "train.py")
    assert done.returncode == 0 and "The rescue dropped 4 steps (5, 15, 25, 35)." in done.said, done.stderr
    assert done.reports[0].fix.verified and "From now on" not in done.said


def test_a_script_that_skips_each_bad_loss_itself_gets_the_fix_too(run):
    source = """
    optimizer, model.between, model.after = torch.optim.SGD(model.parameters(), 1e-3), nn.LayerNorm(8), nn.Identity()
    for step in range(14):
        optimizer.zero_grad()
        loss = compute_loss(*batch(step, loud=5))
        if loss.isfinite():
            loss.backward()
            optimizer.step()
    print(loss.isfinite().item())
    """
    done = run(source, "--rescue", "train.py")
    assert (done.returncode, done.stdout) == (0, "True\n") and "From now on one runs in fp32" in done.said, done.stderr


def test_the_gradients_of_a_dropped_step_can_be_read(run):
    done = run("train([5], broken=[5])\nprint(model.head.weight.grad.abs().sum().item())", "--rescue", "train.py")
    assert (done.returncode, done.stdout) == (0, "0.0\n"), done.stderr


def test_a_runs_fix_names_the_layer_that_an_adapter_has_wrapped():
    class Adapter(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.base_layer = layer

        @property
        def weight(self):
            return self.base_layer.weight

        def forward(self, x):
            return self.base_layer(x)

    model = chain(up=Adapter(linear(3e4)))

    def compute_loss(step):
        with half_autocast():
            return model(ONES).float().mean()

    (report,) = watched_steps(model, compute_loss, 1).reports
    assert report.origin.module == "up.base_layer"
    assert re.search(r"keep_fp32\(model, \[.up.\]\)", str(report.fix))
