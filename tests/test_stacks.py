"""Awkward but common code: tracing changes no bit, stays silent when all is well, and blames through it."""

import shutil
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, assert_identical, blamed, chain, state_of, traced
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, create_selective_checkpoint_contexts

import nantrace

pytestmark = pytest.mark.filterwarnings("ignore")


@dataclass
class Boxed:
    value: torch.Tensor


@torch.library.custom_op("nantrace_tests::outer", mutates_args=())
def outer(x: torch.Tensor) -> torch.Tensor:
    return x @ x.mT


class Marked(torch.Tensor):
    pass


def in_place(m, x):
    y = m.layer(x)
    y[0].add_(m.fault(x)[1])
    return y.transpose(0, 1).mul_(2).transpose(0, 1)


def packed(m, x):
    sequences = m.part(pack_padded_sequence(x, [4, 2], batch_first=True))[0]
    return m.fault(pad_packed_sequence(sequences, batch_first=True)[0])


def penalty(m, x):
    (slope,) = torch.autograd.grad(m.layer(x).tanh().sum(), x, create_graph=True)
    return m.fault(slope)


def without_grad(context):
    def forward(m, x):
        with context():
            features = m.part(x).reshape(2, 4, 4)
        return m.fault(x) + features

    return forward


def with_autocast(function):
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return m.fault(x) + function(x.detach().sin()).float().mean()

    return forward


def selective():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


def plus(function):
    return lambda m, x: m.fault(x) + function(m.layer(x))


def through_part(m, x):
    return m.fault(m.part(x))


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, second, first)


def scripted():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript compiler")
    return torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))


STACKS = {
    "in place": (in_place, None),
    "dataclass": (lambda m, x: m.fault(m.part(x).value), lambda: Apply(lambda x: Boxed(x * 2))),
    "packed": (packed, lambda: nn.LSTM(4, 4)),
    "tied": (through_part, tied),
    "lazy": (through_part, lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())),
    "parametrized": (through_part, lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))),
    "script": (through_part, scripted),
    "wrapper": (through_part, lambda: checkpoint_wrapper(nn.Sequential(nn.Linear(4, 4), nn.Dropout()))),
    "reentrant": (lambda m, x: checkpoint(lambda x: m.fault(F.dropout(m.layer(x))), x, use_reentrant=True), None),
    "checkpoint": (lambda m, x: checkpoint(lambda x: m.fault(m.layer(x).sin()), x, use_reentrant=False), None),
    "selective": (lambda m, x: checkpoint(plus(torch.sin), m, x, use_reentrant=False, context_fn=selective), None),
    "sequential": (lambda m, x: checkpoint_sequential([m.layer, m.fault, F.dropout], 2, x, use_reentrant=True), None),
    "double backward": (penalty, None),
    "func": (lambda m, x: m.fault(torch.func.vmap(torch.func.jacrev(lambda r: m.layer(r).sin().sum()))(x)), None),
    "jvp": (lambda m, x: m.fault(torch.func.jvp(torch.sin, (x,), (x,))[1]), None),
    "prod": (plus(lambda y: y.prod(0) + y.cumprod(1) + y.max() + y.median()), None),
    "cond": (plus(lambda y: torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))), None),
    "fill a view": (plus(lambda y: y[1:].masked_fill_(y[1:] > 0, y.mean())), None),
    "sign": (plus(torch.sgn), None),
    "sparse": (plus(lambda y: torch.sparse.mm(torch.eye(4).to_sparse(), y[0])), None),
    "complex": (
        plus(lambda y: torch.linalg.pinv(torch.complex(y.nan_to_num(), y.sin().nan_to_num())).conj().abs()),
        None,
    ),
    "fp8": (plus(lambda y: y.detach().to(torch.float8_e5m2).float()), None),
    "nested": (
        plus(lambda y: torch.nested.as_nested_tensor([y[0], y[1, :2]], layout=torch.jagged).sin().values().sum()),
        None,
    ),
    "empty": (plus(lambda y: y[:0].sum()), None),
    "subclass": (plus(lambda y: y.as_subclass(Marked).sin().as_subclass(torch.Tensor)), None),
    "flex attention": (plus(lambda y: flex_attention(*[y.detach().repeat(1, 1, 4)[:, None]] * 3).mean()), None),
    "inference mode": (without_grad(torch.inference_mode), lambda: nn.Linear(4, 4)),
    "fast path": (without_grad(torch.no_grad), lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()),
    "custom op": (with_autocast(outer), None),
    "bilinear": (with_autocast(lambda x: F.bilinear(x, x, x[:1])), None),
    "cdist": (with_autocast(lambda x: torch.cdist(x, x.cos(), compute_mode="use_mm_for_euclid_dist")), None),
}


def train(stack, faulty, block, optimizer=torch.optim.SGD):
    torch.manual_seed(0)
    forward, part = STACKS[stack]
    fault = Apply(lambda x: (x * x + 1).mul(-1 if faulty else 1).sqrt())
    body = Apply(forward, layer=nn.Linear(4, 4), fault=fault, part=part and part())
    model = chain(stem=nn.Linear(3, 4), body=body, head=nn.Linear(4, 2))
    optimizer, losses = optimizer(model.parameters()), []
    with block(model) as report:
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(2):
                losses.append(model(torch.randn(2, 4, 3)).square().mean())
                losses[-1].backward()
            optimizer.step()
    return report, state_of(model, *losses)


def check(stack, faulty, ops, **options):
    _, expected = train(stack, faulty, lambda model: torch.enable_grad(), **options)
    report, actual = train(stack, faulty, lambda model: nantrace.trace(model, ops=ops), **options)
    assert_identical(actual, expected)
    assert "unseen" not in str(report)
    fault = ("forward", "body.fault", "sqrt", "domain") if ops else ("forward", "body.fault", None, "unknown")
    assert blamed(report) == (fault if faulty else None)
    layer = report.layers["body.fault"]
    assert layer.calls == 4 and layer.gradient is not None
    assert not any("_checkpoint_wrapped" in name for name in report.layers)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("ops", [True, False])
@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.parametrize("stack", STACKS)
def test_stack(stack, faulty, ops):
    check(stack, faulty, ops)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.parametrize("flavour", ["foreach", "fused"])
def test_optimizer(flavour, faulty):
    check("tied", faulty, True, optimizer=lambda parameters: torch.optim.AdamW(parameters, **{flavour: True}))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_backward_origin_inside_a_checkpoint(reentrant):
    def forward(m, x):
        for shift in (1.0, 0.0, 1.0):
            x = checkpoint(lambda x, shift=shift: m.root(x - x.detach() + shift), x, use_reentrant=reentrant)
        return x

    report = traced(chain(stem=nn.Linear(2, 2), body=Apply(forward, root=Apply(torch.sqrt))), torch.ones(2))
    assert (blamed(report), report.origin.call) == (("backward", "body.root", "sqrt", "division_by_zero"), 1)


def test_a_backward_origin_in_an_in_place_op_on_a_view():
    def root_of_first(x):
        y = x - x.detach()
        y[0].sqrt_()
        return y

    assert blamed(traced(chain(stem=nn.Linear(2, 2), root=Apply(root_of_first)), torch.ones(2, 2)))[:3] == (
        "backward",
        "root",
        "sqrt_",
    )


def test_gradients_returned_by_torch_func_are_the_parameters():
    model = chain(layer=nn.Linear(2, 2), root=Apply(lambda x: (x * 0).sqrt()))
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    with nantrace.trace(model) as report:
        torch.func.grad(lambda weights: torch.func.functional_call(model, weights, torch.ones(2)).sum())(weights)
    assert (report.origin.phase, report.origin.cause) == ("backward", "division_by_zero")


@pytest.mark.parametrize("how", ["module", "method", "function"])
def test_a_compiled_model_runs_eagerly_and_stays_compiled(how):
    torch.compiler.reset()
    compilations, runs = [], []

    def backend(graph, inputs):
        compilations.append(graph)
        return lambda *args: runs.append(1) or graph(*args)

    model = call = Apply(lambda m, x: m.log(m.layer(x)), layer=nn.Linear(4, 4), log=Apply(torch.log))
    if how == "module":
        model = call = torch.compile(model, backend=backend)
    elif how == "method":
        model.log.compile(backend=backend)
    else:
        call = torch.compile(lambda x: model(x) * 2, backend=backend)
    x = torch.randn(8, 4)
    call(x)
    with pytest.warns(UserWarning, match="eagerly"), nantrace.trace(model) as report:
        call(x).sum().backward()
    assert list(report.layers) == ["", "layer", "log"]
    assert report.origin.module == "log" and "eager mode" in str(report)
    call(x)
    assert (len(compilations), len(runs)) == (1, 2)


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_inductor():
    torch.compiler.reset()
    model = torch.compile(Apply(lambda x: (x * x).mean().sqrt()))
    x = torch.full((8,), 300.0).half()
    assert model(x) == 300  # the fused kernel computes in fp32
    with pytest.warns(UserWarning, match="eagerly"), nantrace.trace(model) as report:
        model(x)
    assert (report.origin.op, report.origin.magnitude) == ("mul", 90_000)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert model(x) == 300
