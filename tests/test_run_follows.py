"""`nantrace run` follows training into threads, processes and commands."""

import sys
from functools import partial

import pytest
from scripts import FAULT, MODEL, forked, launched

WORK = """
def work(*_):
    train(9, lambda step: model(batch(step == 6)).square().mean())
"""


@pytest.fixture
def run(tmp_path):
    return partial(forked, tmp_path)


@pytest.mark.parametrize(
    "how",
    [
        "import threading; thread = threading.Thread(target=work); thread.start()",
        "import concurrent.futures as c; c.ThreadPoolExecutor().submit(work).result()",
        "import multiprocessing as m; child = m.get_context('fork').Process(target=work); child.start(); child.join()",
        "import multiprocessing as m\nwith m.get_context('fork').Pool(1) as pool: pool.map(work, [0])",
        "import os\nos.wait() if os.fork() else work()",
    ],
    ids=["thread", "executor", "fork", "pool", "os.fork"],
)
def test_threads_and_forked_processes(run, how):
    done = run(WORK + how)
    assert (done.returncode, done.found) == (1, [(6, FAULT)]), done.stderr
    assert "none failed" not in done.stderr


def test_a_thread_is_traced_live_on_request(run):
    source = WORK + "import threading; threading.Thread(target=work).start()"
    assert run(source, "--from-step", "0", "train.py").found == [(6, FAULT)]


def test_a_spawned_process(tmp_path):
    done = launched(tmp_path, WORK + "if __name__ == '__main__': torch.multiprocessing.spawn(work)")
    assert (done.returncode, done.found) == (1, [(6, FAULT)]), done.stderr
    assert "checked in 1 other process, and 1 reported" in done.stderr and "none failed" not in done.stderr


def test_a_python_with_an_environment_of_its_own_and_one_that_cannot_be_followed(run, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('theirs')")
    (tmp_path / "child.py").write_text(MODEL + WORK + "work()")
    source = """
    import subprocess
    subprocess.run([sys.executable, "child.py"], env={"PYTHONPATH": "site"})
    subprocess.run([sys.executable, "-W", "ignore", "-uI", "-c", "pass"])
    """
    done = run(source)
    assert (done.returncode, done.stdout, done.found) == (1, "theirs\n", [(6, FAULT)]), done.stderr
    assert "could not attach to a Python that was started with -I" in done.stderr


def test_a_command_on_the_path(tmp_path):
    (command := tmp_path / "bin" / "fit").parent.mkdir()
    command.write_text(f"#!{sys.executable}\n{MODEL}\nprint(sys.argv[1:])\ntrain(4)\nsys.exit(5)")
    command.chmod(0o755)
    done = launched(tmp_path, "", "fit", "-o", "x")
    assert (done.returncode, done.stdout) == (5, "['-o', 'x']\n") and "4 steps checked, and none failed" in done.stderr


def test_torchrun_as_the_command_and_a_fault_that_only_one_rank_can_see(tmp_path):
    """Rank 1's running variance overflows, while every gradient is finite. DDP overwrites it with rank 0's."""
    source = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    net = nn.parallel.DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)))
    try:
        train(9, lambda step: net(batch() * (1e25 if (step, dist.get_rank()) == (6, 1) else 1)).mean(), net)
    finally:
        dist.barrier()
        sys.stdout.write(f"{all(value.isfinite().all() for value in net.state_dict().values())}\\n")
        sys.stdout.flush()
        dist.barrier()
    """
    done = launched(tmp_path, source, "torchrun", "--nproc-per-node=2", "--master-port=29643", "train.py")
    assert [(r.rank, r.step, r.origin.cause) for r in done.reports] == [(1, 6, "overflow")]
    assert (done.returncode, done.stdout.split()[-2:]) == (0, ["True", "True"]), done.stderr


def test_threads_beside_the_training_and_inside_a_module(run):
    done = run("""
    import threading
    def on_a_thread(function, *args):
        results = []
        thread = threading.Thread(target=lambda: results.append(function(*args)))
        thread.start(), thread.join()
        return results[0]

    class Parallel(nn.Module):
        def forward(self, x):
            return x + on_a_thread(torch.no_grad()(nn.Tanh()), x.detach())

    def loss_of(step):
        stack = on_a_thread(lambda: (model.train(step % 2 == 0), torch._C._len_torch_function_stack())[1])
        assert stack == 0
        return Parallel()(model(batch(step == 6))).mean()
    train(9, loss_of)
    """)
    assert (done.returncode, done.found) == (1, [(6, FAULT)]), done.stderr


def test_ranks_that_read_bad_metrics_at_different_steps_stay_together(run):
    done = run("""
    import multiprocessing, os, torch.distributed as dist
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    def main(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        net = nn.parallel.DistributedDataParallel(model)
        def loss_of(step):
            out = net(batch())
            hits = out.detach().abs().sum() * (step not in [(4, 5, 6, 9), (7, 9)][rank])
            (hits / hits).item()
            return out.mean()
        train(12, loss_of)
    ranks = [multiprocessing.get_context("fork").Process(target=main, args=[rank]) for rank in (0, 1)]
    [rank.start() for rank in ranks], [rank.join() for rank in ranks]
    """)
    assert [(r.rank, r.step, r.origin.op) for r in done.reports] == [(0, 4, "div"), (1, 7, "div")], done.stderr
    assert done.stderr.count("12 steps checked") == 2 and "alone" not in done.stderr
