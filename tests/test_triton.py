"""Hand-written kernels, run on CPU tensors by Triton's interpreter."""

import math
import os

import pytest
import torch
from helpers import Apply, assert_identical, blamed, chain, linear, state_of, traced, verdict

import nantrace

os.environ["TRITON_INTERPRET"] = "1"
triton = pytest.importorskip("triton", minversion="3.6")
tl = triton.language
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@triton.jit
def log(x, out, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, tl.log(tl.load(x + at, mask=at < N, other=-float("inf"))))


@triton.jit
def put(pointer, values):
    tl.store(pointer, values)


@triton.heuristics({"N": lambda given: given["x"].numel()})
@triton.jit
def root_in_place(x, N: tl.constexpr):
    x += tl.arange(0, N)
    put(x, tl.sqrt(tl.load(x)))


@triton.jit
def mask(x, out, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, tl.where(at % 4 == 3, float("-inf"), tl.load(x + at)))


@triton.jit
def scale(x, out, by, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, tl.load(x + at).to(tl.float32) * by)


def garbage_like(x):
    out = torch.empty_like(x)
    out.numpy()[:] = math.nan
    return out


def launching(forward, by=1.0):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x.detach())

        @staticmethod
        def backward(ctx, gradient):
            scale[(1,)](gradient.contiguous(), out := garbage_like(gradient), by, N=8)
            return out

    return Apply(Function.apply)


def logged(x):
    log[(1,)](out=(out := garbage_like(x)), x=x, N=8)
    return out


def rooted(x):
    root_in_place[(1,)](x := x.clone())
    return x


def masked(x):
    mask[(1,)](x, out := torch.empty_like(x), N=8)
    return out


X = torch.ones(2, 4)


@pytest.mark.parametrize(
    "forward, weight, name", [(logged, -1, "log"), (logged, 0, "log"), (rooted, -1, "root_in_place")]
)
def test_a_kernel_that_makes_it_is_named(forward, weight, name, either_way):
    report = traced(chain(first=linear(weight), kernel=launching(forward), again=launching(rooted)), X)
    assert blamed(report) == ("forward", "kernel", name, "unknown") and f"{name}[(1,)]" in verdict(report)


@pytest.mark.parametrize("forward", [logged, rooted])
def test_one_that_passes_it_on_is_not(forward, either_way):
    report = traced(chain(first=linear(1), angle=Apply(torch.acos), kernel=launching(forward)), X)
    assert blamed(report) == ("forward", "angle", "acos", "domain")


def test_garbage_and_masks_are_healthy_and_the_step_is_unchanged(either_way):
    model = chain(first=linear(1), log=launching(logged), mask=launching(masked), soft=torch.nn.Softmax(-1))
    assert traced(model, X).status == "healthy"
    expected = state_of(model)
    model.zero_grad()
    model(X).sum().backward()
    assert_identical(state_of(model), expected)


@pytest.mark.parametrize("loss_scale, cause", [(1.0, "overflow"), (1024.0, "loss_scale")])
def test_a_backward_kernel_that_overflows(loss_scale, cause):
    model = chain(first=linear(1), kernel=launching(torch.clone, by=1e5 / loss_scale)).half()
    report = traced(model, X.half(), scale=loss_scale)
    assert blamed(report) == ("backward", "kernel", "scale", cause)


def test_a_rerun_takes_back_what_a_kernel_wrote():
    model = Apply(lambda m, x: (root_in_place[(1,)](m.store[:8]), m.inner(x))[1], inner=linear(1))
    model.register_buffer("store", torch.full((1 << 17,), 4.0))
    assert nantrace.find_fix(lambda: model(X).sum(), model).verified and (model.store == 4).all()
    assert nantrace.compare(lambda: model(X).sum(), model).status == "incomplete"


def test_with_a_triton_that_does_not_fit_the_step_goes_on(monkeypatch):
    monkeypatch.delattr("triton.runtime.jit.KernelInterface")
    report = traced(chain(first=linear(1), kernel=launching(rooted)), X)
    assert report.status == "incomplete" and "Triton" in verdict(report)


@triton.jit
def log_of_half(x, out, start):
    at = start + tl.arange(0, 4)
    source, target = x + at, out + at
    tl.store(value=tl.log(tl.load(source)), pointer=target)


@pytest.mark.parametrize("stale", [True, False])
def test_garbage_in_a_buffer_that_is_filled_in_parts_is_not_blamed(stale):
    older = garbage_like(X)

    def in_parts(x):
        scale[(1,)](x, out := older if stale else garbage_like(x), 1.0, N=4)
        log_of_half.run(x, out, 4, grid=(1,), warmup=False)
        return out

    assert blamed(traced(chain(first=linear(-1), kernel=launching(in_parts)), X))[1:3] == ("kernel", "log_of_half")
