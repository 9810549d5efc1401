"""The files of a run: what a saved batch holds, a folder that two jobs are given, and a disk that cannot be written."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from scripts import FAULT, MODEL, forked
from test_watch import batches, network, train

import nantrace

BAD_AT_2 = "train(3, lambda step: model(batch(step == 2)).square().mean())\n"


@pytest.fixture
def run(tmp_path):
    return partial(forked, tmp_path)


@pytest.mark.parametrize("rows", [200, 200_000])
@pytest.mark.parametrize("labels", ["table[8:11]", "table[model.head(x).argmax(1)]"])
def test_a_saved_batch_holds_no_other_rows_of_the_data_set(run, rows, labels):
    done = run(f"""
    table, x = torch.randn({rows}, 1), batch(bad=True)
    train(1, lambda step: (model(x) - {labels}).square().mean())
    """)
    saved = torch.load(done.folder / "nan-reports" / "step-000000.batch.pt")
    assert max(each.untyped_storage().nbytes() for each in (*saved["args"], *saved["others"])) == 3 * 4 * 4


@pytest.fixture
def first_job(tmp_path):
    """It has written a report, and runs until it is killed."""
    (tmp_path / "first.py").write_text(MODEL + BAD_AT_2 + "print('waiting', flush=True)\nsys.stdin.read()")
    words = [sys.executable, "-m", "nantrace", "run", "--keep-going", "first.py"]
    with subprocess.Popen(words, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"waiting\n"
        yield process
        process.kill()


def test_a_second_job_writes_beside_a_running_one_and_takes_over_from_a_killed_one(run, tmp_path, first_job):
    folder = tmp_path / "nan-reports"
    done = run(BAD_AT_2.replace("== 2", "== 1"))
    assert done.found == [(2, FAULT)] and "Another job is running" in done.stderr
    assert [path.name for path in folder.glob("job-*/*.json")] == ["step-000001.json"]

    first_job.kill()
    first_job.wait()
    assert run("train(1)").found == []
    assert [path.name for path in folder.glob("earlier-*/*.json")] == ["step-000002.json"]


def test_a_script_runs_though_no_file_can_be_written(tmp_path):
    (tmp_path / "train.py").write_text("print('started')")
    words = ["sh", "-c", 'ulimit -f 0 && exec "$@"', "sh", sys.executable, "-m", "nantrace", "run", "train.py"]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "started\n"), done.stderr


def test_an_earlier_runs_reports_are_moved_aside_but_not_those_of_a_watcher_beside_it(tmp_path):
    train(network(), batches(3, bad=[2]), directory=tmp_path)
    model = network()
    beside = nantrace.watch(lambda x: model(x).mean(), model, directory=tmp_path)
    train(model, batches(2, bad=[1]), function=beside, watched=False)
    train(network(), batches(4, bad=[3]), directory=tmp_path)
    beside.close()
    assert sorted(path.stem for path in tmp_path.glob("*.json")) == ["step-000001", "step-000003"]
    assert [path.stem for path in tmp_path.glob("earlier-*/*.json")] == ["step-000002"]
