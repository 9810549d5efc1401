"""With no option set, no broken step is healthy, no innocent op is blamed, and the run is not changed."""

import contextlib
import math
import random
import signal
import sys

import numpy as np
import pytest
import torch
from helpers import Apply, assert_identical, blamed, chain, kinds, linear, traced, verdict
from torch import cond, nn
from torch._higher_order_ops import scan
from torch.nn.attention.flex_attention import flex_attention

import nantrace

SCAN_HAS_GRADIENTS = pytest.mark.skipif(torch.__version__ < "2.10", reason="scan has no backward pass")
ONES = torch.ones(3, 4)
LOG = ("forward", None, "log", "domain")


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
        losses = (model(ONES) - shift).log()
        if is_sound(losses):
            losses.mean().backward()

    with nantrace.trace(model) as report:
        step(0), step(9)
    assert blamed(report) == LOG


def test_a_nan_loss_that_is_read_only_after_the_block(either_way):
    model = linear(1.0)
    with nantrace.trace(model) as report:
        loss = (model(ONES) - 9).log().mean()
    assert loss.isnan() and blamed(report) == LOG


def test_nans_that_are_tested_for_and_then_mended_are_no_harm(either_way):
    model = linear(1.0)
    with nantrace.trace(model) as report:
        error = model(ONES) - torch.tensor([1.0, math.nan, 1.0, 1.0])
        if error.isnan().any():
            error = error.nan_to_num()
        error.sum().backward()
    assert report.status == "healthy"


def test_two_scores_that_overflow_make_a_tie(either_way):
    router = Apply(lambda x: x.gather(1, (x * torch.tensor([1, 2e4, 3e4, 1]).half()).argmax(1, keepdim=True)))
    report = traced(chain(first=linear(1.0).half(), router=router), ONES.half(), scale=2.0)
    assert report.origin is None and "absorbed_overflow" in kinds(report) and "argmax in router" in verdict(report)


@pytest.mark.parametrize("steps", [1, 30, 600])
@pytest.mark.parametrize("trains", [False, True])
def test_padding_that_is_dropped_is_never_blamed(steps, trains, either_way):
    model, present = linear(1.0), torch.tensor([[1.0], [1.0], [0.0]])
    with nantrace.trace(model) as report, torch.set_grad_enabled(trains):
        error = model(ONES) - present / present
        for _ in range(steps):
            error = error + 0.1
        loss = (error + torch.tensor([[-1.0], [1.0], [1.0]]).sqrt())[:2].mean()
        loss.backward() if trains else loss.item()
    assert blamed(report) == ("forward", None, "sqrt", "domain")


def test_padding_is_not_blamed_for_a_nan_that_has_come_a_long_way(either_way):
    model = chain(root=Apply(torch.sqrt), **{f"layer{n}": linear(0.25) for n in range(40)})
    with nantrace.trace(model) as report:
        target = torch.tensor([[1.0], [1.0], [-1.0]]).log()
        (model(ONES * torch.tensor([[-1.0], [1.0], [1.0]])) - target)[:2].sum().backward()
    assert blamed(report) == ("forward", "root", "sqrt", "domain")


def sliced_from_many_nans(count):
    model = linear(1.0, outputs=count + 1)
    with nantrace.trace(model) as report:
        others = [(1 - 2 * torch.eye(count + 1)[at]).log() for at in range(count - 1)]
        kept = (1 - 2 * torch.eye(count + 1)[count - 1]).sqrt()
        (model(ONES) + torch.stack([*others, kept]).sum(0))[:, count - 1 :].sum().backward()
    return report


def test_of_many_unrelated_nans_the_one_that_a_slice_keeps_is_named():
    assert blamed(sliced_from_many_nans(9)) == ("forward", None, "sqrt", "domain")


def test_origins_that_cannot_be_told_apart_get_no_blame():
    report = sliced_from_many_nans(30)
    assert blamed(report) == ("forward", None, None, "unknown") and "one of several places" in verdict(report)


def test_memory_that_was_never_filled_is_named_where_it_was_allocated(either_way):
    model = linear(1.0)
    with nantrace.trace(model) as report:
        cache = torch.empty(3, 4)
        line = sys._getframe().f_lineno - 1
        np.ctypeslib.as_array((np.ctypeslib.ctypes.c_float * 12).from_address(cache.data_ptr()))[:] = math.nan
        cache[:2] = model(ONES)[:2]
        (cache * torch.tensor([[1.0], [1.0], [0.0]])).sum().backward()
    assert report.origin.line == line and "Allocate it with zeros" in verdict(report)


@pytest.mark.parametrize("start", [math.inf, -math.inf])
def test_a_running_extreme_that_was_never_updated_is_no_mask(start):
    floor = Apply(lambda self, x: x - self.lowest, unused=None)
    floor.register_buffer("lowest", torch.tensor(start))
    report = traced(chain(floor=floor, head=nn.Linear(4, 4)), ONES)
    assert blamed(report) == ("parameter", "floor", None, "already_non_finite") and "calibrate" in verdict(report)


def test_a_custom_op_that_is_run_again_draws_nothing():
    @torch.library.custom_op("test_defaults::jitter", mutates_args=())
    def jitter(x: torch.Tensor) -> torch.Tensor:
        return x * x + random.random() + np.random.rand() + torch.rand(())

    model, draws = linear(1.0), []
    for block in (contextlib.nullcontext(), nantrace.trace(model)):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        with block:
            model(jitter(ONES.half() * 300).float())
        draws.append((random.random(), np.random.rand(), torch.rand(()).item()))
    assert draws[0] == draws[1]


@pytest.mark.filterwarnings("ignore:nantrace runs compiled code")
@pytest.mark.parametrize("flow", ["cond", pytest.param("scan", marks=SCAN_HAS_GRADIENTS)])
def test_control_flow_operators_give_the_same_gradients(flow):
    model = nn.Linear(4, 4)

    def step():
        model.zero_grad()
        if flow == "cond":
            out = cond(ONES.sum() > 0, lambda x: model(x).sin(), lambda x: model(x).cos(), (ONES,))
        else:
            out = scan(lambda total, row: (total + row, total * model(row)), torch.zeros(4), ONES)[1]
        out.sum().backward()
        return model.weight.grad

    expected = step()
    with nantrace.trace(model):
        assert_identical(step(), expected)


@pytest.mark.filterwarnings("ignore:nantrace runs compiled code")
@SCAN_HAS_GRADIENTS
def test_a_nan_that_is_born_in_a_scan_is_followed_through_its_backward_pass():
    model = nn.Linear(4, 4)
    with nantrace.trace(model) as report:
        _, rows = scan(lambda total, row: (total + row, (-row).log() * model(row)), torch.zeros(4), ONES)
        rows.sum().backward()
    assert (report.origin.phase, report.origin.op, report.origin.file) == ("forward", "scan", __file__)
    assert "could not examine" not in str(report)


@pytest.mark.filterwarnings("ignore")
def test_a_bias_that_flex_attention_closes_over_keeps_its_gradient():
    model, heads = nn.Linear(4, 8), torch.randn(1, 1, 8, 16)

    def step():
        bias = model(ONES[0])
        scores = flex_attention(heads, heads, heads, lambda score, batch, head, query, key: score / 9 + bias[key])
        return torch.autograd.grad(scores.square().sum(), model.weight)

    expected = step()
    with nantrace.trace(model):
        assert_identical(step(), expected)


def test_singular_and_eigen_values_keep_their_last_bits():
    matrix = torch.randn(40, 30)

    def values():
        return torch.linalg.svdvals(matrix), torch.linalg.eigvalsh(matrix.T @ matrix), torch.linalg.cond(matrix)

    with nantrace.trace(linear(1.0)):
        inside = values()
    assert_identical(inside, values())


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_leaves_the_thread_as_it_was():
    def state():
        keys = torch._C._dispatch_tls_local_exclude_set(), torch._C._dispatch_tls_local_include_set()
        return *map(str, keys), torch._C._is_torch_function_all_disabled(), torch.is_grad_enabled()

    def interrupted_at(moment):
        events = iter(range(10**9))

        def profile(frame, event, argument):
            if event in ("call", "c_return") and next(events) == moment:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        with contextlib.suppress(KeyboardInterrupt), nantrace.trace(model):
            try:
                sys.setprofile(profile)
                model(ONES * 3e38)
            finally:
                sys.setprofile(None)
        return next(events)

    model, before = linear(1.0), state()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for moment in range(0, interrupted_at(-1), 11):
            interrupted_at(moment)
            assert state() == before, moment
    finally:
        signal.signal(signal.SIGINT, handler)


def test_a_rerun_copies_only_the_slices_that_it_writes():
    model, data = linear(1.0), torch.ones(4_000_000, 4)

    def compute_loss():
        data[8:16, ::2].zero_()
        return model(data[:8].mul_(2).sub_(3).log()).mean()

    with torch.profiler.profile(profile_memory=True) as profile:
        assert nantrace.find_fix(compute_loss, model).fails_in_fp32
    assert data.eq(1).all() and max(event.cpu_memory_usage for event in profile.events()) < data.nbytes / 100


@pytest.mark.parametrize("halved", ["whole", "part"])
def test_keep_fp32_holds_when_the_model_is_halved_afterwards(halved):
    model = chain(body=chain(up=linear(1.0), norm=nn.BatchNorm1d(4), head=linear(1.0))).eval()
    model.body.norm.running_var.fill_(1e10)
    with nantrace.keep_fp32(model, ["body.up", "body.norm"]):
        (model if halved == "whole" else model.body).half()
        assert model(ONES.half() * 3e4)[0, 0].item() == pytest.approx(4.8, rel=1e-2)
    assert all(
        vars(module).keys() == vars(type(module)(*[4] * n)).keys() for module, n in [(model.body.norm, 1), (model, 0)]
    )


def test_a_replica_of_a_kept_module_uses_its_own_weights():
    model = chain(layer=linear(1.0))
    nantrace.keep_fp32(model, ["layer"])
    replica = model.layer._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(4, 4), None
    with torch.autocast("cpu"):
        assert_identical(replica(ONES), torch.zeros(3, 4))
