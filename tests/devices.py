"""Where the tests marked `cuda` run: on a GPU if there is one, else on the stand-in.

The stand-in has to be loaded before torch, and then every library in the process believes in a GPU. So `pytest -m cuda`
loads it, and any other run hands its `cuda` tests to one such child process.
"""

import functools
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest

BUILT_FOR_CUDA = any(Path(importlib.util.find_spec("torch").origin).parent.glob("lib/*torch_cuda*"))


@functools.cache
def obstacle(needs_standin=False):
    """Why such a test cannot run here, if it cannot."""
    if BUILT_FOR_CUDA:
        import torch

        if needs_standin or not torch.cuda.is_available():
            return "the stand-in device needs torch's CPU build"
        return None
    if sys.platform != "linux" or not shutil.which(os.environ.get("CXX", "g++")):
        return "there is no GPU, and the stand-in device needs Linux and g++"
    if tuple(map(int, importlib.metadata.version("torch").split(".")[:2])) < (2, 13):
        return "there is no GPU, and the stand-in device needs torch 2.13 or later"
    return None


def attach():
    if not BUILT_FOR_CUDA and obstacle() is None:
        import standin  # noqa: F401


@functools.cache
def _run_child(session):
    wanted = [item.nodeid for item in session.items if item.get_closest_marker("cuda")]
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        command = [sys.executable, "-m", "pytest", "-m", "cuda", "-p", "no:cacheprovider", f"--junitxml={results}"]
        done = subprocess.run([*command, *wanted], cwd=session.config.rootpath, capture_output=True, text=True)
        cases = ElementTree.parse(results).iter("testcase") if results.exists() else ()
        return {(case.get("classname").rpartition(".")[2], case.get("name")): case for case in cases}, done


def take_result_from_child(item):
    cases, done = _run_child(item.session)
    case = cases.get((item.path.stem, item.name))
    if case is None:
        pytest.fail(f"The stand-in's process did not run this test:\n{done.stdout}{done.stderr}", pytrace=False)
    for outcome in case:
        if outcome.tag == "skipped":
            pytest.skip(outcome.get("message"))
        if outcome.tag in ("failure", "error"):
            pytest.fail(outcome.text, pytrace=False)
