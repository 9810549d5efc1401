"""Where CUDA, cuDNN and the GPU libraries differ from a CPU. Inductor's share is in test_inductor_cuda.py."""

import math
import sys
from contextlib import closing, nullcontext
from types import ModuleType

import pytest
import scripts
import torch
import torch.nn.functional as F
from helpers import Apply, assert_identical, blamed, chain, linear, traced, verdict
from torch import Tensor, nn

import nantrace

cuda, needs_standin = pytest.mark.cuda, pytest.mark.standin
standin = sys.modules.get("standin")
IN_THE_ROOT = ("forward", "root", "sqrt", "domain")


def pretend_installed(monkeypatch, name, **members):
    module = ModuleType(name)
    vars(module).update(members)
    monkeypatch.setitem(sys.modules, name, module)


def lstm(size=8, **options):
    return Apply(lambda m, x: m.layers(x)[0], layers=nn.LSTM(size, size, **options))


def watched_steps(model, batches, update):
    with closing(nantrace.watch(lambda x: model(x).float().square().mean(), model)) as watched:
        for batch in batches:
            watched(batch).backward()
            update()
    return [(report.step, blamed(report)) for report in watched.reports]


def second_of_four_is_negative(*shape):
    return [(torch.rand(shape) + 0.1).cuda() * sign for sign in (1, -1, 1, 1)]


def stepping(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def update():
        optimizer.step()
        optimizer.zero_grad()

    return update


def skipping_bad_steps(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def update():
        if all(weight.grad.isfinite().all() for weight in model.parameters()):
            optimizer.step()
        optimizer.zero_grad()

    return update


# Overflows that a smaller loss scale avoids, in kernels that have no wider form


def overflowing_lstm():
    """Only the input weights' gradient is large, as the inputs are large and those weights are zero."""
    model, x = chain(kernel=lstm()).cuda().half(), torch.full((4, 8, 8), 500.0).cuda().half()
    nn.init.zeros_(model.kernel.layers.weight_ih_l0)
    return model, x


@torch.library.custom_op("test_upstream::amplify_backward", mutates_args=("destination",))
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


# cuDNN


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
    assert watched_steps(model, second_of_four_is_negative(4, 3, 8)[:2], stepping(model)) == [(1, IN_THE_ROOT)]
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
            watched_steps(model, batches, update)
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
def test_a_norm_that_spoils_only_its_running_variance_is_named(kind, op):
    model = chain(norm=kind(4)).cuda()
    report = traced(model, torch.randn(8, 4, 3).cuda() * 1e21)
    assert not model.norm.running_var.isfinite().any()
    assert report.origin and report.origin.module == "norm" and op in report.origin.op, report


# Several ranks, and autograd's threads


@pytest.fixture
def group_without_cpu_backend():
    """As one made with "nccl"."""
    if not torch.cuda.is_available():  # the test is about to be handed to the stand-in's process
        yield
        return
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("cuda:fake", store=FakeStore(), rank=0, world_size=2)
    yield
    torch.distributed.destroy_process_group()


@needs_standin
@cuda
@pytest.mark.usefixtures("group_without_cpu_backend")
def test_watch_checks_steps_when_fsdp_keeps_the_weights_on_the_host(monkeypatch):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    # The stand-in cannot resize a storage.
    monkeypatch.setattr("torch.distributed.fsdp._fully_shard._fsdp_param.free_storage", lambda tensor: None)
    model = chain(root=Apply(torch.sqrt), head=nn.Linear(4, 4)).cuda()
    mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, "cuda")
    fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    # The second rank is not there to join a replay, so the report has no origin.
    assert [step for step, _ in watched_steps(model, second_of_four_is_negative(2, 4), stepping(model))] == [1]


class SmallDeepSpeedEngine(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module
        self.optimizer = torch.optim.SGD(module.parameters(), lr=1e-3)

    def forward(self, batch):
        return self.module(batch)

    def zero_optimization_partition_weights(self):
        return False

    def _take_model_step(self):
        overflowed = any(not weight.grad.isfinite().all() for weight in self.module.parameters())
        if not overflowed:
            self.optimizer.step()
        self.module.zero_grad()

    def step(self):
        self._take_model_step()


@cuda
def test_a_replay_on_autograds_thread_does_not_taint_deepspeeds_next_step(monkeypatch):
    pretend_installed(monkeypatch, "deepspeed.runtime.engine", DeepSpeedEngine=SmallDeepSpeedEngine)
    engine = SmallDeepSpeedEngine(chain(root=Apply(torch.sqrt), head=nn.Linear(4, 1)).cuda())
    assert watched_steps(engine, second_of_four_is_negative(2, 4), engine.step) == [(1, IN_THE_ROOT)]


def test_run_counts_steps_under_a_scaler_that_replaces_its_parents_methods(tmp_path):
    source = """
    import os
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    scaler, optimizer = ShardedGradScaler("cpu", init_scale=4.0), torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(9):
        optimizer.zero_grad()
        scaler.scale(model(batch(bad=step == 4)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    """
    done = scripts.forked(tmp_path, source, "--keep-going", "train.py")
    assert done.found == [(4, scripts.FAULT)] and "9 steps" in done.said, done.stderr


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


# The host runs ahead of the device


@needs_standin
@cuda
def test_the_origin_outlives_an_assert_that_the_block_never_meets():
    model, x = chain(layer=linear(-1.0), root=Apply(torch.sqrt), chance=nn.Sigmoid()).cuda(), torch.ones(2, 4).cuda()
    labels = torch.ones_like(x)
    with standin.surviving_asserts(), standin.late_asserts():
        with nantrace.trace(model) as report:
            F.binary_cross_entropy(model(x), labels).backward()
        with pytest.raises(RuntimeError, match="device-side assert"):
            torch.cuda.synchronize()
    assert blamed(report) == IN_THE_ROOT, report


@needs_standin
@cuda
def test_a_late_copy_lands_at_the_next_sync():
    with standin.late_copies():
        on_host = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    assert on_host.tolist() == [0, 0]
    torch.cuda.synchronize()
    assert on_host.tolist() == [1, 1]


@cuda
def test_a_nan_that_does_its_harm_from_an_offloaded_activation():
    gate = Apply(lambda m, x: (x * m.gain).nan_to_num(), gain=nn.Parameter(torch.ones(4)))
    model, x = chain(root=Apply(torch.sqrt), gate=gate).cuda(), -torch.ones(2, 4).cuda()
    with standin.late_copies() if standin else nullcontext(), nantrace.trace(model) as report:
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            loss = model(x).sum()
        loss.backward()
    assert math.isfinite(loss.item()) and blamed(report) == IN_THE_ROOT, report


# What CUDA refuses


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


@cuda
def test_a_graph_with_a_random_op_is_captured_inside_a_trace():
    model, x = chain(layer=linear(1.0), drop=nn.Dropout()).cuda(), torch.ones(2, 4).cuda()
    model(x)
    with nantrace.trace(model) as report, torch.no_grad():
        model(x)
        with standin.capturing() if standin else torch.cuda.graph(torch.cuda.CUDAGraph()):
            model(x)
    assert report.status == "incomplete" and "CUDA graph" in verdict(report)
