"""Builds training scripts from common habits, and compares `nantrace run` on each with plain Python.

python tests/habits.py --count 500   # many more than test_habits.py runs
python tests/habits.py --show 12     # print that script
"""

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path
from textwrap import indent
from typing import NamedTuple

import torch
from scripts import forked, forked_without_nantrace

LAYERS = {
    "tanh": "nn.Tanh()",
    "batch norm": "nn.BatchNorm1d(10)",
    "dropout": "nn.Dropout(0.1)",
    "spectral norm": "nn.utils.parametrizations.spectral_norm(nn.Linear(10, 10))",
    "recomputed": "Recomputed()",
    "saved mask": "GrowingMask()",
    "mask in a parameter": "Gate()",
    "frozen statistics": "Whiten()",
    "unregistered layer": "Holder(nn.LayerNorm(10, elementwise_affine=False))",
}
# Autocast's dtype, the call of backward, and the lines around an optimizer's step.
PRECISIONS = {
    "fp32": (None, "loss.backward()", "{step}"),
    "bf16": (torch.bfloat16, "loss.backward()", "{step}"),
    "scaler": (torch.float16, "scaler.scale(loss).backward()", "for o in optimizers: scaler.step(o)\nscaler.update()"),
    "scaler and clipping": (
        torch.float16,
        "scaler.scale(loss).backward()",
        "for o in optimizers: scaler.unscale_(o)\nnn.utils.clip_grad_norm_(weights, 5.0)\n"
        "for o in optimizers: scaler.step(o)\nscaler.update()",
    ),
    "own scaler": (
        torch.float16,
        "(loss * state.scale).backward()",
        "if gradients_are_finite():\n    for w in weights: w.grad.div_(state.scale)\n"
        "    {step}\nelse:\n    state.scale /= 4",
    ),
}
EACH = "for o in optimizers: o.step()"
UPDATES = {
    "sgd": ("[optim.SGD(weights, 0.03, momentum=0.5)]", EACH),
    "fused adam": ("[optim.Adam(weights, 0.01, fused=True)]", EACH),
    "rprop": ("[optim.Rprop(weights, 0.003)]", EACH),
    "two optimizers": ("[optim.Adam(weights[:2], 0.01), optim.SGD(weights[2:], 0.03)]", EACH),
    "one for each weight": ("[optim.Adagrad([w], 0.05) for w in weights]", EACH),
    "subclass that skips": ("[Skipping(weights, 0.03)]", EACH),
    "subclass that does not": ("[Signed(weights)]", EACH),
    "lookahead": ("[Lookahead(optim.SGD(weights, 0.03))]", EACH),
    "hook that repairs": ("[with_a_repair_hook(optim.SGD(weights, 0.03))]", EACH),
    "by hand": ("[]", "update_by_hand()"),
    "closure": ("[optim.SGD(weights, 0.03)]", None),
    "lbfgs": ("[optim.LBFGS(weights, 0.1, max_iter=3)]", None),
    "inside backward": ("stepping_inside_backward()", "pass"),
}
# Before backward, and before the update.
GUARDS = {
    "none": ("pass", "pass"),
    "skips on the loss": ("if not math.isfinite(loss.item()): continue", "pass"),
    "skips on the gradients": ("pass", "if not gradients_are_finite(): continue"),
    "clears": ("pass", "if not gradients_are_finite(): model.zero_grad(set_to_none=False)"),
    "repairs": ("pass", "for w in weights: torch.nan_to_num_(w.grad, 0.0, 0.0, 0.0)"),
}
EXTRAS = {
    "none": "pass",
    "validates": "if step % 3 == 0: log.append(held_out_error())",
    "averages": "update_the_average()",
    "reads gradients": "log.append(sum(w.grad.isfinite().sum().item() for w in weights if w.grad is not None))",
    "collects garbage": "if step % 7 == 2: gc.collect(0)",
    "keeps the best": "best = copy.deepcopy(model.state_dict())",
    "reloads itself": "model.load_state_dict(model.state_dict())",
    "builds a metric": "log.append(nn.L1Loss()(torch.rand(3), torch.rand(3)).item())",
}
SAVES = {
    "state_dict": 'torch.save(model.state_dict(), "last.pt")',
    "with the optimizers": 'torch.save(model.state_dict() | {"o": [o.state_dict() for o in optimizers]}, "last.pt")',
    "bare weights": 'torch.save(dict(enumerate(w.detach() for w in weights)), "last.pt")',
}
FAULTS = {
    "none": "pass",
    "nan in the data": "rows[1, 1] = math.nan",
    "inf in a label": "wanted[2] = math.inf",
    "huge value": "rows[0, 0] = 2e5",
    "log of zero": "floor = 0.0",
    "root of zero": "gap = 0.0",
    "nan rate": "state.rate = math.nan",
}
OPTIONS = ["", "", "", "--rescue", "--rescue", "--keep-going", "--strict"]

DEFINITIONS = """
import copy, gc, hashlib, math, os, signal, types
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

class Recomputed(nn.Linear):
    def __init__(self):
        super().__init__(10, 10)
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True).tanh()

class GrowingMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.zeros(1, 1))
    def forward(self, x):
        if len(self.mask) < len(x):
            self.mask = torch.full((len(x), len(x)), -math.inf).triu(1)
        return x + (self.mask[: len(x), : len(x)] + x[:, :1].float()).softmax(1).to(x.dtype) @ x.tanh()

class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask = nn.Parameter(torch.tensor([0.0] * 9 + [-math.inf]), requires_grad=False)
    def forward(self, x):
        return x * (x + self.mask).sigmoid().to(x.dtype)

class Whiten(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(10), requires_grad=False)
    def forward(self, x):
        if self.training:
            self.mean.data = 0.99 * self.mean + 0.01 * x.detach().float().mean(0).tanh()
        return x - self.mean.to(x.dtype)

class Holder(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layers = [layer]
    def forward(self, x):
        return self.layers[0](x)

class Skipping(optim.SGD):
    def step(self):
        if gradients_are_finite():
            super().step()

class Signed(optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, dict(lr=0.01))
    @torch.no_grad()
    def step(self):
        for w in self.param_groups[0]["params"]:
            mean = self.state[w].setdefault("mean", torch.zeros_like(w)).lerp_(w.grad, 0.5)
            w -= self.param_groups[0]["lr"] * mean / (mean.abs() + 1e-3)

class Lookahead(optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.slow = inner, [w.detach().clone() for w in weights]
    @torch.no_grad()
    def step(self):
        self.inner.step()
        for w, slow in zip(weights, self.slow):
            w.copy_(slow.lerp_(w, 0.8))

def with_a_repair_hook(optimizer):
    def repair(*_):
        for w in weights:
            w.grad.nan_to_num_(0.0, 0.0, 0.0)
    optimizer.register_step_pre_hook(repair)
    return optimizer

def stepping_inside_backward():
    own = {w: optim.SGD([w], 0.03) for w in weights}
    for w in weights:
        w.register_post_accumulate_grad_hook(lambda w: own[w].step() or own[w].zero_grad())
    return list(own.values())

def gradients_are_finite():
    return all(w.grad.isfinite().all() for w in weights)

def update_by_hand():
    for w in weights:
        w.data.sub_(w.grad * 0.03 * state.rate)

@torch.no_grad()
def update_the_average():
    for mean, w in zip(average.parameters(), model.parameters()):
        if w.requires_grad:
            mean.lerp_(w, 0.2)

@torch.no_grad()
def held_out_error():
    model.eval()
    error = (model(held_out) - held_out[:, :2]).square().mean().item()
    model.train()
    return error

def count_the_pass(module, args):
    os.write(passes, b".")
    if os.fstat(passes).st_size == state.signal_at_pass:
        os.kill(os.getpid(), signal.SIGUSR1)
"""
TRAINING = """
torch.manual_seed({seed})
model, held_out = nn.Sequential(nn.Linear(5, 10), {layer}, nn.Linear(10, 2)), torch.randn(8, 5)
weights, log = [w for w in model.parameters() if w.requires_grad], []
average = copy.deepcopy(model)
model.state = state = types.SimpleNamespace(scale=2.0**19, rate=1.0, must_stop=False, signal_at_pass=-1)
optimizers, dtype = {optimizers}, {dtype}
scaler = torch.amp.GradScaler("cpu", 2.0**18)
passes = os.open("passes", os.O_CREAT | os.O_WRONLY | os.O_TRUNC)
model[0].register_forward_pre_hook(count_the_pass)
signal.signal(signal.SIGUSR1, lambda number, frame: setattr(state, "must_stop", True))

def accumulate(batches):
    model.zero_grad(set_to_none={to_none})
    for rows, wanted, floor, gap in batches:
        with torch.autocast("cpu", dtype or torch.bfloat16, enabled=bool(dtype)):
            outputs = model(rows).float()
        loss = (outputs - wanted).square().mean() - 0.01 * (floor / (1 + outputs.square())).log().mean()
        loss = (loss + 0.01 * (gap * (1 + outputs.square())).sqrt().mean()) / len(batches)
        log.append(loss.item())
        {before_backward}
        {backward}
    return loss

def train():
    for step in range(20):
        if step == {last_bad_step} + 1 and {is_signalled} and os.fstat(passes).st_size < state.signal_at_pass:
            state.signal_at_pass = -1
            os.kill(os.getpid(), signal.SIGUSR1)  # nothing was run again
        if state.must_stop:
            break
        batches = []
        for part in range({parts}):
            rows, floor, gap = torch.randn(8, 5), 1.0, 1.0
            wanted = rows[:, :2].clone()
            if {bad_step} <= step <= {last_bad_step} and part == {bad_part}:
                {fault}
            batches.append((rows, wanted, floor, gap))
        if step == {last_bad_step} and {is_signalled}:  # in the first pass after the step's own
            state.signal_at_pass = os.fstat(passes).st_size + len(batches) + 1
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] *= state.rate
{update}
        {extra}
        if step % {saves_every} == 0:
            {save}

{save}
try:
    train()
    {save}
finally:
    {on_the_way_out}
values = [value for name, value in model.state_dict().items() if "mask" not in name]
print("finite" if all(value.isfinite().all() for value in values) else "corrupted")
print("finite losses" if all(map(math.isfinite, log)) else "bad losses")
print(held_out_error())
print(hashlib.sha1(repr((log, [value.tolist() for value in values], state.must_stop)).encode()).hexdigest())
"""


class Habits(NamedTuple):
    layer: str
    precision: str
    update: str
    guard: str
    extra: str
    save: str
    fault: str
    option: str
    bad_step: int
    bad_steps: int
    parts: int
    to_none: bool
    saves_every: int
    saves_in_finally: bool
    is_signalled: bool

    @property
    def make_sense(self):
        has_a_scaler = self.precision not in ("fp32", "bf16")
        if self.update in ("closure", "lbfgs", "inside backward"):
            return not has_a_scaler and self.guard == "none" and not (self.is_signalled and self.update == "lbfgs")
        if self.update == "by hand" and self.precision.startswith("scaler"):
            return False
        # A guard that hides bad gradients from a scaler keeps the scale from ever coming down.
        return not has_a_scaler or self.guard in ("none", "skips on the loss")


def habits_of(number):
    pick = random.Random(number).choice
    tables = (LAYERS, PRECISIONS, UPDATES, GUARDS, EXTRAS, SAVES, FAULTS)
    choices = (*map(list, tables), OPTIONS, [0, 2, 8, 13, 19], [1, 1, 3], [1, 1, 2], [True, False], [1, 6])
    while not (habits := Habits(*map(pick, (*choices, [True, False], [False, False, True])))).make_sense:
        pass
    return habits


def source_of(habits, number):
    dtype, backward, around = PRECISIONS[habits.precision]
    optimizers, step = UPDATES[habits.update]
    before_backward, before_update = GUARDS[habits.guard]
    if step is None:
        update = "optimizers[0].step(lambda: accumulate(batches))"
    else:
        update = (
            f"accumulate(batches)\nif weights[0].grad is None: continue\n{before_update}\n{around.format(step=step)}"
        )
    if habits.update == "inside backward":
        update = "accumulate(batches)"
    parts = habits._asdict() | {
        "seed": number,
        "layer": LAYERS[habits.layer],
        "optimizers": optimizers,
        "dtype": dtype,
        "backward": backward,
        "before_backward": before_backward,
        "update": indent(update, " " * 8),
        "extra": EXTRAS[habits.extra],
        "save": SAVES[habits.save],
        "on_the_way_out": SAVES[habits.save] if habits.saves_in_finally else "pass",
        "fault": FAULTS[habits.fault],
        "bad_part": number % habits.parts,
        "last_bad_step": habits.bad_step + habits.bad_steps - 1,
    }
    return DEFINITIONS + TRAINING.format(**parts)


def has_a_finite_checkpoint(folder):
    saved = torch.load(folder / "last.pt")
    return all(value.isfinite().all() for name, value in saved.items() if name != "o" and "mask" not in str(name))


def difference(number, folder):
    """How the run under nantrace falls short of what plain Python shows, or None."""
    habits = habits_of(number)
    source = source_of(habits, number)
    plain = forked_without_nantrace(folder, source)
    assert plain.returncode == 0, plain.stderr
    model, losses, error, _ = plain.stdout.splitlines()
    done = forked(folder, source, *habits.option.split(), "train.py", start="")
    is_the_same = (done.returncode, done.stdout) == (0, plain.stdout)
    has_failed = any(report.status == "non_finite" for report in done.reports)

    if "Traceback" in done.stderr or "nantrace could not" in done.stderr:
        return "an error of nantrace's own"
    if model == "corrupted" or losses == "bad losses":
        if not has_failed or "none failed" in done.stderr:
            return "a failure was not reported"
    if habits.fault == "none" and (done.reports or "none failed" not in done.stderr):
        return "a healthy run was not called so"
    if habits.option == "--keep-going" or not has_failed or (model == "finite" and not habits.option):
        return None if is_the_same else "the run was changed"
    if not has_a_finite_checkpoint(folder):
        return "the checkpoint is corrupted"
    if habits.option != "--rescue":
        return None if done.returncode == 1 else "the run was not stopped"
    if done.returncode == 0 and not done.stdout.startswith("finite"):
        return "the rescue ended with status 0 and a corrupted model"
    if model == "finite" and (done.returncode or float(done.stdout.splitlines()[2]) > 2 * float(error) + 0.1):
        return "the rescue did worse than no rescue"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--show", type=int, metavar="N")
    given = parser.parse_args()
    if given.show is not None:
        return print(source_of(habits_of(given.show), given.show))
    os.environ.update(NANTRACE_STRICT="1", OMP_NUM_THREADS="1")
    wrong = 0
    for number in range(given.first, given.first + given.count):
        with tempfile.TemporaryDirectory() as folder:
            if found := difference(number, Path(folder)):
                wrong += 1
                print(f"{number}: {found}: {', '.join(map(str, habits_of(number)))}", flush=True)
    print(f"{given.count - wrong} of {given.count} scripts agree with Python")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
