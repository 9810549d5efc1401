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


def test_a_sound_step_ends_the_script_with_status_0(compare):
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


def test_a_script_that_ends_first_says_how_many_steps_it_had(compare):
    done = compare("train(2)")
    assert (done.returncode, done.reports) == (2, []) and "ended after 2 steps" in done.said
