"""Compiled code that stays compiled. It needs a C++ compiler, as inductor does."""

import math
import shutil
import subprocess
import sys
import textwrap
from collections import OrderedDict

import pytest
import torch
import torch._functorch.config
import torch._inductor.config
from helpers import Apply, assert_identical, blamed, linear, state_of, verdict
from torch import nn

import nantrace

pytestmark = [
    pytest.mark.skipif(not shutil.which("g++") and not shutil.which("clang++"), reason="no C++ compiler"),
    pytest.mark.skipif(torch.__version__ < "2.10", reason="see docs/supported.md"),
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1):
        yield
    torch.compiler.reset()


class Root(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.register_buffer("shift", torch.tensor(shift))

    def forward(self, x):
        inner = x.relu() + self.shift
        return inner.sqrt()


class Block(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.before, self.root, self.after = nn.Linear(8, 8, bias=False), Root(shift), nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return self.after(self.root(self.before(x)))


def blocks(*shifts):
    return nn.Sequential(OrderedDict((f"b{at}", Block(shift)) for at, shift in enumerate(shifts)))


def step(model, function=None, rows=4):
    torch.manual_seed(1)
    model.zero_grad()
    loss = (function or model)(torch.randn(rows, 8)).square().mean()
    loss.backward()
    return state_of(model, loss)


def traced(model, function=None, **options):
    with nantrace.trace(model, compiled=True, **options) as report:
        results = step(model, function)
    assert_identical(results, step(model, function))
    return report


def each_block(model):
    for block in model:
        block.compile()
    return model


def with_a_hook(model):
    model.b0.register_forward_hook(lambda module, args, output: output * 1)
    return torch.compile(model)


WAYS = {
    "whole": torch.compile,
    "dynamic": lambda model: torch.compile(model, dynamic=True),
    "each block": each_block,
    "function": lambda model: torch.compile(lambda x: model(x)),
    "hooked": with_a_hook,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("earlier", [True, False])
def test_the_module_and_line_of_a_forward_kernel(way, earlier):
    model = blocks(1.0, -0.5, 1.0)
    function = WAYS[way](model)
    if earlier:
        step(model, function)
    with torch.compiler.set_stance("fail_on_recompile" if earlier else "default"):
        report = traced(model, function)
    assert blamed(report)[:2] == ("forward", "b1.root"), report
    assert "return inner.sqrt()" in verdict(report) and "unseen" not in verdict(report)
    assert report.origin.stack[-1] == (__file__, report.origin.line, "forward")
    with torch.compiler.set_stance("fail_on_recompile"):
        step(model, function)


@pytest.mark.parametrize("way", ["whole", "each block"])
def test_a_backward_kernel(way, either_way):
    class Length(nn.Module):
        def forward(self, x):
            return x + (x * (x > 0)).sqrt()

    model = blocks(1.0, 1.0)
    model.b0.root = Length()
    report = traced(model, WAYS[way](model))
    assert blamed(report)[:2] == ("backward", "b0.root") and "(x > 0)).sqrt()" in verdict(report), report


def test_a_library_call_inside_compiled_code_keeps_its_cause():
    model = blocks(1.0, 1e30, 1.0)
    nn.init.constant_(model.b1.after.weight, 1e30)
    assert blamed(traced(model, torch.compile(model))) == ("forward", "b1.after", "mm", "overflow")


def test_of_the_loops_in_one_kernel_the_guilty_one_is_named():
    model = blocks(1.0)
    nn.init.constant_(model.b0.after.weight, 1e5)
    function = torch.autocast("cpu", torch.float16)(torch.compile(model))
    assert blamed(traced(model, function))[:2] == ("forward", "b0.after")


def test_a_mask_in_a_kernel_does_not_hide_its_log_of_0():
    model = blocks(1.0)
    model.b0.root = Apply(lambda x: x.masked_fill(torch.arange(8) > 5, -math.inf).softmax(-1).log())
    assert blamed(traced(model, torch.compile(model)))[:2] == ("forward", "b0.root")


def test_another_backend_names_the_op_and_says_what_it_cannot():
    model = blocks(-0.5)
    report = traced(model, torch.compile(model, backend="aot_eager"))
    assert (report.origin.op, report.origin.file) == ("sqrt", __file__) and "other than inductor" in verdict(report)


def test_an_eager_op_between_two_graphs():
    class Broken(nn.Module):
        @torch.compiler.disable
        def forward(self, x):
            return x.log()

    model = blocks(1.0, 1.0)
    model.b1.root = Broken()
    assert blamed(traced(model, torch.compile(model))) == ("forward", "b1.root", "log", "domain")


@pytest.mark.parametrize("shift, culprit", [(1.0, None), (-0.5, "root")])
def test_a_kernel_that_writes_a_mask_is_not_blamed_for_a_later_nan(shift, culprit):
    class Masked(nn.Module):
        def forward(self, x):
            scores = x.masked_fill(torch.arange(8) > 5, -math.inf)
            torch._dynamo.graph_break()
            return scores

    class Softmax(Root):
        def forward(self, x):
            return (x.softmax(-1) + self.shift).sqrt()

    model = nn.Sequential(OrderedDict(first=nn.Linear(8, 8), mask=Masked(), root=Softmax(shift)))
    report = traced(model, torch.compile(model))
    assert (report.status, report.origin and report.origin.module) == ("non_finite" if culprit else "healthy", culprit)


def test_a_scaled_gradient_that_overflows_in_a_kernel_is_the_loss_scale():
    model = nn.Sequential(OrderedDict(first=linear(0.01), gain=Apply(lambda x: x.sin() * 100))).half()
    compiled, scaler = torch.compile(model), torch.amp.GradScaler("cpu", init_scale=1024)
    with nantrace.trace(model, scaler=scaler, compiled=True) as report:
        scaler.scale(compiled(torch.ones(2, 4).half()).float().sum()).backward()
    assert (report.origin.module, report.origin.cause) == ("gain", "loss_scale")
    assert report.origin.magnitude == pytest.approx(102400, rel=0.01)


def test_a_whole_training_step_in_one_compiled_function():
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        @torch.compile
        def one(x):
            model(x).square().mean().backward()
            optimizer.step()

        return one

    model, twin, x = blocks(1.0), blocks(1.0), torch.randn(4, 8)
    twin.load_state_dict(model.state_dict())
    one = train(model)
    with nantrace.trace(model, compiled=True) as report:
        one(x)
    train(twin)(x)
    assert report.status == "healthy", report
    assert_identical(state_of(model), state_of(twin))


def test_with_no_model_named_and_at_module_boundaries():
    model = torch.compile(blocks(1.0, -0.5))
    with nantrace.trace(compiled=True) as report:
        step(model)
    assert report.origin.module == "b1.root"
    assert traced(model, ops=False).status == "non_finite"


def test_a_finite_eager_step_is_not_confirmed_and_points_to_the_option():
    model = torch.compile(blocks(1.0))
    with pytest.warns(UserWarning, match="eagerly"), nantrace.trace(model) as report:
        step(model)
    assert report.status == "incomplete" and "compiled=True" in verdict(report)


@pytest.mark.parametrize(
    "module, name", [("_dynamo.eval_frame", "FrameAction"), ("_inductor.codecache", "PyCodeCache")]
)
def test_with_a_torch_that_does_not_fit_the_step_goes_on(module, name, monkeypatch):
    model = torch.compile(blocks(1.0))
    step(model)
    monkeypatch.delattr(f"torch.{module}.{name}")
    with nantrace.trace(model, compiled=True) as report:
        step(model)
    assert report.status == "incomplete" and "is not supported" in verdict(report)


class Tiny(nn.Module):
    """Inductor computes expm1(x) as exp(x) - 1."""

    def forward(self, x):
        return (x.relu() + 1e-9).expm1().log()


def test_watch_says_that_a_step_fails_only_when_compiled():
    model = nn.Sequential(OrderedDict(first=linear(1.0, 16, 16), tiny=Tiny(), last=linear(1.0, 16, 16)))
    compiled, optimizer = torch.compile(model), torch.optim.SGD(model.parameters(), lr=0.0)
    if compiled(-torch.ones(2, 16)).isfinite().all():
        pytest.skip("this CPU's kernels are exact here")
    watched = nantrace.watch(lambda x: compiled(x).mean(), model)
    for sign in (1, -1):
        watched(sign * torch.ones(2, 16)).backward()
        optimizer.step()
    watched.close()
    (report,) = watched.reports
    assert (report.step, report.origin.module) == (1, "tiny") and "only when compiled" in verdict(report)


@pytest.mark.parametrize("half", [True, False])
def test_keep_fp32_compiles_whole(half):
    def forward(self, x):
        with torch.autocast("cpu", torch.float16, enabled=not half):
            return self.loud(x) @ self.last.weight

    model = Apply(forward, loud=nn.Sequential(linear(3e4), linear(1e-4)), last=linear(0.5))
    model, x = (model.half(), torch.ones(2, 4).half()) if half else (model, torch.ones(2, 4))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert not compiled(x).isfinite().any()
    with nantrace.keep_fp32(model, "loud"):
        assert compiled(x).isfinite().all() and torch.equal(compiled(x), model(x))
    assert not compiled(x).isfinite().any()


@pytest.mark.parametrize("way", ["model = torch.compile(model)", "model.compile()", "one = torch.compile(one)"])
def test_run_keeps_a_script_compiled(way, tmp_path):
    script = f"""
        import torch
        class Root(torch.nn.Module):
            def forward(self, x):
                return (x + 1).sqrt() * (1 if torch.compiler.is_compiling() else torch.nan)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), Root(), torch.nn.Linear(8, 8, bias=False))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        def one(x):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
        {way}
        for number in range(6):
            one(torch.randn(4, 8) * (100 if number == 3 else 0.01))
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    done = subprocess.run([sys.executable, "-m", "nantrace", "run", "train.py"], cwd=tmp_path, capture_output=True)
    (path,) = (tmp_path / "nan-reports").glob("*.json")
    report = nantrace.load(path)
    assert (report.step, report.origin.module, report.origin.line) == (3, "1", 5), done.stderr.decode()
