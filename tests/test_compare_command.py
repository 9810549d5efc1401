"""`nantrace compare`, on a script that is not edited."""

from functools import partial

import pytest
from scripts import forked

START = """
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential()
model.body, model.act, model.head = nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8)

def train(steps, micro_batches=1, rate=1e-3, autocast=True):
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    for step in range(steps):
        for _ in range(micro_batches):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                logits = model(torch.randn(32, 16).to(model.body.weight.dtype))
            nn.functional.cross_entropy(logits.float(), torch.randint(8, (32,))).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(step)
"""


@pytest.fixture
def compare(tmp_path):
    return partial(forked, tmp_path, start=START, command="compare")


def test_a_finite_step_ends_the_script_with_status_0(compare):
    done = compare("try: train(9)\nfinally: print('finally')")
    assert (done.returncode, done.stdout) == (0, "0\n1\n2\nfinally\n"), done.stderr
    assert [(report.step, report.status) for report in done.reports] == [(3, "healthy")]


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_logits_with_a_large_offset_lose_their_digits(compare, micro_batches):
    done = compare(f"model.head.bias.data += 200\ntrain(9, {micro_batches})", "--step", "5", "train.py")
    (report,) = done.reports
    assert (done.returncode, report.step, report.origin.module, report.origin.cause) == (1, 5, "head", "rounding")
    assert report.fix.verified and "nantrace.keep_fp32(model, ['head'])" in done.said


def test_updates_that_are_lost(compare):
    done = compare("model.bfloat16()\ntrain(9, rate=1e-5, autocast=False)")
    assert (done.returncode, done.reports[0].origin.cause) == (1, "lost_update"), done.stderr


HIDDEN = """
class Norm(nn.Module):
    def forward(self, x):
        return x * (x * 900).square().mean(-1, keepdim=True).rsqrt() * 900
model.act = Norm()
model.half()
optimizer = torch.optim.SGD(model.parameters(), 1e-2)
for step in range(6):
    model(torch.randn(8, 16).half()).float().sub(1).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_hidden_overflow_is_no_underflow_and_no_finite_run(compare, tmp_path):
    origin = compare(HIDDEN).reports[0].origin
    assert (origin.module, origin.cause) == ("act", "overflow")
    assert "6 steps checked. As warned above, an overflow was hidden" in forked(tmp_path, HIDDEN, start=START).said


def test_one_optimizers_step_does_not_confirm_anothers(compare):
    source = """
    stuck = nn.Linear(16, 16).bfloat16()
    other = torch.optim.AdamW(stuck.parameters(), 1e-6)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(9):
        for net, each in ((stuck, other), (model, optimizer)):
            net(torch.randn(8, 16).to(next(net.parameters()).dtype)).float().square().mean().backward()
            each.step()
            each.zero_grad()
    """
    done = compare(source, "--step", "11", "train.py")
    assert (done.returncode, done.reports[0].status) == (1, "incomplete") and "updates were lost in bf16" in done.said
    assert "has 2 optimizers" in done.said and "--step 12" in done.said


def test_a_script_that_ends_first_says_how_many_steps_it_had(compare):
    done = compare("train(2)")
    assert (done.returncode, done.reports) == (2, []) and "ended after 2 steps" in done.said
