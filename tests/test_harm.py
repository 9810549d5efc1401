"""Harm without a backward pass: a check that raises, a metric that is read, a detour through Python."""

import linecache
import math
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, blamed, chain, linear, traced, verdict
from torch import nn

import nantrace

pytestmark = [pytest.mark.usefixtures("either_way"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
ROOT = ("forward", "root", "sqrt", "domain")
ONES = torch.ones(4, 4)
LOG = ("forward", None, "log", "domain")


def faulty():
    return chain(layer=linear(-1.0), root=Apply(torch.sqrt))


def require(condition):
    if not condition:
        raise RuntimeError("no good")


def refuse_in_numpy(y):
    costs = y.detach().numpy()
    if np.isnan(costs).any():
        raise ValueError("bad costs")


def refuse_with_figures(y):
    if not (y >= 0).all():
        raise RuntimeError(f"from {y.min().item()} to {y.max()}: {y}")


def wrap(y):
    try:
        torch.linalg.cholesky(y)
    except RuntimeError as error:
        raise KeyError("mine") from error


CHECKS = {
    "distribution": lambda y: torch.distributions.Normal(y, 1.0),
    "categorical": lambda y: torch.distributions.Categorical(logits=y),
    "multinomial": lambda y: torch.multinomial(y.softmax(-1), 1),
    "bce": lambda y: F.binary_cross_entropy(y.sigmoid(), ONES),
    "cholesky": torch.linalg.cholesky,
    "svd": torch.linalg.svd,
    "index": lambda y: ONES[y.long()],
    "helper": lambda y: require(y.isfinite().all()),
    "int": lambda y: int(y.detach().sum()),
    "numpy": refuse_in_numpy,
    "numpy's own": lambda y: np.linalg.eigvals(y.detach().numpy()),
    "figures": refuse_with_figures,
    "wrapped": wrap,
}


@pytest.mark.parametrize("check", CHECKS)
def test_a_check_that_raises_on_a_nan_is_harm(check, caplog):
    model = Apply(lambda m, x: CHECKS[check](m.root(m.layer(x))), **dict(faulty().named_children()))
    with pytest.raises(Exception) as plain:  # noqa: B017
        model(ONES)
    with pytest.raises(plain.type) as caught, nantrace.trace(model) as report:
        model(ONES)
    assert (report.status, blamed(report)) == ("non_finite", ROOT) and str(caught.value) == str(plain.value)
    told = caught.value.__notes__[-1] if sys.version_info >= (3, 11) else caplog.text
    assert "NaN born in root" in told and "the check that raised" in verdict(report)


def log_then_fail(y):
    if y.isnan().any():
        y = y.nan_to_num()
    raise RuntimeError("the disk is full")


def pass_then_fail(y):
    if y.isinf().any():
        raise RuntimeError("too large")
    raise RuntimeError("the disk is full")


def recover_then_fail(y):
    try:
        torch.linalg.cholesky(y)
    except RuntimeError:
        pass
    raise ValueError("the disk is full")


def export_then_fail(y):
    y.detach().numpy()
    raise ValueError("the disk is full")


@pytest.mark.parametrize(
    "fail",
    [
        lambda y: {}["key"],
        lambda y: y @ torch.ones(3),
        log_then_fail,
        pass_then_fail,
        recover_then_fail,
        export_then_fail,
    ],
)
def test_an_unrelated_exception_beside_an_unused_nan_stays_incomplete(fail):
    model = faulty()
    with pytest.raises((KeyError, RuntimeError, ValueError)) as caught, nantrace.trace(model) as report:
        fail(model(ONES))
    assert (report.status, report.origin) == ("incomplete", None) and not hasattr(caught.value, "__notes__")
    assert "from sqrt in root" in verdict(report)


def test_a_check_that_raises_on_a_mask_blames_nobody():
    model = Apply(lambda x: require(x.masked_fill(x > 0, -math.inf).isfinite().all()))
    with pytest.raises(RuntimeError), nantrace.trace(model) as report:
        model(ONES)
    assert report.status == "incomplete"


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("read", "harm"),
    [
        (lambda scores: scores.mean().item(), True),
        (lambda scores: f"{scores.mean():.3f}", True),
        (lambda scores: scores.mean().numpy(), True),
        (lambda scores: scores.mean().tolist(), True),
        (lambda scores: np.nanmean(scores.numpy()), False),
        (lambda scores: scores.nanmean().item(), False),
        (lambda scores: bool(scores.isnan().any()), False),
        (lambda scores: (torch.zeros(()) / 0).item(), False),
        (lambda scores: scores.nan_to_num().masked_fill(scores.isnan(), -math.inf).min().item(), False),
    ],
)
def test_a_metric_is_harm_if_it_is_read_as_one_number(read, harm, trains):
    model = chain(layer=linear(1.0))
    with nantrace.trace(model) as report:
        if trains:
            model(ONES).sum().backward()
        with torch.no_grad():
            hits = (model(ONES) * torch.arange(4) > 0).sum(0)
            read(hits / hits)
    assert blamed(report) == (("forward", None, "div", "empty_reduction") if harm else None)


def test_a_gradient_norm_that_is_logged_in_a_back_off_is_no_harm_of_its_own():
    model, scaler = chain(first=linear(0.01), last=linear(10.0)), torch.amp.GradScaler("cpu", init_scale=2.0**13)
    with nantrace.trace(model, scaler=scaler) as report:
        with torch.autocast("cpu", torch.float16):
            loss = model(ONES[:1]).float().sum()
        scaler.scale(loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
    assert "a routine GradScaler back-off" in verdict(report) and "the script read" not in verdict(report)


@pytest.mark.parametrize("slots", [False, True])
def test_outputs_in_an_object_of_any_class_stand_for_the_loss(slots):
    kind = type("Result", (), {"__slots__": ("parts",)} if slots else {})

    def forward(m, x):
        result = kind()
        result.parts = [m.root(m.layer(x))]
        return x, result

    model = Apply(forward, **dict(faulty().named_children()))
    with nantrace.trace(model) as report:
        model(ONES)
    assert blamed(report) == ROOT


@pytest.mark.parametrize(
    "detour",
    [
        lambda y: 0.5 * y.sum().item(),
        lambda y: torch.tensor(float(y.mean()) + 1),
        lambda y: torch.from_numpy(y.numpy().cumsum(0)),
        lambda y: torch.tensor(y.tolist()),
        lambda y: torch.full((4,), y.sum().item()),
    ],
)
@pytest.mark.parametrize(("function", "op"), [(lambda x: (-x).sqrt(), "sqrt"), (lambda x: x / (x - 1), "div")])
def test_a_value_keeps_its_origin_through_python(detour, function, op):
    model = Apply(lambda m, x: m.layer(x) * detour(m.side(x)), layer=linear(1.0), side=Apply(function))
    report = traced(model, ONES)
    assert blamed(report)[:3] == ("forward", "side", op) and "through code outside torch, at test_harm.py" in verdict(
        report
    )


def edited_in_numpy(x):
    weights = x.detach() * 2
    weights.numpy()[0] /= 0
    return x * weights


@pytest.mark.parametrize(
    ("function", "line"),
    [
        (lambda x: x * torch.tensor(np.mean([])), "np.mean"),
        (lambda x: x * np.mean([]), "np.mean"),
        (lambda x: x * (np.float64(1) / 0), "np.float64"),
        (lambda x: x * torch.from_numpy(np.ones(4) / 0), "from_numpy"),
        (edited_in_numpy, "numpy()[0]"),
    ],
)
def test_a_value_that_was_made_outside_torch(function, line):
    origin = traced(chain(layer=linear(1.0), outside=Apply(function)), ONES).origin
    assert (origin.phase, origin.module, origin.cause) == ("forward", "outside", "outside_torch")
    assert line in linecache.getline(origin.file, origin.line)


def test_a_mask_that_was_made_in_numpy_stays_a_mask():
    def attend(x):
        return (x + torch.from_numpy(np.log(np.tri(4, k=-1)))).softmax(-1)

    assert traced(chain(layer=linear(1.0), attend=Apply(attend)), ONES).origin.cause == "masked_row"


def test_equal_figures_do_not_make_two_tensors_the_same():
    target, model = torch.full((4, 4), math.nan), Apply(lambda m, x: ((-x).sqrt(), m.layer(x))[1], layer=linear(1.0))
    assert blamed(traced(model, ONES, loss=lambda y: (y - target).sum())) == ("input", "", None, "already_non_finite")


@pytest.mark.parametrize("flavour", ["foreach", "fused", "plain", "tensor"])
@pytest.mark.parametrize(("name", "value"), [("lr", math.nan), ("lr", math.inf), ("weight_decay", math.nan)])
def test_an_optimizers_setting_is_named(name, value, flavour):
    model = chain(layer=linear(1.0))
    optimizer = torch.optim.AdamW(model.parameters(), **({flavour: True} if flavour[0] == "f" else {}))
    optimizer.param_groups[0][name] = torch.tensor(value) if flavour == "tensor" else value
    with nantrace.trace(model) as report:
        model(ONES).sum().backward()
        optimizer.step()
    origin = report.origin
    assert (origin.phase, origin.module, origin.cause) == ("optimizer", "layer", "hyperparameter")
    assert f"is not finite: {name}" in verdict(report)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda y: torch.logdet(y - 5 * torch.eye(4)), "domain"),
        (lambda y: F.cross_entropy(y, torch.full((4,), -100), reduction="sum") / torch.tensor(0), "empty_reduction"),
        (lambda y: F.cross_entropy(y, torch.full((4,), -100), reduction="sum") / 0, "empty_reduction"),
        (lambda y: -(y * (ONES * 0)).sum() / (ONES * 0).sum(), "empty_reduction"),
        (lambda y: ((y * 0) / (y * 0).sum()).sum(), "division_by_zero"),
        (lambda y: torch.where(y > 0, math.nan, y).sum(), "outside_torch"),
    ],
)
def test_causes_that_the_failing_op_does_not_show_by_itself(loss, cause):
    assert traced(linear(1.0), ONES, loss=loss).origin.cause == cause


@pytest.mark.parametrize(
    "is_sound",
    [
        lambda losses: losses.mean().isfinite(),
        lambda losses: losses.mean() < 100,
        lambda losses: not losses.isnan().any(),
    ],
)
def test_a_nan_loss_that_the_loop_skips(is_sound, either_way):
    model = linear(1.0)

    def step(shift):
        losses = (model(torch.ones(3, 4)) - shift).log()
        if is_sound(losses):
            losses.mean().backward()

    with nantrace.trace(model) as report:
        step(0), step(9)
    assert blamed(report) == LOG


def test_a_nan_loss_that_is_read_only_after_the_block(either_way):
    model = linear(1.0)
    with nantrace.trace(model) as report:
        loss = (model(torch.ones(3, 4)) - 9).log().mean()
    assert loss.isnan() and blamed(report) == LOG


def test_nans_that_are_tested_for_and_then_fixed_are_no_harm(either_way):
    model = linear(1.0)
    with nantrace.trace(model) as report:
        error = model(torch.ones(3, 4)) - torch.tensor([1.0, math.nan, 1.0, 1.0])
        if error.isnan().any():
            error = error.nan_to_num()
        error.sum().backward()
    assert report.status == "healthy"
