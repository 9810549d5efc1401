"""`nantrace run` on jobs of several ranks: who waits for whom, who is blamed, and what stays alike."""

import textwrap

import pytest
import torch
from scripts import forked

from nantrace._store import read_histories
from nantrace._story import story_of
from nantrace._torch.distributed import span_of

JOB = """
import math, os, sys, time
from datetime import timedelta
import torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

class Block(nn.Module):
    '''A transformer's. A negative `shift` makes a NaN, and a large `gain` an overflow in fp16.'''

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o, self.up, self.down = (nn.Linear(8, 8) for _ in range(6))
        self.norm, self.shift, self.gain = nn.LayerNorm(8), 1.0, 1.0

    def forward(self, x):
        heads = (each(x).unflatten(-1, (-1, 2)).transpose(1, 2) for each in (self.q, self.k, self.v))
        x = x + self.o(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return self.norm(x + self.down((self.up(x).square() + self.shift).sqrt() * self.gain))

def split(block, mesh):
    plan = dict.fromkeys(("q", "k", "v", "up"), ColwiseParallel()) | dict.fromkeys(("o", "down"), RowwiseParallel())
    return parallelize_module(block, mesh, plan)

def train(model, steps=9, before=lambda step: None, after=lambda step: None, half=False):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        before(step)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=half):
            loss = (model(torch.randn(2, 4, 8)).float() - 1).square().mean()
        loss.backward()
        after(step)
        optimizer.step()

def start(work, size=2, seconds=60):
    def join(rank):
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", timedelta(seconds=seconds), size, rank)
        torch.manual_seed(0)
        work(rank)
        dist.barrier()
    torch.multiprocessing.start_processes(join, nprocs=size, start_method="fork")
"""
needs_torch_2_7 = pytest.mark.skipif(torch.__version__ < "2.7", reason="it cannot run FSDP2 or a pipeline on a CPU")


@pytest.fixture
def job(tmp_path):
    return lambda source, *words: forked(tmp_path, textwrap.dedent(source), *words, "train.py", start=JOB)


def blamed(done):
    """(step, rank, module, op) of each origin that a rank found in itself."""
    own = [report for report in done.reports if report.origin and report.origin.cause != "other_rank"]
    return [(report.step, report.rank, report.origin.module, report.origin.op) for report in own]


@pytest.mark.parametrize(
    ("groups", "own", "span"),
    [
        ([], 3, [3]),
        ([[0, 1, 2, 3], [2, 3]], 2, [0, 1, 2, 3]),
        ([[2, 3], [1, 3]], 3, [0, 1, 2, 3]),
        ([[4, 5], [5, 7]], 5, [4, 5, 6, 7]),
    ],
)
def test_groups_that_cross_span_their_grid(groups, own, span):
    assert sorted(span_of(map(frozenset, groups), own)) == span


def test_healthy_steps_under_ddp_leave_the_store_alone(job):
    done = job("""
    def work(rank):
        model = DDP(Block())
        train(model, 2)
        dist.barrier()
        size = os.path.getsize("store")
        train(model, 30)
        print(os.path.getsize("store") - size, flush=True)
    start(work)
    """)
    assert "".join(done.stdout.split()) == "00" and done.returncode == 0, done.stderr


LAYOUTS = {
    "replicate": (2, "from torch.distributed._composable.replicate import replicate; replicate(model)"),
    "tensor": (2, "[split(block, init_device_mesh('cpu', (2,))) for block in model]"),
    "fsdp and tensor": (
        4,
        "mesh = init_device_mesh('cpu', (2, 2), mesh_dim_names=('data', 'tensor'));"
        "[fully_shard(split(block, mesh['tensor']), mesh=mesh['data']) for block in model];"
        "fully_shard(model, mesh=mesh['data'])",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@needs_torch_2_7
def test_a_late_fault_on_one_rank_is_named(job, layout):
    size, spread = LAYOUTS[layout]
    done = job(f"""
    def work(rank):
        model = nn.Sequential(Block(), Block())
        {spread}
        train(model, before=lambda step: setattr(model[1], "shift", -1e3 if (step, rank) == (7, {size - 1}) else 1.0))
    start(work, {size})
    """)
    assert done.returncode == 1 and blamed(done) == [(7, size - 1, "1", "sqrt")], done.stderr
    assert (
        len(done.reports) == size and f"It began on rank {size - 1}" in story_of(done.folder / "nan-reports").lines[0]
    )


def test_an_expert_on_another_rank_is_named(job):
    done = job("""
    from torch.distributed.nn.functional import all_to_all_single

    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.expert = Block()

        def forward(self, x):
            x = self.expert(all_to_all_single(torch.empty_like(x), x))
            return all_to_all_single(torch.empty_like(x), x.contiguous())

    def work(rank):
        model = Experts()
        train(model, before=lambda step: setattr(model.expert, "shift", -1e3 if (step, rank) == (7, 1) else 1.0))
    start(work)
    """)
    assert done.returncode == 1 and blamed(done) == [(7, 1, "expert", "sqrt")], done.stderr


@needs_torch_2_7
def test_a_nan_gradient_that_lands_only_in_another_ranks_shard_is_named(job):
    done = job("""
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.keep = nn.Parameter(torch.ones(8)), torch.ones(8)

        def forward(self, x):
            return x * (self.weight * self.keep).sqrt()

    def work(rank):
        model = fully_shard(Scaled(), mesh=init_device_mesh("cpu", (2,)))
        train(model, before=lambda step: model.keep[7].fill_((step, rank) != (7, 0)))
    start(work)
    """)
    assert done.returncode == 1 and blamed(done) == [(7, 0, "", "sqrt")], done.stderr


PIPELINE = """
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

def work(rank):
    model = Block()
    schedule = Schedule1F1B(PipelineStage(model, rank, 3, torch.device("cpu")), 4, loss_fn=F.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(9):
        model.shift = -1e3 if (step, rank) == (7, FAULTY) else 1.0
        optimizer.zero_grad()
        x = torch.randn(8, 4, 8)
        schedule.step(x) if rank == 0 else schedule.step(target=x) if rank == 2 else schedule.step()
        optimizer.step()
start(work, 3)
"""


@pytest.mark.parametrize("stage", [0, 1, 2])
@needs_torch_2_7
def test_the_origin_is_in_the_stage_whose_inputs_were_finite(job, stage):
    done = job(PIPELINE.replace("FAULTY", str(stage)))
    assert done.returncode == 1 and blamed(done) == [(7, stage, "", "sqrt")], done.stderr
    assert f"rank {stage}, in stage {stage} of the pipeline" in story_of(done.folder / "nan-reports").lines[0]


@needs_torch_2_7
def test_a_healthy_pipeline_has_no_report(job):
    done = job(PIPELINE.replace("FAULTY", "None"))
    assert done.returncode == 0 and not done.reports and "beyond" not in done.stderr, done.stderr


@needs_torch_2_7
def test_all_ranks_prove_and_apply_one_fix_under_fsdp_and_tensor_parallelism(job):
    source = """
    def work(rank):
        model = nn.Sequential(Block(), Block())
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        for block in model:
            fully_shard(split(block, mesh["tensor"]), mesh=mesh["data"])
        fully_shard(model, mesh=mesh["data"])
        train(model, 14, lambda step: setattr(model[1], "gain", 1e5 if step >= 5 and rank == 3 else 1.0), half=True)
        torch.save(model[1].norm.bias.full_tensor(), f"{rank}.pt")
    start(work, 4)
    """
    done = job(source, "--rescue")
    assert done.returncode == 0 and done.said.count("The rescue kept 1 module in fp32 and dropped 4 steps") == 4, (
        done.stderr
    )
    assert [report.fix.fp32_modules for report in done.reports if report.fix] == [["1"]]
    first, *others = (torch.load(done.folder / f"{rank}.pt") for rank in range(4))
    assert first.isfinite().all() and all(torch.equal(first, other) for other in others)


@needs_torch_2_7
def test_keep_fp32_may_come_before_fsdps_mixed_precision(tmp_path):
    source = """
    def work(rank):
        import nantrace
        model = nn.Sequential(Block(), Block())
        nantrace.keep_fp32(model, ["0"])
        model[0].gain = 1e5
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=MixedPrecisionPolicy(torch.float16))
        train(model, 3)
    start(work)
    """
    done = forked(tmp_path, textwrap.dedent(source), start=JOB)
    assert done.returncode == 0 and not done.reports, done.stderr


def test_a_rank_that_does_not_come_costs_one_bounded_wait_and_no_rescue(job):
    """Only rank 1 has the bad gradient, so rank 0 never meets it."""
    source = """
    def work(rank):
        model = DDP(Block())
        train(model, after=lambda step: (step, rank) == (5, 1) and model.module.up.bias.grad.fill_(math.nan))
    start(work, seconds=6)
    """
    done = job(source, "--rescue")
    assert done.returncode == 1 and done.said.count("could not hear from every rank") == 1, done.stderr
    assert "not every rank could be reached" in done.said


@needs_torch_2_7
def test_a_slow_rank_of_a_sharded_model_changes_no_result(job):
    done = job("""
    def work(rank):
        model = fully_shard(Block(), mesh=init_device_mesh("cpu", (2,)))
        before = lambda step: setattr(model, "shift", -1e3 if (step, rank) == (7, 0) else 1.0)
        train(model, before=before, after=lambda step: time.sleep(5 * ((step, rank) == (4, 1))))
    start(work, seconds=6)
    """)
    assert blamed(done) == [(7, 0, "", "sqrt")] and "could not hear from every rank" in done.said, done.stderr


@pytest.mark.parametrize(("words", "status"), [((), 1), (("--rescue",), 0)])
def test_a_buffer_that_only_the_first_rank_corrupts_is_put_back(job, words, status):
    source = """
    def work(rank):
        model = DDP(nn.Sequential(nn.BatchNorm1d(4), Block()))
        gain = [1.0]
        model.module.register_forward_pre_hook(lambda module, args: args[0] * gain[0])
        train(model, before=lambda step: gain.__setitem__(0, 1e25 if (step, rank) == (6, 0) else 1.0))
        torch.save(model.module[1].state_dict(), f"{rank}.pt")
        assert model.module[0].running_var.isfinite().all()
    start(work)
    """
    done = job(source, *words)
    assert (done.returncode, [(report.step, report.rank) for report in done.reports]) == (status, [(6, 0)]), done.stderr
    if not status:
        torch.testing.assert_close(*(torch.load(done.folder / f"{rank}.pt") for rank in (0, 1)), rtol=0, atol=0)


def test_each_rank_has_a_history_and_a_resumed_job_continues_them_all(job, tmp_path):
    source = """
    def work(rank):
        block = Block()
        if os.path.exists("saved.pt"):
            block.load_state_dict(torch.load("saved.pt"))
        train(DDP(block), 5)
        if rank == 0:
            torch.save(block.state_dict(), "saved.pt")
    start(work)
    """
    job(source)
    (tmp_path / "store").unlink(missing_ok=True)
    done = job(source)
    histories = read_histories(tmp_path / "nan-reports")
    assert [(each.rank, len(each.steps)) for each in histories] == [(0, 10), (1, 10)], done.stderr
    assert "on 2 ranks" in (tmp_path / "nan-reports/run.html").read_text() and not list(tmp_path.glob("*/earlier-*"))
