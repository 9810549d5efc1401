"""The largest safe loss scale, and each kind of warning beside its harmless twin."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, blamed, chain, half_autocast, kinds, linear, traced, verdict
from torch import nn

import nantrace

pytestmark = pytest.mark.usefixtures("either_way")
ONES = torch.ones(1, 4)


def amplifier():
    """The gradient that leaves `last` is 40 times the scale, so 2^10 fits and 2^11 does not."""
    return chain(first=linear(0.01), last=linear(10.0))


def scaler(scale, **options):
    return torch.amp.GradScaler("cpu", init_scale=scale, **options)


@pytest.mark.parametrize("ops", [True, False])
def test_the_scale_comes_from_the_scaler_or_from_the_loss(ops):
    for options in ({"scaler": scaler(8.0)}, {"scale": 8.0}, {"scale": torch.tensor(8.0)}, {}):
        assert traced(amplifier(), ONES, autocast=True, ops=ops, **options).max_loss_scale == 2**10
    assert traced(amplifier(), ONES, ops=ops).max_loss_scale == 2**10  # predicted from fp32


def test_the_figure_is_the_true_limit():
    assert traced(amplifier(), ONES, autocast=True, scale=2.0**10).origin is None
    assert blamed(traced(amplifier(), ONES, autocast=True, scale=2.0**11)) == ("backward", "last", "mm", "loss_scale")


def test_a_routine_back_off_is_told_as_such():
    report = traced(amplifier(), ONES, autocast=True, scaler=scaler(2.0**13, growth_interval=10))
    assert report.max_loss_scale == 2**10
    for phrase in (
        "The scaler skips steps until",
        "has to be 2^10 or lower",
        "growth_interval=10",
    ):
        assert phrase in verdict(report)


def test_a_gradient_that_overflows_at_scale_one_is_no_fault_of_the_scale():
    report = traced(chain(first=linear(1e-3), last=linear(3e4)), ONES, autocast=True, scaler=scaler(4.0))
    assert (report.origin.cause, report.max_loss_scale) == ("overflow", None)
    assert "even at scale 1" in verdict(report)


@pytest.mark.parametrize("options", [{"scale": 65536.0}, {"scaler": scaler(65536.0)}])
def test_a_scale_too_large_for_a_half_loss(options):
    report = traced(linear(1e-3).half(), ONES.half(), loss=torch.sum, **options)
    assert (report.origin.module, report.origin.cause) == (None, "loss_scale")


def test_gradients_that_overflow_as_they_accumulate():
    model = linear(1e-3).half()
    with nantrace.trace(model) as report:
        for _ in range(3):
            (model(ONES.half()).float().sum() * 30000).backward()
    assert (report.origin.cause, report.origin.tensor, report.origin.magnitude) == ("loss_scale", "weight.grad", 90000)


@pytest.mark.parametrize(
    ("absorb", "warned"),
    [
        (lambda y: y.clamp(max=64000), True),
        (torch.nan_to_num, True),
        (lambda y: torch.where(y.isfinite(), y, 0), True),
        (torch.rsqrt, True),
        (torch.tanh, False),
        (F.relu6, False),
        (lambda y: 1 / (1 + y), False),
        (lambda y: y.masked_fill(torch.tensor(True), 0), False),
    ],
)
def test_an_absorbed_overflow_is_a_warning_only_if_it_changed_the_result(absorb, warned):
    model = chain(large=linear(2e4), absorb=Apply(absorb)).half()
    with nantrace.trace(model) as report:
        model(ONES.half())
    assert report.origin is None
    assert [(w.kind, w.module) for w in report.warnings] == [("absorbed_overflow", "large")] * warned


def test_one_warning_for_each_root_cause():
    def guarded():
        return chain(large=linear(2e4), clamp=Apply(torch.nan_to_num)).half()

    model = Apply(lambda self, x: (self.b(self.a(x)), self.c(x)), a=guarded(), b=guarded(), c=guarded())
    with nantrace.trace(model) as report:
        model(ONES.half())
    assert [warning.module for warning in report.warnings] == ["a.large", "c.large"]


def test_the_share_that_underflows_is_the_true_one():
    model = chain(first=nn.Linear(64, 256, bias=False))
    x, weights = torch.randn(1, 64), 2.0 ** (torch.randn(256) - 24)

    def run(**options):
        model.zero_grad()
        report = traced(model, x, loss=lambda y: (y.float() * weights).sum(), **options)
        return report, model.first.weight.grad.count_nonzero().item()

    (_, true), (report, kept) = run(), run(autocast=True, scaler=scaler(1.0))
    (warning,) = report.warnings
    assert (warning.kind, warning.module) == ("underflow", "first")
    assert int(warning.message.split("about ")[1].split("%")[0]) == pytest.approx(100 - 100 * kept / true, abs=3)
    assert run(autocast=True, scaler=scaler(2.0**20))[0].warnings == []


def test_a_relus_zeros_are_not_underflow():
    model = chain(first=nn.Linear(64, 256), act=nn.ReLU())
    report = traced(model, torch.randn(1, 64), autocast=True, scaler=scaler(1.0), loss=lambda y: y.float().mean())
    assert report.warnings == [] and model.first.weight.grad.count_nonzero() < 0.6 * 64 * 256


def test_an_embeddings_unused_rows_are_not_underflow():
    def forward(self, tokens):
        x = self.table(tokens).half()
        return x.float() + (x * 1e-6 * 1e-6).float()  # the second gradient vanishes, and the first does not

    model = Apply(forward, table=nn.Embedding(64, 8))
    assert traced(model, torch.arange(4), scaler=scaler(1.0)).warnings == []


def test_a_gradient_that_vanishes_whole():
    report = traced(amplifier(), ONES, autocast=True, scaler=scaler(1.0), loss=lambda y: y.float().sum() * 1e-12)
    assert kinds(report) == ["underflow"] and "100%" in report.warnings[0].message


def test_a_skipped_step_still_poisons_batch_norm():
    model = chain(large=linear(3e4), norm=nn.BatchNorm1d(4))
    report = traced(model, torch.ones(2, 4), autocast=True, scaler=scaler(1.0))
    assert [(w.kind, w.module) for w in report.warnings] == [("poisoned_state", "norm")]
    nn.init.normal_(model.large.weight)
    model.zero_grad()
    later = traced(model, torch.randn(2, 4))
    assert (later.origin, kinds(later)) == (None, ["poisoned_state"])


def test_a_mask_buffer_is_not_poison():
    model = Apply(lambda self, x: (self.layer(x) + self.mask).softmax(-1), layer=linear(1.0))
    model.register_buffer("mask", torch.tensor([0.5, 0.2, -math.inf, -math.inf]))
    assert traced(model, ONES).warnings == []


@pytest.mark.parametrize(
    ("mistake", "phrase"),
    [
        (None, None),
        ("autocast", "inside autocast"),
        ("clip", "clipped while still scaled"),
        ("clip_value", "clipped while still scaled"),
        ("no_scaler", "no loss scaler"),
        ("no_zero_grad", "left over"),
    ],
)
def test_mistakes_in_the_loop(mistake, phrase):
    model = amplifier()
    optimizer, grad_scaler = torch.optim.SGD(model.parameters(), lr=1e-6), scaler(8.0, enabled=mistake != "no_scaler")
    with nantrace.trace(model, scaler=grad_scaler) as report:
        for _ in range(2):
            if mistake != "no_zero_grad":
                optimizer.zero_grad(set_to_none=False)
            for _ in range(2):
                with half_autocast():
                    loss = model(ONES).float().sum()
                with half_autocast(mistake == "autocast"):
                    grad_scaler.scale(loss).backward()
            if mistake not in ("clip", "clip_value"):
                grad_scaler.unscale_(optimizer)
            (nn.utils.clip_grad_value_ if mistake == "clip_value" else nn.utils.clip_grad_norm_)(
                model.parameters(), 1.0
            )
            grad_scaler.step(optimizer)
            grad_scaler.update()
    assert [(w.kind, phrase in w.message) for w in report.warnings] == [("loop", True)] * bool(mistake)


def test_the_scale_of_a_sum_of_scaled_losses_is_inferred_but_a_weight_is_no_scale():
    for loss, cause in [(lambda y: y * 1024 + y * 1024, "loss_scale"), (lambda y: y + y * 2048, "overflow")]:
        assert (
            traced(amplifier(), ONES, autocast=True, loss=lambda y, loss=loss: loss(y.float().sum())).origin.cause
            == cause
        )


@pytest.mark.parametrize("threshold", [math.inf, 0.5 * 256])
def test_clipping_that_allows_for_the_scale_is_no_mistake(threshold):
    model, grad_scaler = amplifier(), scaler(256.0)
    with nantrace.trace(model, scaler=grad_scaler) as report:
        grad_scaler.scale(model(ONES).sum()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), threshold)
        grad_scaler.step(torch.optim.SGD(model.parameters()))
    assert report.warnings == []


def test_two_scores_that_overflow_make_a_tie(either_way):
    router = Apply(lambda x: x.gather(1, (x * torch.tensor([1, 2e4, 3e4, 1]).half()).argmax(1, keepdim=True)))
    report = traced(chain(first=linear(1.0).half(), router=router), torch.ones(3, 4).half(), scale=2.0)
    assert report.origin is None and "absorbed_overflow" in kinds(report) and "argmax in router" in verdict(report)
