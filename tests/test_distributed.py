"""DDP and FSDP2, in two real processes. Rank 1 takes the log of a negative number."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nantrace._cli import main

CPU_FSDP = hasattr(torch.cpu.Stream, "record_event")
NEEDS_IT = pytest.mark.skipif(not CPU_FSDP, reason="this torch cannot run FSDP2 on a CPU")
KINDS = ["ddp", "ddp views", pytest.param("fsdp", marks=NEEDS_IT)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    script = Path(__file__).with_name("ranks.py")
    kinds = ["ddp", "ddp views"] + ["fsdp"] * CPU_FSDP
    processes = [subprocess.Popen([sys.executable, script, str(rank), folder, *kinds]) for rank in (0, 1)]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return folder, [json.loads((folder / f"results-{rank}").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("ops", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_each_rank_traces_its_own_part(job, kind, ops, capsys):
    folder, results = job
    receiver, source = (result[f"trace {kind} {ops}"] for result in results)
    assert source["bad"] == (["forward", "log", "log", "domain"] if ops else ["forward", "log", None, "unknown"])
    assert receiver["bad"][3] == "other_rank"
    for rank, result in enumerate((receiver, source)):
        assert (result["good"], result["rank"], result["extra"]) == (None, rank, 0)
        assert result["covered"] == ["body.first", "body.norm", "body.last"]
        assert "unseen" not in result["text"]
    assert main(["show", str(folder / f"{kind}-{ops}")]) == 0
    assert capsys.readouterr().out.startswith("It began on rank 1.")


@pytest.mark.parametrize("kind", KINDS)
def test_watching_ranks_replay_together(job, kind):
    (receiver,), (source,) = (result[f"watch {kind}"] for result in job[1])
    assert source[:3] == [3, 1, ["forward", "log", "log", "domain"]]
    assert "micro-batch 1" in source[3]
    assert (*receiver[:2], receiver[2][3]) == (3, 0, "other_rank")


@pytest.mark.parametrize("kind", KINDS)
def test_find_fix_refuses_on_every_rank(job, kind):
    assert all("cannot run on a distributed model" in result[f"fix {kind}"] for result in job[1])
