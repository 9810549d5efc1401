"""Rules that only an edge shows: a value right at a limit, a second call, a rarer way to write the same step."""

import json
import re
from contextlib import closing

import pytest
import torch
from helpers import Apply, blamed, chain, half_autocast, linear, prose, traced
from torch import nn

import nantrace

ONES = torch.ones(2, 4)


def watched_steps(model, compute_loss, steps, rate=0.0, scaler=None, **options):
    """`compute_loss` is given the step's number."""
    optimizer = torch.optim.SGD(model.parameters(), rate)
    with closing(nantrace.watch(compute_loss, model, scaler=scaler, **options)) as watched:
        for step in range(steps):
            optimizer.zero_grad()
            if scaler is None:
                watched(step).backward()
                optimizer.step()
            else:
                scaler.scale(watched(step)).backward()
                scaler.step(optimizer)
                scaler.update()
    return watched


# One traced step


@pytest.mark.parametrize(("value", "risk"), [(16375, "ok"), (16376, "near"), (65504, "near"), (65505, "over")])
def test_the_risks_meet_at_the_limit_and_at_a_quarter_of_it(value, risk):
    assert traced(chain(layer=linear(value, inputs=1)), torch.ones(1)).layers["layer"].risk == risk


def test_a_layer_that_ran_in_two_dtypes_has_the_narrower():
    model = Apply(lambda m, x: m.layer(x) + m.layer(x.half()) + m.layer(x), layer=nn.Tanh())
    assert traced(model, ONES.clone().requires_grad_()).layers["layer"].activation.dtype == "float16"


def test_a_variance_with_as_many_values_as_its_correction():
    model = chain(spread=Apply(lambda x: x.var(1, correction=2)))
    with pytest.warns(UserWarning, match="degrees of freedom"):
        report = traced(model, torch.tensor([[1.0, 2.0]], requires_grad=True))
    assert blamed(report) == ("forward", "spread", "var", "empty_reduction")


def test_a_sum_that_overflows_though_each_term_is_far_below_the_limit():
    model = chain(shift=Apply(lambda m, x: x + m.bias, bias=nn.Parameter(torch.zeros(1))))
    report = traced(model, torch.zeros(1000), loss=lambda output: (output * torch.full((1000,), 1e36)).sum())
    assert blamed(report) == ("backward", "shift", "add", "overflow")
    assert report.origin.magnitude == pytest.approx(1e39)


def test_a_scale_that_is_given_to_backward_is_a_loss_scale():
    model = chain(layer=linear(1.0))
    with nantrace.trace(model) as report:
        with half_autocast():
            loss = model(ONES).float().sum()
        loss.backward(torch.tensor(2.0**17))
    assert report.origin.cause == "loss_scale"


def test_a_backward_pass_that_was_not_seen_to_its_end_vouches_for_no_scale(monkeypatch):
    model = nn.Sequential(*(linear(0.25) for _ in range(20)))
    assert traced(model, ONES, autocast=True, scale=8).max_loss_scale is not None
    monkeypatch.setattr("nantrace._capture.intercept.dispatch.MAX_OPS", 120)
    report = traced(model, ONES, autocast=True, scale=8)
    assert report.layers["19"].gradient is not None
    assert (report.status, report.max_loss_scale) == ("incomplete", None)


def test_underflow_beside_a_gradient_that_leaves_no_room_for_a_larger_scale():
    def forward(self, x):
        return self.faint(x).float() * 1e-12 + self.loud(x).float() * 2e4

    report = traced(Apply(forward, faint=linear(1.0), loud=linear(1.0)), ONES, autocast=True, scale=1)
    (warning,) = [warning for warning in report.warnings if warning.kind == "underflow"]
    assert warning.module == "faint" and "No larger loss scale fits" in warning.message


def test_a_patch_that_another_library_has_wrapped_only_passes_calls_on_afterwards():
    model, unpatched = chain(layer=linear(3e4)), torch.autocast.__enter__

    def compute_loss():
        if (enter := torch.autocast.__enter__) is not unpatched:  # the fp32 rerun keeps autocast off
            torch.autocast.__enter__ = lambda context: enter(context)
        with half_autocast():
            return model(ONES).float().mean()

    try:
        nantrace.find_fix(compute_loss, model)
        assert torch.autocast.__enter__ is not unpatched
        with half_autocast():
            assert model(ONES).dtype is torch.float16
    finally:
        torch.autocast.__enter__ = unpatched


def test_a_saved_flow_that_feeds_itself_is_refused(tmp_path):
    path = tmp_path / "report.json"
    traced(chain(first=linear(1.0), second=linear(1.0)), ONES).save(path)
    document = json.loads(path.read_text())
    document["flow"][1][1] = [1]
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match="flow node 1"):
        nantrace.load(path)


def test_a_lost_update_is_judged_without_the_loss_scale():
    model = chain(layer=linear(1.0)).bfloat16()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-4), torch.amp.GradScaler("cpu", init_scale=1024.0)
    report = nantrace.compare(lambda: model(ONES.bfloat16()).float().sum(), model, scaler=scaler, optimizer=optimizer)
    assert (report.status, report.origin.phase) == ("imprecise", "optimizer")


def test_only_the_whole_of_an_update_is_100_percent():
    model = chain(layer=linear(1.0, inputs=1000, outputs=1)).bfloat16()
    model.layer.weight.data[0, 0] = 0  # the one weight that is small enough to move
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    report = nantrace.compare(lambda: model(torch.ones(1000).bfloat16()).float().sum(), model, optimizer=optimizer)
    assert "99% of the update" in prose(report)


# Watched runs


def test_finite_gradients_whose_sum_is_not_finite_are_no_failure():
    model = linear(1e-30, outputs=1)
    watched = watched_steps(model, lambda step: model(torch.full((4,), 3e38)).sum(), 5, on_failure="raise")
    assert watched.reports == []


def test_a_replay_has_the_draws_of_a_modules_own_generator():
    generator = torch.Generator().manual_seed(0)
    sixth = [torch.rand((), generator=generator).item() for _ in range(6)][-1]
    noise = Apply(lambda m, x: x / (torch.rand((), generator=m.generator) - sixth), generator=generator.manual_seed(0))
    model = chain(layer=linear(1.0), noise=noise)
    (report,) = watched_steps(model, lambda step: model(ONES).sum(), 8).reports
    assert (report.step, blamed(report)) == (5, ("forward", "noise", "div", "division_by_zero"))


def test_a_replay_starts_from_the_first_value_of_an_attribute_that_the_step_set_twice():
    def forward(self, x):
        self.calls += 1
        return x / (self.calls - 11)

    model = chain(layer=linear(1.0), counter=Apply(forward, calls=0))
    (report,) = watched_steps(model, lambda step: (model(ONES) + model(ONES)).sum(), 8).reports
    assert (report.step, blamed(report)) == (5, ("forward", "counter", "div", "division_by_zero"))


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


def test_the_layers_are_sampled_only_as_often_as_asked():
    model = chain(layer=linear(1.0))
    watched = watched_steps(model, lambda step: model(ONES * 100 * 1.05**step).mean(), 80, sample_every=13)
    (warning,) = watched.warnings
    step, span = map(int, re.match(r"Step (\d+):.* in (\d+) steps", warning.message).groups())
    assert step % 13 == span % 13 == 0


def test_a_skipped_step_is_no_routine_back_off_once_the_scale_is_below_1():
    model = chain(layer=linear(1.0))

    def compute_loss(step):
        with half_autocast():
            return (model(ONES).float() * 1e6).sum()

    scaler = torch.amp.GradScaler("cpu", init_scale=16.0)
    watched = watched_steps(model, compute_loss, 12, scaler=scaler)
    assert 2**-10 < scaler.get_scale() < 1  # the skips ended long before their number alone would count
    assert [report.onset and report.onset.cause for report in watched.reports][-1:] == ["scale_collapse"]
