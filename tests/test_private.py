"""Each private torch API still does what nantrace relies on. After a torch upgrade, look here first."""

import copy
import sys
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule

from nantrace._torch import private


class Log(private.DispatchMode):
    def __init__(self, run=lambda func, args, kwargs: private.kernel_of(func)(*args, **kwargs)):
        super().__init__()
        self.seen, self.run = [], run

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(private.schema_of(func).name)
        return self.run(func, args, kwargs or {})


def test_autograd_numbers_and_nodes():
    seen = []

    class Mine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            seen.append(private.current_node())
            return gradient

    y = Mine.apply(torch.ones((), requires_grad=True))
    assert private.node_number(y.grad_fn) == private.sequence_nr() - 1
    assert type(y.grad_fn.next_functions[0][0]) is private.AccumulateGrad
    y.backward()
    assert seen == [y.grad_fn] and private.function_class(y.grad_fn) is Mine and private.current_node() is None


def test_modes_and_quiet():
    x = torch.ones(2, requires_grad=True)
    with Log() as log:
        with private.Quiet():
            assert not x.cos().requires_grad
        with private.quiet_for(x):
            assert not x.cos().requires_grad
        assert private.mode_count() == 1 and private.pop_mode(log) and not private.pop_mode(log)
        x.tan()
        private.push_mode(log)
        x.sin()
    assert log.seen == ["aten::sin"]


def test_dispatch_keys_come_back():
    x = torch.randn(3, 3, dtype=torch.complex64)
    with Log(lambda func, args, kwargs: private.call_as_if_untraced(func, args, kwargs, None)):
        inverse = torch.linalg.pinv(x)
    assert torch.equal(inverse, torch.linalg.pinv(x))
    assert private.has_kernel("aten::mm", "AutocastCPU") and not private.has_kernel("aten::sin", "AutocastCPU")


def test_tensors():
    x = torch.ones(2, 2)
    assert private.base_of(x[0]) is x and private.version_of(x.add_(1)) == 1
    assert private.is_zero_tensor(torch._efficientzerotensor(2)) and not private.is_zero_tensor(x)
    assert private.sparse_values(torch.eye(2).to_sparse()).tolist() == [1, 1]
    torch.vmap(lambda row: row * (private.unwrap_functorch(row) is x or 1 / 0))(x)
    assert private.is_legacy_batched(torch._add_batch_dim(x, 0, 1))
    jagged = torch.nested.nested_tensor([x[0], x[1, :1]], layout=torch.jagged)
    assert private.is_wrapper_subclass(type(jagged)) and private.has_python_dispatch(jagged)
    assert not private.is_wrapper_subclass(torch.Tensor) and not private.has_python_dispatch(x)


def test_batched_kernels():
    copies = [torch.empty(2), torch.empty(1)]
    private.copy_all(copies, [torch.tensor([1.0, -3.0]), torch.tensor([torch.nan])])
    assert str([copy.abs().max().item() for copy in copies]) == "[3.0, nan]"
    assert str(private.flatten(copies).tolist()) == "[1.0, -3.0, nan]"


def test_modules():
    model = nn.Sequential(nn.BatchNorm1d(2))
    assert private.children_of(model) == {"0": model[0]} and private.parameters_of(model[0])["bias"] is model[0].bias
    assert "running_var" in private.buffers_of(model[0])
    assert callable(getattr(*private.MODULE_CALL)) and callable(getattr(*private.ENGINE))
    assert isinstance(checkpoint_wrapper(model), private.wrapper_types()) and FSDPModule in private.sharded_types()
    model[0].bias.register_post_accumulate_grad_hook(print)
    assert list(private.post_accumulate_hooks(model[0].bias).values()) == [print]


def test_compiled_code():
    def is_wrapped():
        return private.in_compiled_function(sys._getframe())

    model, function = nn.ReLU(), torch.compile(is_wrapped, backend="eager")
    assert private.is_compiled_function(function) and not private.is_compiled_function(torch.compiler.disable(print))
    with private.eager_stance():
        assert function() and not is_wrapped()
    model.compile(backend="eager")
    with ExitStack() as undo:
        private.uncompile(model, undo)
        assert not private.is_compiled(model)
    assert private.is_compiled(model) and isinstance(torch.compile(nn.ReLU()), private.wrapper_types())
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert private.anything_was_compiled()


def test_the_scaler_and_autocast():
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    assert private.scale_of(scaler) == 8
    scaler.scale(torch.ones(()))
    assert torch.equal(private.scale_of(scaler), torch.tensor(8.0))
    with torch.autocast("cpu"), private.no_autocast_at_all(), torch.autocast("cpu"):
        assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("name", private.BINDINGS)
def test_a_binding_runs_exactly_its_op(name):
    x = torch.arange(1.0, 5.0).view(2, 2)
    arithmetic = [((x, x.T + 1), {}), ((x, 2), {}), ((x, 0.5), {}), ((x, torch.tensor(3.0)), {})]
    with_alpha = [*arithmetic, ((x, 2), {"alpha": 3})]
    reductions = [((x, dims, *keep), {}) for dims in ([0], [], None) for keep in ((), (True,))]
    calls = {
        "view": [((x, [-1]), {}), ((x[0, :1], []), {})],
        "unsqueeze": [((x, 1), {})],
        "expand": [((x, [3, 2, 2]), {}), ((x, [2, 2]), {"implicit": True})],
        "permute": [((x, [1, 0]), {}), ((x[0, 0], []), {})],
        "cat": [(([x, x],), {}), (([x, x], 1), {})],
        "clone": [((x.T,), {}), ((x.T,), {"memory_format": torch.contiguous_format})],
        "mm": [((x, x), {})],
        "bmm": [((x[None], x[None]), {})],
        "addmm": [((x, x, x), {}), ((x, x, x), {"beta": 2, "alpha": 3})],
        "pow": [((x, 2), {}), ((x, 0.5), {})],
        **dict.fromkeys(("transpose", "select"), [((x, 0, 1), {})]),
        **dict.fromkeys(("add", "sub"), [*with_alpha, ((2.0, x), {}), ((2, 3), {})]),
        **dict.fromkeys(("mul", "div"), [*arithmetic, ((2.0, x), {}), ((2, 3), {})]),
        **dict.fromkeys(("sum", "mean"), [*reductions, ((x, [1]), {"dtype": torch.float64})]),
        **{"add_": with_alpha, "mul_": arithmetic},
    }
    base, _, overload = name.removeprefix("aten::").partition(".")
    op = getattr(getattr(torch.ops.aten, base), overload or "default")
    for args, kwargs in calls.get(base, [((x,), {})]):
        ours, theirs, seen = copy.deepcopy(args), copy.deepcopy(args), []
        with Log(lambda func, args, kwargs, seen=seen: seen.append(func) or func(*args, **kwargs)):
            result, expected = private.kernel_of(op)(*ours, **kwargs), op(*theirs, **kwargs)
        assert set(seen) == {op}
        assert len(seen) == 2 or (base == "detach" and len(seen) == 4)  # torch 2.6 shows each twice
        torch.testing.assert_close(result, expected, rtol=0, atol=0, check_stride=True)
