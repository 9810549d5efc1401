"""Kernels that only a GPU has: cuDNN's, half-only ones, Triton's and fp4. Inductor is in test_inductor_cuda.py."""

import sys
from contextlib import closing, nullcontext

import pytest
import torch
from cuda_helpers import IN_THE_ROOT, pretend_installed, reports_of_watching, second_of_four_is_negative, stepping
from helpers import Apply, assert_identical, blamed, chain, linear, traced, verdict
from torch import Tensor, nn

import nantrace

cuda, needs_standin = pytest.mark.cuda, pytest.mark.standin
standin = sys.modules.get("standin")


def lstm(size=8, **options):
    return Apply(lambda m, x: m.layers(x)[0], layers=nn.LSTM(size, size, **options))


def skipping_bad_steps(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def update():
        if all(weight.grad.isfinite().all() for weight in model.parameters()):
            optimizer.step()
        optimizer.zero_grad()

    return update


def overflowing_lstm():
    """Only the input weights' gradient is large, as the inputs are large and those weights are zero."""
    model, x = chain(kernel=lstm()).cuda().half(), torch.full((4, 8, 8), 500.0).cuda().half()
    nn.init.zeros_(model.kernel.layers.weight_ih_l0)
    return model, x


@torch.library.custom_op("test_cuda_kernels::amplify_backward", mutates_args=("destination",))
def amplify_backward(gradient: Tensor, destination: Tensor) -> None:
    """Like flash-attn's backward, it takes only half precision, and fills what it is handed."""
    if gradient.dtype != torch.float16:
        raise RuntimeError("only fp16 is supported")
    destination.copy_(gradient * 4000)


class Amplify(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        destination = torch.empty_like(gradient)
        amplify_backward(gradient, destination)
        return destination


def overflowing_custom_op():
    model = chain(stem=linear(0.01), kernel=Apply(Amplify.apply)).cuda().half()
    return model, torch.full((2, 4), 0.01).cuda().half()


half_only_kernels = pytest.mark.parametrize("build", [overflowing_lstm, overflowing_custom_op])


@cuda
@half_only_kernels
def test_the_scale_is_blamed_for_an_overflow_in_a_half_only_kernel(build):
    model, x = build()
    report = traced(model, x, scale=256.0)
    assert report.origin.op and "born later" not in verdict(report), report
    assert (report.origin.phase, report.origin.cause) == ("backward", "loss_scale"), report
    assert report.origin.module.startswith("kernel")


@cuda
@half_only_kernels
def test_watch_rides_out_a_back_off_in_a_half_only_kernel(build):
    model, x = build()
    model.float()  # a scaler needs fp32 weights
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.0), torch.amp.GradScaler("cuda", init_scale=256.0)

    def compute_loss(weight):
        with torch.autocast("cuda", torch.float16):
            return model(x).float().sum() * weight

    with closing(nantrace.watch(compute_loss, model, scaler=scaler, on_failure="raise")) as watched:
        for weight in (1e-3, 1e-3, 0.5, 1e-3):
            optimizer.zero_grad()
            scaler.scale(watched(weight)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (scaler.get_scale(), watched.reports) == (128.0, [])


@needs_standin
@cuda
def test_what_a_custom_ops_destination_held_is_not_blamed():
    assert torch.empty(4, dtype=torch.float16, device="cuda").isnan().all()
    report = traced(*overflowing_custom_op(), scale=256.0)
    assert blamed(report) == ("backward", "kernel", "Amplify", "loss_scale") and "uninitialised" not in verdict(
        report
    ), report


@cuda
def test_the_fused_lstm_agrees_with_the_cpus_and_has_one_buffer_of_gradients():
    model, x, results = nn.LSTM(4, 6, num_layers=2, batch_first=True), torch.randn(3, 5, 4), []
    for device in ("cpu", "cuda"):
        inputs = [x.to(device).requires_grad_(), *model.to(device).parameters()]
        out, (hidden, cell) = model(inputs[0])
        gradients = torch.autograd.grad(out.square().sum() + hidden.sum() + cell.sum(), inputs)
        results.append([tensor.cpu() for tensor in (out, hidden, cell, *gradients)])
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)  # cuDNN may use TF32
    assert len({gradient.untyped_storage().data_ptr() for gradient in gradients[1:]}) == 1


@cuda
def test_an_lstms_gradients_in_one_buffer_only_pass_a_nan_on():
    model = chain(rnn=lstm(), root=Apply(lambda x: (x - 2).sqrt())).cuda()
    report = traced(model, torch.randn(4, 3, 8).cuda())
    assert blamed(report) == IN_THE_ROOT and "born later" not in verdict(report), report


@cuda
def test_a_replay_meets_the_mask_of_a_dropout_that_follows_an_lstms(capsys):
    def note_mask(x):
        print((x == 0).tolist())  # a list would be put back after the replay
        return x

    rnn = lstm(num_layers=2, dropout=0.5)
    model = chain(root=Apply(torch.sqrt), rnn=rnn, fill=Apply(lambda x: x.nan_to_num(1.0) + 2), drop=nn.Dropout())
    model.append(Apply(note_mask)).cuda()
    assert reports_of_watching(model, second_of_four_is_negative(4, 3, 8)[:2], stepping(model)) == [(1, IN_THE_ROOT)]
    first, failed, replayed, *_ = capsys.readouterr().out.splitlines()
    assert first != failed == replayed


@cuda
@pytest.mark.parametrize("tool", ["trace", "watch"])
def test_steps_after_a_failure_have_the_lstm_dropout_of_the_plain_run(tool):
    def later_outputs(tool):
        torch.manual_seed(0)
        model = chain(root=Apply(torch.sqrt), rnn=lstm(num_layers=2, dropout=0.5), drop=nn.Dropout()).cuda()
        batches, update = second_of_four_is_negative(4, 3, 8), skipping_bad_steps(model)
        if tool == "watch":
            reports_of_watching(model, batches, update)
        else:
            for batch in batches:
                with nantrace.trace(model) if tool == "trace" else nullcontext():
                    model(batch).float().square().mean().backward()
                update()
        return model(batches[0])

    assert_identical(later_outputs(tool), later_outputs(None))


class OneRankSyncNorm(nn.BatchNorm1d):
    """`nn.SyncBatchNorm` calls this op only when there are several ranks."""

    def forward(self, x):
        rows = x.detach().transpose(0, 1).flatten(1).double()
        means, inverse_deviations = rows.mean(1).float()[None], rows.std(1).reciprocal().float()[None]
        running = (self.running_mean, self.running_var, self.momentum, self.eps)
        counts = x.new_full((1,), rows.size(1))
        mean, inverse = torch.batch_norm_gather_stats_with_counts(
            x.detach(), means, inverse_deviations, *running, counts
        )
        return (x - mean[:, None]) * inverse[:, None] * self.weight[:, None]


@cuda
@pytest.mark.parametrize(("kind", "op"), [(nn.BatchNorm1d, "cudnn_batch_norm"), (OneRankSyncNorm, "gather_stats")])
def test_a_norm_that_corrupts_only_its_running_variance_is_named(kind, op):
    model = chain(norm=kind(4)).cuda()
    report = traced(model, torch.randn(8, 4, 3).cuda() * 1e21)
    assert not model.norm.running_var.isfinite().any()
    assert report.origin and report.origin.module == "norm" and op in report.origin.op, report


def amplify_kernel(gradient, destination):
    """Only its source is used."""
    tl.store(destination, tl.load(gradient) * 4000)  # noqa: F821


@cuda
def test_a_triton_kernel_is_launched_again_on_the_device_of_its_operands(monkeypatch):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two devices")
    current_devices = []

    class Launcher:
        __module__ = "triton.runtime.jit"
        fn = staticmethod(amplify_kernel)

        def run(self, gradient, destination):
            current_devices.append(torch.cuda.current_device())
            destination.copy_(gradient * 4000)

    class AmplifyInTriton(Amplify):
        @staticmethod
        def backward(ctx, gradient):
            destination = torch.empty_like(gradient)
            Launcher().run(gradient, destination)  # autograd's thread has the gradient's device as its current one
            return destination

    pretend_installed(monkeypatch, "triton.runtime.jit", KernelInterface=Launcher)
    model = chain(stem=linear(0.01), kernel=Apply(AmplifyInTriton.apply)).half().to("cuda:1")
    report = traced(model, torch.full((2, 4), 0.01).half().to("cuda:1"), scale=256.0)
    assert report.origin.cause == "loss_scale" and len(current_devices) > 1
    assert set(current_devices) == {1}


@needs_standin  # a failure would take a real device from every later test
@cuda
def test_packed_fp4_is_left_unmeasured():
    model, x = chain(layer=linear(1.0)).cuda(), torch.ones(2, 4).cuda()
    model.register_buffer("packed", torch.ones(8, dtype=torch.uint8).cuda().view(torch.float4_e2m1fn_x2))
    with standin.surviving_asserts():
        report = traced(model, x)
        assert not standin.state.asserted
        model.packed.float()
        assert standin.state.asserted
    assert report.status == "healthy", report
