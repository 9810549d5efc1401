"""On a CUDA device: causes inside fused kernels, full memory, graphs, asserts, replicas, and what it all costs."""

import functools
import gc
import math
import os
import subprocess
import sys
from contextlib import closing, contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from cuda_helpers import IN_THE_ROOT
from helpers import Apply, assert_identical, blamed, chain, linear, state_of, traced, verdict
from torch import nn

import nantrace

pytestmark = pytest.mark.cuda
standin = sys.modules.get("standin")
both_modes = pytest.mark.parametrize("ops", [True, False])


def needs_a_real_gpu():
    if standin:
        pytest.skip("the stand-in has no streams and no graphs")


def scaler(scale):
    return torch.amp.GradScaler("cuda", init_scale=scale)


@both_modes
def test_a_backward_origin_on_autograds_thread(ops):
    model, grad_scaler = chain(first=linear(0.01), last=linear(10.0)).cuda(), scaler(2.0**13)
    with nantrace.trace(model, scaler=grad_scaler, ops=ops) as report:
        with torch.autocast("cuda", torch.float16):
            loss = model(torch.ones(2, 4).cuda()).float().sum()
        grad_scaler.scale(loss).backward()
    assert (report.origin.phase, report.origin.module) == ("backward", "last") and "unseen" not in str(report)


def attend(mask=None, dtype=torch.float16, gain=1.0, scale=1.0, groups=2, **options):
    torch.manual_seed(0)
    q, k, v, direction = (torch.randn(2, heads, 16, 16).cuda() for heads in (2, groups, groups, 2))
    q, k, v = ((tensor * size).to(dtype).requires_grad_() for tensor, size in ((q, gain), (k, gain), (v, 200)))
    model = Apply(functools.partial(F.scaled_dot_product_attention, attn_mask=mask, enable_gqa=groups < 2, **options))
    model = Apply(lambda m, *qkv: m.attention(*(x * m.one for x in qkv)), attention=model)
    model.one = nn.Parameter(torch.ones((), device="cuda"))
    return traced(model, q, k, v, loss=lambda y: (y.float() * direction).sum(), scale=scale)


@pytest.mark.parametrize("form", ["plain", "causal", "grouped", "masked", "with empty rows"])
def test_a_scaled_gradient_that_overflows_inside_attention(form):
    lower = torch.ones(16, 16, dtype=torch.bool).tril(-(form == "with empty rows")).cuda()
    options = {"plain": {}, "causal": {"is_causal": True}, "grouped": {"groups": 1}}.get(form, {"mask": lower})
    origins = [attend(scale=2.0**power, **options).origin for power in range(7, 13)]
    inside = [origin for origin in origins if origin and origin.module == "attention"]
    assert inside and {(origin.phase, origin.cause) for origin in inside} == {("backward", "loss_scale")}
    assert all(origin.magnitude > 65504 for origin in inside)


def test_scores_that_overflow_inside_attention():
    origin = attend(dtype=torch.bfloat16, gain=1e20).origin
    assert (origin.phase, origin.module, origin.cause) == ("forward", "attention", "overflow")
    assert origin.magnitude > 1e39


@pytest.mark.parametrize("flavour", ["fused", "foreach"])
def test_an_optimizer_with_no_eps(flavour):
    model = chain(dead=linear(-1.0), act=nn.ReLU(), head=linear(1.0)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), eps=0.0, **{flavour: True})
    with nantrace.trace(model) as report:
        model(torch.ones(2, 4).cuda()).sum().backward()
        optimizer.step()
    assert (report.origin.phase, report.origin.module, report.origin.cause) == ("optimizer", "dead", "division_by_zero")


def wide_step(fault):
    """Its activations are nearly all of its memory. Row 700 alone goes wrong."""
    torch.manual_seed(0)
    suspect = {"overflow": lambda y: y * 100, "domain": lambda y: (100 - y).sqrt(), None: torch.tanh}[fault]
    model = chain(head=nn.Linear(8, 1024), drop=nn.Dropout(0.1), suspect=Apply(suspect)).half().cuda()
    x = torch.randn(1024, 8).half().cuda()
    x[700] = 900

    def step():
        torch.manual_seed(1)
        model.zero_grad()
        loss = model(x).float().mean()
        (loss * 1024).backward()
        return loss

    return model, step


@contextmanager
def cramped(step, headroom):
    gc.collect()
    with standin.counting() as plain:
        step()
    gc.disable()  # nothing of ours may wait for it
    try:
        with standin.limit(plain.peak * (1 + headroom)):
            yield
    finally:
        gc.enable()


@pytest.mark.standin
@pytest.mark.parametrize("headroom", [0, 0.1, 0.5, 2])
@pytest.mark.parametrize("fault", [None, "overflow", "domain"])
def test_a_full_device_changes_neither_the_step_nor_the_answer(fault, headroom):
    model, step = wide_step(fault)
    with nantrace.trace(model) as expected:
        step()
    step()
    state = [tensor.cpu() for tensor in state_of(model, torch.cuda.get_rng_state())]
    with cramped(step, headroom), nantrace.trace(model) as report:
        step()
    assert_identical([tensor.cpu() for tensor in state_of(model, torch.cuda.get_rng_state())], state)
    assert (report.origin and report.origin.cause) == fault
    assert (report.status, report.origin, report.layers) == (expected.status, expected.origin, expected.layers)


DYING = """
import os, sys
sys.path.insert(0, {folder!r})
import devices
devices.attach()
import torch, nantrace
from helpers import Apply, chain, linear
model = chain(layer=linear(-1.0), root=Apply(torch.sqrt), chance=torch.nn.Sigmoid()).cuda()
try:
    with nantrace.trace(model) as report:
        chances = model(torch.ones(2, 4).cuda())
        torch.nn.functional.binary_cross_entropy(chances, torch.ones_like(chances)).item()
except RuntimeError as error:
    print(str(error).splitlines()[0], report.origin.module, report.origin.cause, flush=True)
os._exit(0)
"""


def test_the_origin_outlives_a_device_side_assert():
    script = DYING.format(folder=os.path.dirname(__file__))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["CUDA error: device-side assert triggered root domain"], done.stderr


@contextmanager
def capturing():
    with standin.capturing() if standin else torch.cuda.graph(torch.cuda.CUDAGraph()):
        yield


@both_modes
def test_trace_stands_aside_while_a_graph_is_captured(ops):
    model, x = chain(layer=linear(1.0)).cuda(), torch.ones(2, 4).cuda()
    with nantrace.trace(model, ops=ops) as report, torch.no_grad():
        model(x)
        with capturing():
            model(x)
    assert (report.status, report.layers["layer"].calls) == ("incomplete", 1) and "CUDA graph" in str(report)


def test_watch_stands_aside_while_a_graph_is_captured():
    model, x = chain(layer=linear(1.0), root=Apply(torch.sqrt)).cuda(), torch.ones(2, 4).cuda()
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    side = nullcontext() if standin else torch.cuda.stream(torch.cuda.Stream())
    with closing(nantrace.watch(lambda x: model(x).sum(), model)) as watched, side:
        for context, batch in [(nullcontext, x), (nullcontext, x), (capturing, x), (nullcontext, -x)]:
            optimizer.zero_grad()
            with context():
                watched(batch).backward()
                optimizer.step()
    assert [blamed(report) for report in watched.reports] == [("forward", "root", "sqrt", "domain")]


@both_modes
def test_statistics_wait_for_their_stream(ops):
    needs_a_real_gpu()
    model, side = chain(grow=Apply(lambda x: x * 100)), torch.cuda.Stream()
    slow, x = torch.randn(8192, 8192).cuda(), torch.zeros(64, dtype=torch.float16).cuda()
    torch.cuda.synchronize()
    with nantrace.trace(model, ops=ops) as report, torch.cuda.stream(side):
        for _ in range(8):
            slow @ slow
        model(x + 7)
    assert report.layers["grow"].activation == nantrace.Range(700, 700, 0, 0, "float16")


def test_a_copy_that_is_still_on_its_way_to_the_host_is_not_read():
    model = Apply(lambda x: (x.to("cpu", non_blocking=True), x * 2)[1])
    assert traced(model, torch.ones(4, requires_grad=True, device="cuda")).status == "healthy"


@pytest.mark.filterwarnings("ignore:PyTorch is not compiled with NCCL")
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_data_parallel_replicas_are_traced(autocast):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two devices")
    inner = chain(stem=nn.Linear(4, 4), drop=nn.Dropout(), root=Apply(lambda x: (9 - x).sqrt()))
    model, x, results = nn.DataParallel(inner.cuda()), torch.ones(8, 4).cuda(), []
    x[6] = 1e3
    for block in (nullcontext(), nantrace.trace(model)):
        torch.manual_seed(0)
        with block as report:
            with torch.autocast("cuda", autocast, autocast is not None):
                results.append(model(x))
            results[-1].sum().backward()
    assert_identical(*results)
    assert (blamed(report), report.origin.call) == (("forward", "root", "sqrt", "domain"), 1)


@pytest.mark.parametrize("half", [False, True])
def test_an_offloaded_model_can_be_fixed_and_keeps_its_random_state(half):
    accelerate = pytest.importorskip("accelerate")
    model = chain(drop=nn.Dropout(1e-9), up=linear(2e4), norm=Apply(lambda x: x / x.amax()), head=linear(1.0))
    model = accelerate.cpu_offload(model.half() if half else model, torch.device("cuda", 0))
    x = torch.ones(2, 4, dtype=torch.float16 if half else torch.float32).cuda()

    def compute_loss():
        with torch.autocast("cuda", torch.float16, enabled=not half):
            return model(x).float().mean()

    before = torch.cuda.get_rng_state()
    fix = nantrace.find_fix(compute_loss, model)
    assert (fix.fp32_modules, fix.verified) == (["up"], True) and torch.equal(torch.cuda.get_rng_state(), before)
    with nantrace.keep_fp32(model, fix.fp32_modules):
        assert compute_loss() == 4


def transformer(fault=False, masked=False):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True, norm_first=True)
    model = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False).cuda()
    x, mask = torch.randn(2, 16, 32).cuda(), torch.full((16, 16), -math.inf).triu(1).cuda() if masked else None
    nn.init.normal_(model.layers[1].linear1.weight, std=3e4 if fault else 0.1)
    return model, lambda: model(x, mask, is_causal=False)


def conv_net():
    blocks = (chain(conv=nn.Conv2d(4, 4, 3, padding=1), norm=nn.BatchNorm2d(4), act=nn.ReLU(True)) for _ in range(16))
    model, x = nn.Sequential(*blocks).cuda(), torch.randn(2, 4, 8, 8).cuda()
    return model, lambda: model(x)


@pytest.mark.standin
@pytest.mark.parametrize(
    ("build", "ops", "status", "kernels", "syncs"),
    [
        (transformer, True, "healthy", 2, 8),
        (functools.partial(transformer, masked=True), True, "healthy", 2, 8),
        (functools.partial(transformer, fault=True), True, "non_finite", 4, 40),
        (conv_net, True, "healthy", 2, 8),
        (transformer, False, "healthy", 2, 2),
    ],
)
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_kernels_and_syncs_stay_within_budget(build, ops, status, kernels, syncs, kind):
    (model, forward), grad_scaler, usages = build(), scaler(256.0), []
    optimizer = kind(model.parameters(), lr=1e-6)
    for block in (nullcontext(), nullcontext(), nantrace.trace(model, scaler=grad_scaler, ops=ops)):
        optimizer.zero_grad()
        with standin.counting() as usage, block as report:
            with torch.autocast("cuda", torch.float16):
                loss = forward().float().square().mean()
            grad_scaler.scale(loss).backward()
            grad_scaler.step(optimizer)
            grad_scaler.update()
        usages.append(usage)
    assert report.status == status
    assert usages[2].kernels <= kernels * usages[1].kernels and usages[2].syncs <= syncs, usages


@pytest.mark.standin
def test_watch_adds_one_sync_and_no_kernel_for_each_weight():
    def late_step(wrap):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(100))).cuda()
        optimizer, x = torch.optim.SGD(model.parameters(), lr=1e-6), torch.ones(8, 4).cuda()
        compute_loss = wrap(lambda x: model(x).square().mean(), model)
        for _ in range(4):
            with standin.counting() as usage:
                optimizer.zero_grad()
                compute_loss(x).backward()
                optimizer.step()
        return usage, compute_loss

    plain, _ = late_step(lambda function, model: function)
    usage, watched = late_step(nantrace.watch)
    watched.close()
    assert usage.kernels - plain.kernels < 60 and usage.syncs - plain.syncs == 1, (plain, usage)


@pytest.mark.standin
def test_the_origin_outlives_an_assert_that_the_block_never_meets():
    model, x = chain(layer=linear(-1.0), root=Apply(torch.sqrt), chance=nn.Sigmoid()).cuda(), torch.ones(2, 4).cuda()
    labels = torch.ones_like(x)
    with standin.surviving_asserts(), standin.late_asserts():
        with nantrace.trace(model) as report:
            F.binary_cross_entropy(model(x), labels).backward()
        with pytest.raises(RuntimeError, match="device-side assert"):
            torch.cuda.synchronize()
    assert blamed(report) == IN_THE_ROOT, report


@pytest.mark.standin
def test_a_late_copy_lands_at_the_next_sync():
    with standin.late_copies():
        on_host = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    assert on_host.tolist() == [0, 0]
    torch.cuda.synchronize()
    assert on_host.tolist() == [1, 1]


def test_a_nan_that_does_its_harm_from_an_offloaded_activation():
    gate = Apply(lambda m, x: (x * m.gain).nan_to_num(), gain=nn.Parameter(torch.ones(4)))
    model, x = chain(root=Apply(torch.sqrt), gate=gate).cuda(), -torch.ones(2, 4).cuda()
    with standin.late_copies() if standin else nullcontext(), nantrace.trace(model) as report:
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            loss = model(x).sum()
        loss.backward()
    assert math.isfinite(loss.item()) and blamed(report) == IN_THE_ROOT, report


def test_a_graph_with_a_random_op_is_captured_inside_a_trace():
    model, x = chain(layer=linear(1.0), drop=nn.Dropout()).cuda(), torch.ones(2, 4).cuda()
    model(x)
    with nantrace.trace(model) as report, torch.no_grad():
        model(x)
        with standin.capturing() if standin else torch.cuda.graph(torch.cuda.CUDAGraph()):
            model(x)
    assert report.status == "incomplete" and "CUDA graph" in verdict(report)
