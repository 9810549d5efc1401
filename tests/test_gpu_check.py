"""`python -m gpu_check`, on whichever device there is."""

import subprocess
import sys
import time
from pathlib import Path

import devices
import pytest

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path.append(str(CHECKOUT))

from gpu_check import page  # noqa: E402
from gpu_check.parts import Part  # noqa: E402
from gpu_check.processes import run_all  # noqa: E402


def test_one_part_from_the_command_to_the_file(tmp_path):
    if reason := devices.obstacle():
        pytest.skip(reason)
    command = [sys.executable, "-m", "gpu_check", "fused_optimizer-fp16", "-o", tmp_path / "result.md"]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    text = (tmp_path / "result.md").read_text()
    assert "1 ok, 0 failed, 0 skipped" in text and "4 tests passed" in text
    assert ("not on a GPU" in text) != devices.BUILT_FOR_CUDA


def test_a_part_that_crashes_or_hangs_costs_only_itself_and_shows_no_path(tmp_path):
    crash = "import os, gpu_check.rows as rows; rows.record('early', 'ok'); raise OSError(rows.__file__, os.getcwd())"
    parts = [
        Part("crashes", ["-c", crash], limit=60),
        Part("hangs", ["-c", "import time; time.sleep(600)"], limit=0),
        Part("works", ["-c", ""], limit=60),
    ]
    run_all(parts, tmp_path, jobs=1, deadline=time.monotonic() + 120, on_change=lambda: None)
    assert [[row.result for row in part.rows] for part in parts] == [["ok", "FAILED"], ["FAILED"], ["ok"]]
    text = page.anonymous(page.written({"standin": True, "versions": {}}, parts, 0), tmp_path)
    assert "./gpu_check/rows.py" in text and str(CHECKOUT) not in text and str(tmp_path) not in text
