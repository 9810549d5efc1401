"""Kernels that write through a pointer, as those of C++ and CUDA extensions do: no op runs, and no version changes."""

import math

import pytest
import torch
from helpers import Apply, blamed, chain, linear, traced, verdict
from torch import nn
from torch.utils._mode_utils import no_dispatch

import nantrace


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def overwrite(x, value=math.nan, rows=slice(None)):
    with no_dispatch():
        x.data[rows if x.dim() else ...] = value
    return x


def batch(device="cpu"):
    return torch.ones(3, 4, device=device)


class Norm(nn.Module):
    """Its first ops are ones whose results are only bounded."""

    def forward(self, x):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()


WRITERS = {"own op": lambda: lambda x: x * 2, "caller": lambda: lambda x: x, "Linear": lambda: linear(1.0)}
READERS = {
    "caller": lambda: lambda x: x,
    "own op": lambda: lambda x: x + 1,
    "Linear": lambda: linear(1.0),
    "SiLU": nn.SiLU,
    "in place": lambda: nn.ReLU(inplace=True),
    "nested": lambda: nn.Sequential(nn.Tanh(), linear(1.0)),
    "hand-written": Norm,
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("reader", READERS)
def test_the_module_that_calls_the_kernel_is_named_and_not_its_neighbours(device, writer, reader):
    parts = {"writer": WRITERS[writer](), "reader": READERS[reader]()}
    block = Apply(lambda self, x: self.reader(overwrite(self.writer(x))), **parts)
    report = traced(chain(first=linear(1.0), block=block, last=linear(1.0)).to(device), batch(device))
    # On a device, the op that made a small tensor cannot be cleared for certain, and here it ran in `first`.
    named = "" if (device, writer) == ("cuda", "caller") else "block"
    assert blamed(report) == ("forward", named, None, "unknown")
    assert [name for name, layer in report.layers.items() if layer.risk in ("origin", "later_origin")] == [named]
    assert "overwritten by a kernel" in verdict(report)


def test_where_several_could_have_done_it_their_caller_is_named_with_the_tensors_path(device):
    model = chain(a=Apply(lambda x: x @ x.t()), b=Apply(lambda x: overwrite(x, rows=1).exp()))
    report = traced(chain(first=linear(0.1), pair=model).to(device), batch(device))
    assert blamed(report) == ("forward", "pair", None, "unknown")
    assert "The tensor came from pair.a, and was found overwritten in pair.b." in verdict(report)


@pytest.mark.parametrize("rows", [3, 300_000])
def test_a_batch_overwritten_before_the_model_is_called_is_not_the_models_fault(device, rows):
    model = chain(block=Apply(lambda self, x: self.inner(x), inner=linear(1.0))).to(device)
    with nantrace.trace(model) as report:
        model(overwrite(torch.ones(rows, 4, device=device))).sum().backward()
    assert blamed(report) == ("forward", None, None, "unknown")


@pytest.mark.parametrize("how", ["hook", "patch"])
def test_a_kernel_attached_to_one_of_torchs_modules_is_not_blamed_on_the_next(device, how):
    first = linear(1.0)
    if how == "hook":
        first.register_forward_hook(lambda module, args, output: overwrite(output))
    else:
        first.forward = lambda x: overwrite(x @ first.weight)
    model = chain(first=first, block=Apply(lambda self, x: self.inner(x), inner=linear(1.0))).to(device)
    assert blamed(traced(model, batch(device))) == ("forward", "first" if device == "cpu" else "", None, "unknown")


def test_a_kernel_given_to_one_of_torchs_modules_is_not_blamed_on_its_child(device):
    layer = nn.TransformerEncoderLayer(4, 1, 8, 0.0, activation=overwrite)
    layer.dropout = Apply(lambda x: x * 1)
    assert blamed(traced(chain(layer=layer).to(device), batch(device))) == ("forward", "layer", None, "unknown")


def test_a_true_fault_whose_operand_is_then_overwritten_is_neither_healthy_nor_cleared(device):
    def forward(self, x):
        zeros = x - x
        return self.log(zeros), self.refill(zeros)

    model = Apply(forward, log=Apply(torch.log), refill=Apply(lambda x: overwrite(x, 1.0))).to(device)
    with nantrace.trace(model) as report:
        model(batch(device))
    if device == "cpu":
        assert blamed(report) == ("forward", "log", "log", "division_by_zero")
    else:
        assert blamed(report) == ("forward", "", None, "unknown")
        assert "overwrote the input of log, and that op made it" in verdict(report)


def test_an_op_whose_operand_is_seen_to_have_changed_keeps_the_blame(device):
    def forward(self, x):
        large = x * 1e38
        return self.total(large), self.refill(large)

    model = Apply(forward, total=Apply(torch.sum), refill=Apply(lambda x: overwrite(x, 1.0))).to(device)
    with nantrace.trace(model) as report:
        model(torch.ones(300_000, 4, device=device))
    assert blamed(report)[:3] == ("forward", "total", "sum")


def test_a_batch_refilled_before_the_backward_pass_is_named(device):
    model, x = chain(first=linear(1.0), last=linear(1.0)).to(device), batch(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with nantrace.trace(model) as report:
        loss = model(x).pow(2).sum()
        overwrite(x, rows=0)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (report.origin.phase, report.origin.tensor) == ("input", "args[0]")


def test_an_infinity_written_over_a_half_precision_result_is_not_called_an_overflow(device):
    block = Apply(lambda self, x: overwrite(self.inner(x), math.inf) * 2, inner=linear(0.001))
    report = traced(chain(block=block).to(device).half(), batch(device).half() * 1000)
    assert blamed(report) == ("forward", "block", None, "unknown")


@pytest.mark.parametrize("ops", [True, False])
@pytest.mark.parametrize("rows", [3, 300_000])  # on a device, a large tensor is measured at once
def test_an_overwritten_output_is_not_healthy(device, ops, rows):
    model = Apply(lambda self, x: overwrite(self.head(x)), head=linear(1.0)).to(device)
    with nantrace.trace(model, ops=ops) as report:
        model(torch.ones(rows, 4, device=device))
    assert blamed(report) == ("forward", "", None, "unknown")


def test_an_output_overwritten_after_the_model_is_not_the_models_fault(device):
    report = traced(chain(head=linear(1.0)).to(device), batch(device), loss=lambda y: overwrite(y).sum())
    assert blamed(report) == ("forward", None, None, "unknown")


def test_an_overwritten_metric_is_not_healthy(device):
    model = linear(1.0).to(device)
    with nantrace.trace(model) as report:
        overwrite(model(batch(device)).norm()).item()
    assert blamed(report) == ("forward", None, None, "unknown")


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, spoilt):
        context.save_for_backward(x, weight)
        context.spoilt = spoilt
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        gradients = gradient @ weight.t(), x.t() @ gradient
        overwrite(gradients[context.spoilt])
        return *gradients, None


@pytest.mark.parametrize("spoilt", [0, 1])
def test_a_kernel_in_a_hand_written_backward(device, spoilt):
    block = Apply(lambda self, x: Product.apply(x, self.weight, spoilt), weight=nn.Parameter(torch.ones(4, 4)))
    report = traced(chain(first=linear(1.0), block=block, last=linear(1.0)).to(device), batch(device))
    assert blamed(report) == ("backward", "block", None, "unknown")


class Fused(torch.optim.Optimizer):
    def __init__(self, weight, target):
        super().__init__([weight], {})
        self.weight, self.target = weight, target

    def step(self):
        moment = self.state[self.weight].setdefault("moment", torch.zeros_like(self.weight))
        overwrite(self.weight if self.target == "weight" else moment)


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("target", ["weight", "weight.moment"])
def test_an_optimizer_whose_kernel_writes_a_nan_is_not_healthy(device, target, steps):
    model = chain(first=linear(1.0), last=linear(1.0)).to(device)
    optimizer = Fused(model.last.weight, target)
    with nantrace.trace(model) as report:
        for _ in range(steps):
            model(batch(device)).sum().backward()
            optimizer.step()
    assert (*blamed(report), report.origin.tensor) == ("optimizer", "last", None, "unknown", target)


def test_a_gradient_overwritten_before_the_update_is_not_healthy(device):
    model = chain(only=linear(1.0)).to(device)
    with nantrace.trace(model) as report:
        model(batch(device)).sum().backward()
        overwrite(model.only.weight.grad)
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert (report.origin.op, report.origin.cause) == (None, "unknown")
    assert "outside the model" not in verdict(report)


def test_an_overwritten_buffer_is_not_said_to_predate_the_step(device):
    block = Apply(lambda self, x: (x + self.running, overwrite(self.running))[0], running=nn.Buffer(torch.ones(4)))
    report = traced(chain(first=linear(1.0), block=block).to(device), batch(device))
    assert (*blamed(report), report.origin.tensor) == ("parameter", "block", None, "unknown", "running")
    assert "NaN was written to block.running during the step" in verdict(report)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("stepped", ["first", "last"])
def test_a_weight_overwritten_after_an_update_is_not_blamed_on_the_optimizer(device, stepped, value):
    model = chain(first=linear(1.0), last=linear(1.0)).to(device)
    with nantrace.trace(model) as report:
        model(batch(device)).sum().backward()
        torch.optim.SGD(getattr(model, stepped).parameters(), 0.1).step()
        overwrite(model.last.weight, value)
        model(batch(device))
    assert (*blamed(report), report.origin.tensor) == ("parameter", "last", None, "unknown", "weight")


def test_a_buffer_set_to_infinity_out_of_sight_is_no_fault_while_it_does_no_harm(device):
    model = Apply(lambda self, x: self.head(x).minimum(self.cap), head=linear(1.0), cap=nn.Buffer(torch.ones(4)))
    with nantrace.trace(model.to(device)) as report:
        model(batch(device)).sum().backward()
        overwrite(model.cap, math.inf)
        model(batch(device)).sum().backward()
    assert report.status == "healthy"


def test_a_mask_that_a_kernel_applies_is_a_fault_only_if_it_reaches_the_loss(device):
    def forward(self, x):
        return overwrite(self.head(x + self.mask), -math.inf, rows=0), overwrite(self.mask, -math.inf, rows=0)

    def build():
        return Apply(forward, head=linear(1.0), mask=nn.Buffer(torch.zeros(4))).to(device)

    with nantrace.trace(model := build()) as report:
        model(torch.ones(300_000, 4, device=device))  # measured at once, so that no op can have made the mask
    assert report.status == "healthy"
    report = traced(build(), batch(device), loss=lambda outputs: outputs[0].sum())
    assert blamed(report) == ("forward", "", None, "unknown")


def test_a_large_value_that_a_kernel_wrote_overflows_where_it_is_used():
    block = Apply(lambda self, x: self.out(overwrite(x * 2, 3e38)), out=linear(1.0))
    assert blamed(traced(chain(first=linear(1.0), block=block), batch())) == ("forward", "block.out", "mm", "overflow")


def test_a_nan_that_a_kernel_clears_is_gone_however_far_it_had_spread():
    model = chain(
        first=linear(1.0),
        root=Apply(lambda x: (-x).sqrt()),
        trunk=nn.Sequential(*(linear(1.0) for _ in range(60))),
        clear=Apply(lambda x: overwrite(x, 1.0) * 2),
        last=linear(1.0),
    )
    with nantrace.trace(model) as report:
        model(batch())
    assert report.status == "healthy"
    assert [report.layers[name].activation.nans for name in ("trunk.59", "clear", "last")] == [12, 0, 0]
