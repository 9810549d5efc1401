"""`compare`: the error against fp32, who is blamed for it, and what is left alone."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, assert_identical, blamed, chain, linear, prose, state_of, verdict
from torch import nn
from torch.utils.checkpoint import checkpoint

import nantrace

BF16, FP16 = torch.bfloat16, torch.float16
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
ONES = torch.ones(2, 4)


def mlp(inputs=8, outputs=8, hidden=16):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


def under(dtype, forward, device="cpu"):
    def loss():
        with torch.autocast(device, dtype):
            return forward()

    return loss


def classifying(model, dtype=BF16, device="cpu", rows=32, classes=8):
    x, labels = torch.randn(rows, 8).to(device), torch.randint(classes, (rows,)).to(device)
    return under(dtype, lambda: F.cross_entropy(model(x).float(), labels), device)


def with_far_logits(device="cpu"):
    model = chain(body=mlp(), act=nn.Tanh(), head=nn.Linear(8, 8))
    nn.init.constant_(model.head.bias, -200.0)
    return model.to(device), classifying(model, device=device)


def test_the_errors_are_those_of_two_plain_runs():
    model, x = mlp(), torch.randn(32, 8)

    def gradients(loss):
        return torch.autograd.grad(loss, list(model.parameters()))

    def error(rounded, true):
        return math.sqrt(
            sum((a - b).square().sum() for a, b in zip(rounded, true)) / sum(b.square().sum() for b in true)
        )

    loss = under(BF16, lambda: model(x).float().square().mean())
    rounded, true = gradients(loss()), gradients(model(x).square().mean())
    report = nantrace.compare(loss, model)
    assert (report.status, report.origin, report.fix) == ("healthy", None, None)
    assert report.error == pytest.approx(error(rounded, true), rel=1e-3)
    assert report.layers["2"].error == pytest.approx(error(rounded[2:], true[2:]), rel=1e-3)
    assert report.layers["1"].error is None


@devices
def test_logits_far_from_0_are_blamed_and_the_fix_holds(device):
    model, loss = with_far_logits(device)
    report = nantrace.compare(loss, model)
    assert (report.status, blamed(report)) == ("imprecise", ("forward", "head", "addmm", "rounding"))
    assert (
        "are about -200. At that size, bf16 values are 1 apart," in verdict(report) and report.origin.file == __file__
    )
    assert (report.fix.fp32_modules, report.fix.verified, report.layers["head"].risk) == (["head"], True, "origin")
    exec(str(report.fix), {"nantrace": nantrace, "model": model})
    assert nantrace.compare(loss, model).status == "healthy"


def test_a_report_is_saved_loaded_and_drawn(tmp_path):
    model, loss = with_far_logits()
    report = nantrace.compare(loss, model)
    for suffix in ("json", "svg", "html"):
        report.save(tmp_path / f"step.{suffix}")
    again = nantrace.load(tmp_path / "step.json")
    assert (again.error, again.fix, str(again.fix), str(again)) == (
        report.error,
        report.fix,
        str(report.fix),
        str(report),
    )
    assert dict(again.layers) == dict(report.layers)
    assert "gradient error" in (tmp_path / "step.svg").read_text(encoding="utf-8")


def test_one_line_that_many_layers_share_is_blamed_in_all_of_them():
    class Shifted(nn.Module):
        def forward(self, x):
            return (x + 100) - 100

    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(8, 8), Shifted(), nn.LayerNorm(8))))
    report = nantrace.compare(classifying(model), model)
    assert blamed(report)[2:] == ("add", "rounding") and isinstance(model.get_submodule(report.origin.module), Shifted)
    assert len(report.fix.fp32_modules) == 12


@pytest.mark.parametrize("seed", range(3))
def test_an_error_that_is_spread_blames_no_one(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(*(layer for _ in range(40) for layer in (nn.Linear(8 * 4, 32), nn.Tanh())))
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight, 1.7)
    x, y = torch.randn(32, 32), torch.randn(32, 32)
    report = nantrace.compare(under(BF16, lambda: F.mse_loss(model(x).float(), y)), model)
    assert (report.status, blamed(report)[1:], report.fix) == ("imprecise", (None, None, "rounding"), None)
    assert "spread over the whole model" in verdict(report)


@pytest.mark.parametrize("rows, noise, classes", [(256, 0.3, False), (4, 0, False), (32, 0, True), (256, 1, True)])
@pytest.mark.parametrize("seed", range(2))
def test_near_convergence_it_cannot_tell(rows, noise, classes, seed):
    torch.manual_seed(seed)
    model, x = mlp(8, 4), torch.randn(rows, 8)
    y = x @ torch.randn(8, 4) + noise * torch.randn(rows, 4)

    def loss():
        return F.cross_entropy(model(x).float(), y.argmax(1)) if classes else F.mse_loss(model(x).float(), y)

    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(600):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    report = nantrace.compare(under(BF16, loss), model)
    assert report.origin is None and report.status == ("incomplete" if report.error > 0.03 else "healthy")
    assert ("no clear answer" in verdict(report) and "another step" in verdict(report)) == (report.error > 0.03)


@pytest.mark.parametrize("seed", range(5))
def test_scalars_whose_gradient_happens_to_cancel_raise_no_alarm(seed):
    torch.manual_seed(seed)
    blocks = [Apply(lambda m, x: x + m.f(x), f=nn.Sequential(nn.Linear(8, 8), nn.PReLU())) for _ in range(12)]
    model = nn.Sequential(*blocks)
    assert nantrace.compare(classifying(model), model).status == "healthy"


@devices
def test_gradients_that_underflow_get_a_loss_scale(device):
    model, x = mlp().to(device), torch.randn(256, 8).to(device)
    loss = under(FP16, lambda: model(x).float().square().mean() / 2**14, device)
    report = nantrace.compare(loss, model)
    assert (report.origin.phase, report.origin.cause, report.fix.fp32_modules) == ("backward", "underflow", [])
    scaler = torch.amp.GradScaler(device, init_scale=report.fix.loss_scale)
    assert nantrace.compare(loss, model, scaler=scaler).status == "healthy"


def test_activations_that_underflow_are_not_a_matter_of_loss_scale():
    model = chain(body=mlp(), faint=Apply(lambda x: x * ((x * 1e-7).float() * 1e7).detach()), head=nn.Linear(8, 8))
    report = nantrace.compare(classifying(model, FP16), model)
    assert blamed(report) == ("forward", "faint", "mul", "underflow")
    assert (report.fix.fp32_modules, report.fix.loss_scale) == (["faint"], None)


@devices
@pytest.mark.parametrize("offset", [0, 50])
def test_routing_that_flips_counts_but_a_near_tie_does_not(offset, device):
    def route(router, x):
        scores = router.gate(x)
        return scores.gather(1, (scores + offset).topk(3).indices).sum(1, keepdim=True) * x

    model = chain(router=Apply(route, gate=nn.Linear(8, 32)), head=nn.Linear(8, 8)).to(device)
    report = nantrace.compare(classifying(model, device=device, rows=128), model)
    assert blamed(report) == (("forward", "router", "add", "rounding") if offset else None)
    assert ("of the choices of topk in router" in verdict(report)) == bool(offset)


def test_a_kernel_that_adds_up_in_half_precision_is_blamed():
    pool = Apply(lambda x: x.new_zeros(2, 8).index_put((torch.arange(len(x)) % 2,), x, accumulate=True) / len(x))
    model = chain(body=nn.Linear(8, 8), act=nn.Sigmoid(), pool=pool, head=nn.Linear(8, 8)).bfloat16()
    x = torch.randn(4000, 8).bfloat16()
    report = nantrace.compare(lambda: model(x).float().square().mean(), model)
    assert blamed(report) == ("forward", "pool", "index_put", "rounding") and "accumulates in bf16" in verdict(report)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 8 - 8


def test_rounding_in_a_hand_written_backward():
    model = chain(body=mlp(), custom=Apply(Rounded.apply), head=nn.Linear(8, 8))
    assert blamed(nantrace.compare(classifying(model), model)) == ("backward", "custom", "Rounded", "rounding")


def rotated(x):
    pairs = torch.view_as_complex(x.float().reshape(-1, 4, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones(4), torch.arange(4.0)).to(x.device)).flatten(1).type_as(x)


def written_in_slices(x):
    out = torch.empty_like(x)
    out[:, :4], out[:, 4:] = x[:, 4:], x[:, :4].tanh()
    out[0].mul_(2)
    return out


def attended(x, **options):
    heads = x.view(2, 2, -1, 8)
    return F.scaled_dot_product_attention(heads, heads.flip(2), heads, **options).reshape(x.shape)


HEALTHY_PARTS = {
    "complex": lambda: Apply(rotated),
    "slices": lambda: Apply(written_in_slices),
    "dropout": lambda: nn.Dropout(0.3),
    "noise": lambda: Apply(lambda x: x + torch.randn_like(x)),
    "attention": lambda: Apply(lambda x: attended(x, is_causal=True)),
    "masked attention": lambda: Apply(lambda x: attended(x, attn_mask=torch.ones(8, 8, device=x.device).tril() > 0)),
    "attention dropout": lambda: Apply(lambda x: attended(x, dropout_p=0.2)),
    "checkpoint": lambda: Apply(lambda m, x: checkpoint(m.f, x, use_reentrant=False), f=mlp()),
    "reentrant": lambda: Apply(lambda m, x: checkpoint(m.f, x, use_reentrant=True), f=mlp()),
    "lstm": lambda: Apply(lambda m, x: m.f(x.view(8, 4, 8))[0].flatten(0, 1), f=nn.LSTM(8, 8)),
    "batch norm": lambda: nn.Sequential(nn.BatchNorm1d(8), nn.ReLU(inplace=True)),
    "kinks": lambda: nn.Sequential(nn.LeakyReLU(), nn.Hardtanh(-0.2, 0.2), Apply(torch.abs)),
    "sorted": lambda: Apply(lambda x: x.sort(0).values),
    "stable softmax": lambda: Apply(lambda x: (x - x.max(1, keepdim=True).values.detach()).softmax(1)),
    "selected": lambda: Apply(lambda x: x + x[x > 0].mean()),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "fft": lambda: Apply(lambda x: torch.fft.irfft(torch.fft.rfft(x.float()).conj())),
    "read out": lambda: Apply(lambda x: x / x.abs().max().item()),
}


@devices
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("part", HEALTHY_PARTS)
def test_ordinary_code_is_healthy_and_is_left_as_it_was(part, dtype, device):
    if part == "lstm" and device == "cpu" and dtype is FP16:
        pytest.skip("few CPUs have this kernel")
    model = chain(body=mlp(), part=HEALTHY_PARTS[part](), head=nn.Linear(8, 8)).to(device)
    loss, scaler = classifying(model, dtype, device), torch.amp.GradScaler(device, init_scale=256)
    model.head.weight.grad = torch.ones_like(model.head.weight)
    before = state_of(model)
    report = nantrace.compare(loss, model, scaler=scaler)
    assert report.status == "healthy" and 0 < report.error < 0.02, report
    assert_identical(state_of(model), before)


def test_a_sparse_gradient():
    model, tokens = chain(table=nn.Embedding(20, 8, sparse=True), head=mlp()), torch.randint(20, (32,))
    report = nantrace.compare(under(BF16, lambda: model(tokens).float().square().mean()), model)
    assert report.status == "healthy" and 0 < report.layers["table"].error < 0.02


def test_a_kernel_outside_torch_is_not_taken_for_healthy():
    class Outside(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = torch.empty(x.shape)
            out.numpy()[:] = x.detach().float().numpy()
            return out

        backward = staticmethod(lambda ctx, gradient: gradient)

    model = chain(body=mlp(), outside=Apply(Outside.apply), head=nn.Linear(8, 8))
    report = nantrace.compare(classifying(model), model)
    assert report.status == "incomplete" and "a kernel outside torch" in verdict(report)


def in_bf16(device="cpu"):
    model, x = mlp(8, 8, 64).to(device, BF16), torch.randn(32, 8).to(device, BF16)
    return model, lambda: model(x).float().square().mean()


@devices
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("rate", [1e-5, 1e-2])
def test_an_update_that_is_too_small_for_the_weights(rate, options, device):
    model, loss = in_bf16(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, **options)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    loss().backward()
    optimizer.step()
    optimizer.register_step_post_hook(lambda *args: pytest.fail("the user's hook ran"))
    before = state_of(model), copy.deepcopy(optimizer.state_dict()["state"]), scheduler.state_dict()
    report = nantrace.compare(loss, model, optimizer=optimizer)
    assert report.status == ("imprecise" if rate < 1e-3 else "healthy"), report
    assert rate > 1e-3 or (report.origin.phase, report.origin.cause) == ("optimizer", "lost_update")
    assert_identical((state_of(model), optimizer.state_dict()["state"]), before[:2])
    assert scheduler.state_dict() == before[2]


class Careful(torch.optim.Optimizer):
    """Sign descent, in three ways that lose nothing in bf16."""

    def __init__(self, weights, way):
        super().__init__(weights, {"way": way})

    @torch.no_grad()
    def step(self):
        for weight in (weight for weight in self.param_groups[0]["params"] if weight.grad is not None):
            move, state = -2e-5 * weight.grad.sign(), self.state[weight]
            if self.defaults["way"] == "master":
                weight.copy_(state.setdefault("master", weight.float()).add_(move))
            elif self.defaults["way"] == "kahan":
                owed, old = state.setdefault("owed", torch.zeros_like(weight)).add_(move), weight.clone()
                owed.add_(old - weight.add_(owed))
            else:
                bits = (weight.float() + move).view(torch.int32)
                weight.copy_((bits + torch.randint_like(bits, 1 << 16)).bitwise_and_(-65536).view(torch.float32))


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("way", ["master", "kahan", "stochastic"])
def test_optimizers_that_make_up_for_rounding_lose_nothing(way, steps):
    model, loss = in_bf16()
    optimizer = Careful(model.parameters(), way)
    for _ in range(steps):
        loss().backward()
        optimizer.step()
    report = nantrace.compare(loss, model, optimizer=optimizer)
    assert report.status == "healthy" and bool(optimizer.state) == bool(steps), report


def test_a_second_moment_that_underflows():
    model, x = mlp().half(), torch.randn(32, 8).half()
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-5)
    report = nantrace.compare(lambda: model(x).float().square().mean() / 4, model, optimizer=optimizer)
    assert report.origin.tensor.endswith(".exp_avg_sq") and "times as far as in fp32" in verdict(report)


@pytest.mark.parametrize("offset, threshold, status", [(100, 100.3, "imprecise"), (0, 0.3, "healthy")])
def test_a_mask_that_keeps_few_is_judged_by_those(offset, threshold, status):
    model, x = chain(body=mlp()), torch.randn(512, 8)

    def loss():
        y = model(x)
        return (y.float().square() * (y + offset > threshold)).mean()

    assert nantrace.compare(under(BF16, loss), model).status == status


def test_a_large_residual_stream_is_cured_where_it_begins():
    blocks = [Apply(lambda m, x: x + m.f(x), f=nn.Sequential(nn.LayerNorm(8), mlp())) for _ in range(6)]
    model = nn.Sequential(nn.Linear(8, 8), *blocks, nn.LayerNorm(8), nn.Linear(8, 8))
    nn.init.constant_(model[0].bias, 100.0)
    report = nantrace.compare(loss := classifying(model), model)
    with nantrace.keep_fp32(model, report.fix.fp32_modules):
        assert nantrace.compare(loss, model).error < report.error / 3


def test_optimizer_state_that_cannot_decay():
    model, loss = in_bf16()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    loss().backward()
    for weight in model.parameters():
        moments = {"exp_avg": weight.grad * 4, "exp_avg_sq": weight.grad.square() * 4}
        optimizer.state[weight] = {"step": torch.tensor(5000.0), **moments}
    origin = nantrace.compare(loss, model, optimizer=optimizer).origin
    assert origin.cause == "lost_update" and origin.tensor.endswith(".exp_avg_sq")


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("rate", [1e-3, 0.1])
def test_a_slow_average_is_stuck_and_a_fast_one_has_arrived(rate, in_place):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.ones(8, dtype=BF16))

        def forward(self, x):
            target = torch.full_like(self.level, 1.02)
            self.level = self.level.lerp_(target, rate) if in_place else self.level.lerp(target, rate)
            return x

    model = chain(body=mlp(), average=Average())
    report = nantrace.compare(classifying(model), model)
    assert (model.average.level == 1).all() and report.status == ("imprecise" if rate < 0.01 else "healthy")
    if rate < 0.01:
        assert (report.origin.tensor, report.fix.fp32_modules) == ("level", ["average"])


def test_a_step_with_an_inf_gets_the_verdict_of_trace():
    model, x = chain(first=linear(300.0), second=linear(300.0)), torch.ones(2, 4)
    report = nantrace.compare(under(FP16, lambda: model(x).float().sum()), model)
    assert (report.status, blamed(report), report.error) == (
        "non_finite",
        ("forward", "second", "mm", "overflow"),
        None,
    )


def test_so_does_an_update_that_makes_one():
    model, x = chain(only=linear(0.01)).half(), torch.full((2, 4), 1e-3).half()
    optimizer = torch.optim.Adam(model.parameters())
    report = nantrace.compare(lambda: model(x).float().sum(), model, optimizer=optimizer)
    assert (report.status, report.origin.phase, report.origin.module) == ("non_finite", "optimizer", "only")
    assert model.only.weight.isfinite().all() and not optimizer.state


def test_a_step_in_fp32_says_so_and_a_healthy_trace_in_half_points_here():
    model, x = mlp(), torch.randn(4, 8)
    assert "nothing in this step is computed in half" in verdict(nantrace.compare(lambda: model(x).sum(), model))
    for loss, points in ((lambda: model(x).sum(), False), (classifying(model), True)):
        with nantrace.trace(model) as report:
            loss().backward()
        assert ("nantrace.compare" in verdict(report)) == points


def test_an_optimizer_that_needs_a_closure_leaves_the_report_incomplete():
    model, loss = in_bf16()
    report = nantrace.compare(loss, model, optimizer=torch.optim.LBFGS(model.parameters()))
    assert report.status == "incomplete" and "could not try the optimizer's update" in verdict(report)


def test_bad_arguments_are_named():
    model, x = mlp(), torch.randn(4, 8)
    for error, words, loss, options in [
        (TypeError, "function of no arguments", model, {}),
        (TypeError, "returned a str", lambda: str(model(x)), {}),
        (ValueError, "never called the model", lambda: x.sum(), {}),
        (ValueError, "no parameter of the model got one", lambda: model(x).sum().detach(), {}),
        (TypeError, "optimizer must be", lambda: model(x).sum(), {"optimizer": "adam"}),
        (ValueError, "none of the model's", lambda: model(x).sum(), {"optimizer": torch.optim.SGD(mlp().parameters())}),
    ]:
        with pytest.raises(error, match=words):
            nantrace.compare(loss, model, **options)


def test_a_step_that_runs_out_of_memory_is_told_to_use_a_smaller_batch():
    model = chain(norm=nn.BatchNorm1d(8), greedy=Apply(lambda x: x + torch.empty(1 << 50).sum()))
    loss = classifying(model)
    before = state_of(model)
    with pytest.raises(torch.OutOfMemoryError, match="smaller batch"):
        nantrace.compare(loss, model)
    assert_identical(state_of(model), before)


@torch.library.custom_op("nantrace_tests::greedy_in_fp32", mutates_args=())
def greedy_in_fp32(x: torch.Tensor) -> torch.Tensor:
    return x + torch.zeros(1 << 50 if x.dtype is torch.float32 else 1, dtype=x.dtype)


@torch.library.custom_op("nantrace_tests::only_half", mutates_args=())
def only_half(x: torch.Tensor) -> torch.Tensor:
    assert x.dtype is BF16
    return x * 3


@pytest.mark.parametrize("op, words", [(greedy_in_fp32, "smaller batch"), (only_half, "has no fp32 kernel")])
def test_what_cannot_run_in_fp32_leaves_the_report_incomplete(op, words):
    model = chain(body=mlp(), odd=Apply(lambda x: x * op(x.detach())))
    report = nantrace.compare(classifying(model), model)
    assert report.status == "incomplete" and words in verdict(report) and report.layers["body"].activation


def test_a_saved_step_is_compared_through_replay(tmp_path):
    model, _ = with_far_logits()
    x, labels = torch.randn(32, 8), torch.randint(8, (32,))

    def loss(x):
        with torch.autocast("cpu", BF16):
            return F.cross_entropy(model(x).float(), labels) * (math.nan if broken else 1)

    broken, optimizer = True, torch.optim.SGD(model.parameters())
    watched = nantrace.watch(loss, model, directory=tmp_path, on_failure="raise", snapshot=True)
    with pytest.raises(nantrace.NonFiniteError):
        watched(x).backward()
        optimizer.step()
    watched.close()
    broken = False
    assert nantrace.compare(nantrace.replay(next(tmp_path.glob("*.json")), model, loss), model).origin.module == "head"


@pytest.mark.parametrize(("rates", "status"), [([0.913, 0.377], "imprecise"), ([0.75, 0.25], "healthy")])
def test_a_buffer_that_was_rounded_before_the_step(rates, status):
    turn = Apply(lambda self, x: x * (torch.arange(0, 4000, 500.0)[:, None] * self.rates.float()).cos().to(x), no=None)
    turn.register_buffer("rates", torch.tensor(rates))
    model, x = chain(first=nn.Linear(4, 2), turn=turn, head=nn.Linear(2, 3)).bfloat16(), torch.randn(8, 4).bfloat16()
    report = nantrace.compare(lambda: model(x).float().square().mean(), model)
    assert (report.status, report.origin and report.origin.tensor) == (status, None if status == "healthy" else "rates")


def test_a_choice_that_only_a_buffer_depends_on():
    def balance(self, x):
        load = (torch.tensor([40950, 40920, 40880, 40990]) + self.load).float()
        self.bias += (load.mean() - load).sign()
        return x

    router = Apply(balance, no=None)
    router.register_buffer("load", torch.zeros(4).bfloat16())
    router.register_buffer("bias", torch.zeros(4))
    model = chain(first=nn.Linear(4, 4).bfloat16(), router=router)
    report = nantrace.compare(lambda: model(torch.ones(2, 4).bfloat16()).float().sum(), model)
    assert (report.status, report.origin.module) == ("imprecise", "router")


def test_a_lost_update_is_judged_without_the_loss_scale():
    model = chain(layer=linear(1.0)).bfloat16()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-4), torch.amp.GradScaler("cpu", init_scale=1024.0)
    report = nantrace.compare(lambda: model(ONES.bfloat16()).float().sum(), model, scaler=scaler, optimizer=optimizer)
    assert (report.status, report.origin.phase) == ("imprecise", "optimizer")


def test_only_the_whole_of_an_update_is_100_percent():
    model = chain(layer=linear(1.0, inputs=1000, outputs=1)).bfloat16()
    model.layer.weight.data[0, 0] = 0  # the one weight that is small enough to move
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    report = nantrace.compare(lambda: model(torch.ones(1000).bfloat16()).float().sum(), model, optimizer=optimizer)
    assert "99% of the update" in prose(report)
