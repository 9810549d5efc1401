"""When a run began to go wrong, the runs that only look as if they had, and a run's last lines."""

import gc
import logging
import math
import re
import sys
from contextlib import closing
from types import FunctionType, ModuleType

import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, assert_identical, chain, state_of, verdict
from scripts import forked
from torch import nn

import nantrace


class Regression:
    """A noisy linear map to learn. `faults` maps a step to what is done to the run before it."""

    def __init__(self, optimizer=torch.optim.Adam, lr=0.02, size=32, noise=0.1, scale=None, **options):
        torch.manual_seed(0)
        self.model = chain(body=nn.Linear(8, 32), act=nn.ReLU(), head=nn.Linear(32, 2))
        self.optimizer = optimizer(self.model.parameters(), lr=lr, **options)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1.0, enabled=scale is not None)
        self.teacher, self.size, self.noise = torch.randn(8, 2) / 3, size, noise
        self.units, self.offset, self.clears, self.losses = 1.0, 0.0, True, []

    def batch(self):
        x = torch.randn(self.size, 8)
        return x * self.units, x @ self.teacher + self.offset + self.noise * torch.randn(self.size, 2)

    def loss(self, x, y):
        return F.mse_loss(self.model(x), y)

    def train(self, steps, faults=None, watched=True, **options):
        compute_loss = self.loss
        if watched:
            compute_loss = self.watcher = nantrace.watch(self.loss, self.model, scaler=self.scaler, **options)
        try:
            for step in range(steps):
                if step in (faults or {}):
                    faults[step](self)
                if self.clears:
                    self.optimizer.zero_grad()
                loss = compute_loss(*self.batch())
                self.scaler.scale(loss).backward()
                self.scaler.step(self.optimizer)
                self.scaler.update()
                self.losses.append(loss.item())
        finally:
            if watched:
                compute_loss.close()
        return compute_loss.reports if watched else None


def rate(value):
    return lambda run: run.optimizer.param_groups[0].update(lr=value)


def setting(**values):
    return lambda run: vars(run).update(values)


def both(first, second):
    return lambda run: (first(run), second(run))


def forget_the_state(run):
    run.optimizer.state.clear()


def make_a_new_optimizer(run):
    run.optimizer = type(run.optimizer)(run.model.parameters(), lr=run.optimizer.param_groups[0]["lr"])


def reset_the_head(run):
    run.model.head.reset_parameters()


def began(reports):
    return [(report.onset.step, report.onset.module, report.onset.cause) for report in reports if report.onset]


def figures(pattern, report):
    """The numbers that stand where `pattern` has a #."""
    found = re.search(re.escape(pattern).replace(r"\#", r"(-?[\d,.]*\d(?:e[-+]?\d+)?)"), verdict(report))
    assert found, verdict(report)
    return [float(each.replace(",", "")) for each in found.groups()]


# The causes


def test_a_jump_in_the_rate():
    run = Regression()
    (report,) = run.train(100, {80: rate(1.0)})
    assert (report.status, report.origin, began([report])) == ("diverging", None, [(80, None, "rate_jump")])
    assert "diverging since step 80, when the learning rate jumped" in verdict(report)
    assert figures("The learning rate went from # to # at step #", report) == [0.02, 1, 80]
    usual, worst, step = figures("The loss had been about #, and reached # at step #", report)
    assert min(run.losses[30:80]) < usual < max(run.losses[30:80])
    assert worst == pytest.approx(run.losses[int(step)], rel=0.01) == max(run.losses[80 : report.step + 1])
    assert "fix Not tested: Check the schedule" in verdict(report)


def test_a_large_jump_whose_harm_shows_only_with_the_next_data():
    """As in reinforcement learning, where many steps are taken on one rollout."""

    class Rollouts(Regression):
        rollout = None

        def batch(self):
            self.rollout = self.rollout or super().batch()
            return self.rollout

    run = Rollouts(lr=1e-4, size=4)
    (report,) = run.train(150, {60: rate(0.1), 140: setting(rollout=None, size=64)})
    assert began([report]) == [(60, None, "rate_jump")] and report.step > 140


@pytest.mark.parametrize("fault", [forget_the_state, make_a_new_optimizer])
def test_an_optimizer_that_lost_its_state(fault):
    (report,) = Regression(lr=0.05).train(140, {120: fault})
    assert began([report]) == [(120, None, "optimizer_reset")]
    assert "had state for 4 parameters. At step 120 it had state for 0." in verdict(report)
    assert "optimizer.state_dict()" in verdict(report)


def test_weights_that_were_replaced():
    (report,) = Regression().train(100, {80: reset_the_head})
    assert began([report]) == [(80, "head", "weights_replaced")]
    change, step = figures("A weight of head changed by #% between the last update and step #", report)
    assert change > 50 and step == 80
    assert "fix Not tested: Find what writes to the weights between steps" in verdict(report)


def test_gradients_that_are_never_cleared():
    (report,) = Regression(torch.optim.SGD, momentum=0.9).train(80, {40: setting(clears=False)})
    assert began([report]) == [(40, None, "stale_gradients")]
    assert figures("For # steps, every backward pass has added to the gradients", report) == [report.step - 39]
    assert "optimizer.zero_grad()" in verdict(report)


def test_a_batch_in_other_units():
    faults = {80: setting(units=20.0), 81: setting(units=1.0)}
    (report,) = Regression(torch.optim.SGD).train(100, faults)
    assert began([report]) == [(80, None, "bad_batch")]
    odd, usual = figures("contains a value of #. No earlier batch exceeded #", report)
    assert odd > 40 and 3 < usual < 6
    assert "fix Not tested: Look at the data of step 80" in verdict(report)


def test_a_scale_that_collapses():
    class WithAPenalty(Regression):
        has_a_penalty = False

        def loss(self, x, y):
            output = self.model(x)
            return F.mse_loss(output, y) + ((output * 0).sqrt().mean() if self.has_a_penalty else 0)

    (report,) = WithAPenalty(scale=2.0**8).train(45, {30: setting(has_a_penalty=True)})
    assert began([report]) == [(30, None, "scale_collapse")]
    assert "At step 30, the scaler began to skip every step. The loss scale has since gone from 2^8 to" in verdict(
        report
    )
    assert report.origin.op == "sqrt"  # the remedy stays that op's


@pytest.mark.parametrize("is_fused", [False, True])
def test_attention_logits_that_run_away(is_fused):
    """The answer is the mean of a sequence, which one-hot attention cannot give. A term of the loss sharpens it."""

    def attend(layer, x):
        query = key = (F.normalize(x, dim=2) * (layer.gain - 10).exp())[:, None]
        if is_fused:
            return F.scaled_dot_product_attention(query, key, x[:, None])[:, 0]
        return ((query @ key.mT).softmax(-1) @ x[:, None])[:, 0]

    class Averaging(Regression):
        pull = 0.0

        def batch(self):
            x = torch.randn(8, 6, 8)
            return x, x.mean(1, keepdim=True).expand_as(x)

        def loss(self, x, y):
            gain = self.model.attention.gain
            return F.mse_loss(self.model(x), y) - self.pull * (gain - gain.detach()).sum()

    run = Averaging()
    run.model = chain(attention=Apply(attend, gain=nn.Parameter(torch.tensor([11.5]))))
    run.optimizer = torch.optim.Adam(run.model.parameters(), lr=0.1, betas=(0.5, 0.9))
    (report,) = run.train(215, {110: setting(pull=10.0)})
    ((step, *found),) = began([report])
    assert found == ["attention", "attention_logits"] and step <= 110
    before, after = figures("The largest logit in attention went from # to #", report)
    assert before < 10 and after > 1000
    assert "(QK norm), or lower the learning rate (it is 0.1)" in verdict(report)


def test_a_rate_that_is_too_high_from_the_start():
    (report,) = Regression(torch.optim.SGD, lr=2.0).train(12)
    ((step, *found),) = began([report])
    assert found == [None, "diverging"] and step <= 3
    assert "settings and the value ranges of the batches were stable." in verdict(report)
    assert "fix Not tested: Lower the learning rate (it is 2)" in verdict(report)


# Runs that only look sick


def test_warm_restarts_are_silent():
    schedule = {step: rate(1e-5 + 0.03 * (1 + math.cos(math.pi * (step % 50) / 50))) for step in range(170)}
    assert Regression().train(170, schedule) == []


def test_batches_of_one_are_silent():
    run = Regression(size=1)
    assert run.train(200) == []
    assert max(run.losses[100:]) > 100 * min(run.losses[100:])


def test_a_curriculum_is_silent():
    run = Regression()
    assert run.train(160, {60: setting(noise=0.5), 110: setting(noise=2.0)}) == []
    assert min(run.losses[110:]) > 20 * max(run.losses[50:60])


def test_a_curriculum_is_silent_though_weight_decay_has_shrunk_a_layer():
    run = Regression(torch.optim.AdamW, weight_decay=1.0)
    run.model.body.weight.data *= 4
    size = run.model.body.weight.norm().item()
    assert run.train(160, {150: setting(noise=2.0)}) == []
    assert run.model.body.weight.norm() < size / 3


@pytest.mark.parametrize("event", [make_a_new_optimizer, rate(0.01)])
def test_an_event_is_not_blamed_for_a_loss_that_rose_before_its_update(event):
    """As at a new stage of a curriculum, or a new rollout."""
    run = Regression(lr=0.003)
    assert run.train(150, {120: both(event, setting(noise=0.5))}) == []
    assert min(run.losses[120:]) > 2 * max(run.losses[100:120])


def test_a_reset_that_made_no_large_update_is_not_blamed_for_a_later_rise():
    run = Regression(torch.optim.SGD, momentum=0.9)
    assert run.train(130, {100: forget_the_state, 115: setting(noise=0.5)}) == []


def test_a_jump_in_the_rate_that_does_no_harm_is_silent():
    assert Regression(lr=1e-4).train(120, {60: rate(1e-2)}) == []


def test_a_gan_is_silent(tmp_path):
    source = """
        generator, critic = (nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, n)) for n in (2, 1))
        of_generator, of_critic = (torch.optim.Adam(net.parameters(), 1e-2, (0.5, 0.99)) for net in (generator, critic))
        softplus = nn.functional.softplus
        for step in range(150):
            fake = generator(torch.randn(32, 2))
            of_critic.zero_grad()
            (softplus(critic(fake.detach())) + softplus(-critic(torch.randn(32, 2) + 3))).mean().backward()
            of_critic.step()
            of_generator.zero_grad()
            softplus(-critic(fake)).mean().backward()
            of_generator.step()
    """
    done = forked(tmp_path, source)
    assert (done.returncode, done.reports) == (0, [])
    assert "300 steps checked, and none failed." in done.said


def test_every_second_step_skipped_with_a_nan_loss_is_no_divergence():
    faults = {step: setting(offset=math.nan if step % 2 else 0.0) for step in range(20, 70)}
    reports = Regression().train(70, faults, on_failure="skip")
    assert {report.status for report in reports} == {"non_finite"}
    assert {cause for _, _, cause in began(reports)} <= {"bad_batch"}


# What comes of "diverging"

SCRIPT = """
import math, torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))

def train(steps, optimizer, rates={}, scaler=torch.amp.GradScaler("cpu", enabled=False), weight=1.0):
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rates.get(step, optimizer.param_groups[0]["lr"])
        x = torch.randn(32, 8).to(model[0].weight.dtype)
        optimizer.zero_grad()
        loss = weight * (model(x).float() - x[:, :1] - 0.1 * torch.randn(32, 1)).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss.item()
"""
JUMP = "print(list(train(80, torch.optim.Adam(model.parameters(), 0.02), {60: 1.0})))"


@pytest.mark.parametrize("on_failure", ["log", "raise", "skip"])
def test_a_diverging_run_goes_on_the_same_bit_for_bit(on_failure):
    def ending(**options):
        run = Regression()
        reports = run.train(70, {55: rate(1.0)}, **options)
        return reports, state_of(run.model, torch.tensor(run.losses))

    reports, state = ending(on_failure=on_failure)
    assert began(reports) == [(55, None, "rate_jump")]
    assert_identical(state, ending(watched=False)[1])


@pytest.mark.parametrize("options", [(), ("--rescue",)])
def test_run_neither_stops_nor_rescues_a_diverging_script(tmp_path, capsys, options):
    done = forked(tmp_path, JUMP, *options, "train.py", start=SCRIPT)
    exec(SCRIPT + JUMP, {})
    assert (done.returncode, done.stdout) == (0, capsys.readouterr().out)
    assert began(done.reports) == [(60, None, "rate_jump")]
    assert "80 steps checked. The run diverged from step 60." in done.said


def test_each_episode_has_one_report():
    heard = []
    reports = Regression().train(260, {80: reset_the_head, 220: rate(1.0)}, on_failure=heard.append)
    assert began(reports) == [(80, "head", "weights_replaced"), (220, None, "rate_jump")]
    assert heard == reports


def test_a_failure_takes_the_place_of_its_episodes_report(tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "nantrace"):
        (report,) = Regression(torch.optim.SGD).train(80, {60: rate(1.5)}, directory=tmp_path)
    assert (report.status, began([report])) == ("non_finite", [(60, None, "rate_jump")])
    assert "diverging since step 60" in caplog.text and "This report replaces" in caplog.text
    assert {path.name.split(".")[0] for path in tmp_path.glob("step-*")} == {f"step-{report.step:06}"}
    assert "The problem began at step 60, when the learning rate jumped" in verdict(report)
    assert verdict(report).index("fix Not tested: Check the schedule") < verdict(report).index(" ended ")


def test_a_script_that_dies_of_an_overflow_error_is_told_why(tmp_path):
    source = """
        for loss in train(80, torch.optim.Adam(model.parameters(), 0.02), {60: 5.0}):
            perplexity = math.exp(loss)
    """
    done = forked(tmp_path, source, start=SCRIPT)
    assert done.returncode == 1 and began(done.reports) == [(60, None, "rate_jump")]
    assert "The script failed with an OverflowError after the run had diverged" in done.said


def test_an_overflow_error_in_a_healthy_run_is_the_scripts_own(tmp_path):
    done = forked(tmp_path, "list(train(20, torch.optim.Adam(model.parameters())))\nmath.exp(1000)", start=SCRIPT)
    assert (done.returncode, done.reports) == (1, [])
    assert "OverflowError" in done.said and "diverged" not in done.said


def test_a_report_with_an_onset_saves_and_loads_whole(tmp_path):
    (report,) = Regression().train(70, {60: reset_the_head})
    report.save(tmp_path / "report.json")
    loaded = nantrace.load(tmp_path / "report.json")
    assert (loaded.status, loaded.step, loaded.onset) == ("diverging", report.step, report.onset)
    assert str(loaded) == str(report)
    for kind in ("json", "svg", "html"):
        report.save(tmp_path / f"before.{kind}")
        loaded.save(tmp_path / f"after.{kind}")
        assert (tmp_path / f"before.{kind}").read_bytes() == (tmp_path / f"after.{kind}").read_bytes()


def bytes_held_by(root):
    seen, waiting, total = {}, [root], 0
    while waiting:
        each = waiting.pop()
        if id(each) not in seen and not isinstance(each, (type, ModuleType, FunctionType, logging.Logger)):
            seen[id(each)] = each
            total += sys.getsizeof(each) + (each.nbytes if isinstance(each, torch.Tensor) else 0)
            waiting += gc.get_referents(each)
    return total


def test_the_history_stops_growing():
    model, held = nn.Linear(8, 1), {}
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with closing(nantrace.watch(lambda x: model(x).square().mean(), model)) as compute_loss:
        for step in range(621):
            optimizer.zero_grad()
            compute_loss(torch.randn(4, 8)).backward()
            optimizer.step()
            if step in (20, 320, 620):
                held[step] = bytes_held_by(compute_loss)
    assert held[320] - held[20] > 50_000  # so the history is among what is measured
    assert held[620] - held[320] < 10_000


# The last lines


def last_lines(folder, source):
    done = forked(folder, source, start=SCRIPT)
    return done, done.said[done.said.rindex("nantrace: ") :]


def test_a_few_skips_are_routine(tmp_path):
    source = """
        with torch.autocast("cpu", torch.float16, cache_enabled=False):
            list(train(30, torch.optim.Adam(model.parameters()), scaler=torch.amp.GradScaler("cpu", 2.0**20)))
    """
    _, said = last_lines(tmp_path, source)
    assert re.search(r"none failed\. The scaler skipped \d steps to find a scale that fits, which is routine\.", said)


def test_many_skips_are_not_routine(tmp_path):
    source = """
        scaler = torch.amp.GradScaler("cpu", growth_interval=1)
        with torch.autocast("cpu", torch.float16, cache_enabled=False):
            list(train(50, torch.optim.Adam(model.parameters()), scaler=scaler))
    """
    _, said = last_lines(tmp_path, source)
    assert re.search(r"50 steps checked\. The scaler skipped 2\d steps, which is more than usual\.", said)


def test_gradients_that_are_always_zero(tmp_path):
    done, said = last_lines(tmp_path, "list(train(20, torch.optim.Adam(model.parameters()), weight=0.0))")
    assert done.said.count("The gradients have been zero for 8 steps in a row") == 1
    assert "20 steps checked. As warned above, the gradients were zero." in said


def test_updates_that_are_lost_in_bf16(tmp_path):
    done, said = last_lines(tmp_path, "list(train(10, torch.optim.AdamW(model.bfloat16().parameters(), 1e-5)))")
    assert "is lost: it is stored in bf16, and rounds back to its old value." in done.said
    assert "10 steps checked. As warned above, updates were lost in bf16." in said


def test_updates_that_bf16_can_hold_get_no_warning(tmp_path):
    _, said = last_lines(tmp_path, "list(train(10, torch.optim.AdamW(model.bfloat16().parameters(), 1e-2)))")
    assert "10 steps checked, and none failed." in said


def test_fused_adamw_overshoots_on_fp16_weights(tmp_path):
    source = "list(train(10, torch.optim.AdamW(model.half().parameters(), 1e-4, fused=True), weight=0.01))"
    done, said = last_lines(tmp_path, source)
    assert "exp_avg_sq is stored in fp16, where it underflows, so the weights move" in done.said
    assert "As warned above, the updates of the fp16 weights were too large." in said


def test_a_scaler_that_refuses_fp16_gradients(tmp_path):
    source = """
        model[2].half()
        with torch.autocast("cpu", torch.float16, cache_enabled=False):
            list(train(3, torch.optim.Adam(model.parameters()), scaler=torch.amp.GradScaler("cpu", 8.0)))
    """
    done, _ = last_lines(tmp_path, source)
    assert done.returncode == 1 and "Attempting to unscale FP16 gradients" in done.said
    assert "the optimizer trains fp16 weights: 2 weights, in module 2. Keep the trained weights in fp32" in done.said
    assert "As warned above, the scaler refused fp16 gradients." in done.said
