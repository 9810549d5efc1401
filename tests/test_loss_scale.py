"""What counts as a loss scale, and when a scale is not called safe."""

import torch
from helpers import Apply, chain, half_autocast, linear, traced, watched_steps
from torch import nn

import nantrace

ONES = torch.ones(2, 4)


def test_a_scale_that_is_given_to_backward_is_a_loss_scale():
    model = chain(layer=linear(1.0))
    with nantrace.trace(model) as report:
        with half_autocast():
            loss = model(ONES).float().sum()
        loss.backward(torch.tensor(2.0**17))
    assert report.origin.cause == "loss_scale"


def test_a_backward_pass_that_was_not_seen_to_its_end_confirms_no_scale(monkeypatch):
    model = nn.Sequential(*(linear(0.25) for _ in range(20)))
    assert traced(model, ONES, autocast=True, scale=8).max_loss_scale is not None
    monkeypatch.setattr("nantrace._capture.intercept.dispatch.MAX_OPS", 120)
    report = traced(model, ONES, autocast=True, scale=8)
    assert report.layers["19"].gradient is not None
    assert (report.status, report.max_loss_scale) == ("incomplete", None)


def test_underflow_beside_a_gradient_that_leaves_no_headroom_for_a_larger_scale():
    def forward(self, x):
        return self.faint(x).float() * 1e-12 + self.loud(x).float() * 2e4

    report = traced(Apply(forward, faint=linear(1.0), loud=linear(1.0)), ONES, autocast=True, scale=1)
    (warning,) = [warning for warning in report.warnings if warning.kind == "underflow"]
    assert warning.module == "faint" and "No larger loss scale fits" in warning.message


def test_a_skipped_step_is_no_routine_back_off_once_the_scale_is_below_1():
    model = chain(layer=linear(1.0))

    def compute_loss(step):
        with half_autocast():
            return (model(ONES).float() * 1e6).sum()

    scaler = torch.amp.GradScaler("cpu", init_scale=16.0)
    watched = watched_steps(model, compute_loss, 12, scaler=scaler)
    assert 2**-10 < scaler.get_scale() < 1  # the skips ended long before their number alone would count
    assert [report.onset and report.onset.cause for report in watched.reports][-1:] == ["scale_collapse"]
