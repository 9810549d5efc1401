"""FSDP and DeepSpeed on a CUDA device, where autograd has its own thread."""

import pytest
import torch
from cuda_helpers import IN_THE_ROOT, pretend_installed, reports_of_watching, second_of_four_is_negative, stepping
from helpers import Apply, chain
from torch import nn

cuda, needs_standin = pytest.mark.cuda, pytest.mark.standin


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
    assert [step for step, _ in reports_of_watching(model, second_of_four_is_negative(2, 4), stepping(model))] == [1]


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
    assert reports_of_watching(engine, second_of_four_is_negative(2, 4), engine.step) == [(1, IN_THE_ROOT)]
