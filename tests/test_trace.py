"""The block itself: bad input, exceptions, limits, and what is left afterwards."""

import contextlib
import copy
import gc
import pickle
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from helpers import Apply, assert_identical, blamed, chain, linear, traced
from torch import nn

import nantrace
from nantrace._capture.intercept import dispatch
from nantrace._capture.per_op import pending
from nantrace._measure import meter

both_modes = pytest.mark.parametrize("ops", [True, False])
ONES = torch.ones(2, 4)


@pytest.mark.parametrize("model", [torch.relu, nn.Linear, {}, {"a": 1}, [nn.ReLU()]])
def test_something_that_is_not_a_module(model):
    with pytest.raises(TypeError, match="torch.nn.Module"):
        nantrace.trace(model)


def test_a_wrong_dtype_or_scaler():
    with pytest.raises(ValueError, match="torch.float16"):
        nantrace.trace(linear(1.0), dtype=torch.int8)
    with pytest.raises(TypeError, match="GradScaler"):
        nantrace.trace(linear(1.0), scaler=1024)


def test_a_report_cannot_be_read_early_nor_a_trace_entered_twice():
    block = nantrace.trace(linear(1.0))
    with block as report, pytest.raises(RuntimeError, match="after the block"):
        print(report.origin)
    with pytest.raises(RuntimeError, match="only once"):
        block.__enter__()


def test_a_model_that_never_ran():
    with nantrace.trace(linear(1.0)) as report:
        linear(1.0)(ONES).sum().backward()
    assert (report.status, report.origin, dict(report.layers)) == ("incomplete", None, {})
    assert "never ran" in str(report)


@both_modes
@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt()])
def test_an_exception_passes_through_and_the_report_holds_what_ran(error, ops):
    def fail(x):
        raise error

    model = chain(first=linear(1.0), second=Apply(fail), third=linear(1.0))
    with pytest.raises(type(error)) as caught, nantrace.trace(model, ops=ops) as report:
        model(ONES)
    assert caught.value is error
    assert (report.status, list(report.layers)) == ("incomplete", ["", "first", "second"])
    assert report.layers["first"].activation.max == 4 and type(error).__name__ in str(report)


def test_a_nested_or_concurrent_trace_is_refused_and_the_first_goes_on():
    model, errors = chain(layer=linear(1.0)), []

    def intrude():
        model(ONES)
        try:
            traced(model, ONES)
        except RuntimeError as error:
            errors.append(str(error))

    with nantrace.trace(model) as report:
        thread = threading.Thread(target=intrude)
        thread.start()
        thread.join()
        intrude()
    assert ["cannot nest" in error for error in errors] == [True, True]
    assert report.layers["layer"].calls == 1


@both_modes
def test_a_copy_made_inside_the_block_is_an_ordinary_model(ops):
    model = nn.Sequential(nn.Linear(4, 4))
    with nantrace.trace(model, ops=ops) as report:
        for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert torch.equal(clone(ONES), model(ONES))
    assert report.layers["0"].calls == 2


@both_modes
def test_a_backward_pass_after_the_block_does_not_reach_the_report(ops):
    model = chain(layer=linear(1.0))
    with nantrace.trace(model, ops=ops) as report:
        loss = model(ONES).sum()
    loss.backward()
    assert report.layers["layer"].gradient is None


@both_modes
@pytest.mark.usefixtures("either_way")
def test_no_tensor_is_kept_alive(ops, monkeypatch):
    monkeypatch.setattr(pending, "MAX_OPS", 4)
    storages = []

    def note(x):
        y = (x * 1e30 * 1e30).tanh() if len(storages) % 2 else x + 1
        storages.extend([weakref.ref(x.untyped_storage())])
        return y

    model = nn.Sequential(linear(1.0), *(Apply(note) for _ in range(20)))
    gc.disable()
    try:
        with nantrace.trace(model, ops=ops) as report, torch.no_grad():
            model(ONES)
            assert sum(storage() is not None for storage in storages) <= (4 if meter.DEFER_ON_CPU and ops else 0)
        assert not any(storage() is not None for storage in storages)
    finally:
        gc.enable()
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None and report.status == "healthy"


@both_modes
def test_meta_tensors_are_never_read(ops):
    with torch.device("meta"):
        report = traced(chain(a=nn.Linear(4, 4), b=nn.BatchNorm1d(4)), torch.ones(2, 4), ops=ops)
    assert (report.status, report.origin, list(report.graph.edges)) == ("incomplete", None, [("a", "b")])
    assert "meta tensors" in str(report) and "could not" not in str(report)


def test_a_block_that_outgrows_the_limit_says_so_and_goes_on(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_OPS", 50)
    model = linear(0.25)
    with nantrace.trace(model) as report:
        for _ in range(30):
            model(ONES).sum().backward()
    assert report.status == "incomplete" and "limit of 50 ops" in str(report)
    assert model.weight.grad[0, 0] == 60


@pytest.mark.usefixtures("lenient")
def test_an_output_that_cannot_be_read_costs_only_a_note():
    class Awkward(dict):
        def items(self):
            raise OSError("no")

    model = Apply(lambda self, x: self.odd(x)["y"].mul(-1).sqrt(), odd=Apply(lambda x: Awkward(y=x)))
    report = traced(model, torch.ones(2, requires_grad=True))
    assert blamed(report) == ("forward", "", "sqrt", "domain")
    assert "could not read the outputs of odd" in str(report)


@both_modes
def test_a_backward_pass_on_another_thread_is_not_called_healthy(ops):
    model = chain(layer=linear(0.0), root=Apply(torch.sqrt))
    with nantrace.trace(model, ops=ops) as report:
        thread = threading.Thread(target=model(ONES).sum().backward)
        thread.start()
        thread.join()
    assert blamed(report) == ("backward", None, None, "unknown")


def test_a_failure_of_ours_is_raised_under_strict():
    class Awkward(dict):
        def items(self):
            raise OSError("no")

    with pytest.raises(RuntimeError, match="could not read the outputs"):
        traced(Apply(lambda x: Awkward(y=x)), ONES)


def test_a_patch_that_someone_put_on_top_of_ours_stays():
    model, calls, before = linear(1.0), [], nn.Module._call_impl
    try:
        with nantrace.trace(model) as report:
            ours = nn.Module._call_impl
            nn.Module._call_impl = lambda *args: calls.append(1) or ours(*args)
            model(ONES)
        model(ONES)
    finally:
        nn.Module._call_impl = before
    assert (len(calls), report.layers[""].calls) == (2, 1)


def test_what_could_not_be_measured_is_not_called_healthy(monkeypatch):
    monkeypatch.setattr(meter, "DEFER_ON_CPU", True)

    def freed(x):
        y = x * 2
        total = y.sum()
        y.untyped_storage().resize_(0)
        return total

    report = traced(chain(layer=linear(1.0), freed=Apply(freed)), torch.ones(2, 4))
    assert report.status == "incomplete" and "could not be measured" in str(report)


@pytest.mark.parametrize("by", ["subclass", "mode"])
def test_a_torch_function_is_shown_no_more_than_without_the_trace(by):
    seen = []

    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            result = super().__torch_function__(func, types, args, kwargs)
            return result.add(result) if func in (torch.mm, torch.mul) else result

    class Listening(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    def step():
        seen.clear()
        x = torch.ones(2, 2).as_subclass(Doubling if by == "subclass" else torch.Tensor)
        with Listening() if by == "mode" else contextlib.nullcontext():
            loss = scripted(torch.cat([model(x) * x, x])).sum()
        gradient = torch.autograd.grad(loss.as_subclass(torch.Tensor), model.weight)[0]
        return [func for func in seen if func.__name__ != "__get__"], type(gradient), gradient.tolist()

    model, scripted = torch.nn.Linear(2, 2), torch.jit.CompilationUnit("def f(x): return x.t().mm(x)\n").f
    step(), step()  # TorchScript profiles its first calls
    expected = step()
    with nantrace.trace(model) as report:
        assert step() == expected
    assert report.status == "healthy"


def test_a_custom_op_that_is_run_again_draws_nothing():
    @torch.library.custom_op("test_trace::jitter", mutates_args=())
    def jitter(x: torch.Tensor) -> torch.Tensor:
        return x * x + random.random() + np.random.rand() + torch.rand(())

    model, draws = linear(1.0), []
    for block in (contextlib.nullcontext(), nantrace.trace(model)):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        with block:
            model(jitter(torch.ones(3, 4).half() * 300).float())
        draws.append((random.random(), np.random.rand(), torch.rand(()).item()))
    assert draws[0] == draws[1]


def test_singular_and_eigen_values_keep_their_last_bits():
    matrix = torch.randn(40, 30)

    def values():
        return torch.linalg.svdvals(matrix), torch.linalg.eigvalsh(matrix.T @ matrix), torch.linalg.cond(matrix)

    with nantrace.trace(linear(1.0)):
        inside = values()
    assert_identical(inside, values())
