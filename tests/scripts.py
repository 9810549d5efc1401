"""Runs a script under `nantrace run`, in a process that is forked from one which has imported torch already."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from helpers import blamed

import nantrace

MODEL = """
import sys, torch
from torch import nn

class Log(nn.Module):
    def forward(self, x):
        return x.log()

torch.manual_seed(0)
model = nn.Sequential()
model.log, model.drop, model.head = Log(), nn.Dropout(), nn.Linear(4, 1)

def batch(bad=False):
    return torch.rand(3, 4) - 2 if bad else torch.rand(3, 4) + 1

def train(steps, loss_of=lambda step: model(batch()).square().mean(), net=None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD((net or model).parameters(), lr=1e-3)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(step).backward()
        optimizer.step()
"""
FAULT = ("forward", "log", "log", "domain")
_FORKING = multiprocessing.get_context("forkserver")
_FORKING.set_forkserver_preload(["torch", "torch._dynamo", "nantrace._run.follower", "scripts"])


@dataclass
class Done:
    returncode: int
    stdout: str
    stderr: str
    folder: Path

    @property
    def reports(self):
        return [nantrace.load(path) for path in sorted(self.folder.glob("nan-reports/*.json"))]

    @property
    def found(self):
        return [(report.step, blamed(report)) for report in self.reports]

    @property
    def said(self):
        return " ".join(self.stderr.split())


def _redirect_output():
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)


def _main(folder, words, strict):
    from nantrace._cli import main

    os.chdir(folder)
    os.environ["NANTRACE_STRICT"] = strict
    multiprocessing.current_process().authkey = os.urandom(32)  # or it would be a sibling of the other runs
    multiprocessing.set_start_method(None, force=True)
    _redirect_output()
    try:
        sys.exit(main(words))
    except Exception:  # as Python would end, which multiprocessing does not
        sys.excepthook(*sys.exc_info())
        sys.exit(1)


def forked(folder, source, *words, start=MODEL, command="run"):
    (folder / "train.py").write_text(start + textwrap.dedent(source))
    words = [command, *(words or ["train.py"])]
    return _done(_FORKING.Process(target=_main, args=[folder, words, os.environ.get("NANTRACE_STRICT", "")]), folder)


def _done(child, folder):
    child.start()
    child.join(200)
    child.kill()
    return Done(child.exitcode, (folder / "stdout").read_text(), (folder / "stderr").read_text(), folder)


def _plain_main(folder):
    os.chdir(folder)
    _redirect_output()
    runpy.run_path("train.py", run_name="__main__")


def forked_without_nantrace(folder, source):
    (folder / "train.py").write_text(source)
    return _done(_FORKING.Process(target=_plain_main, args=[folder]), folder)


def launched(folder, source, *words, launcher=("-m", "nantrace", "run"), start=MODEL, timeout=200):
    """In a new Python."""
    (folder / "train.py").write_text(start + textwrap.dedent(source))
    path = os.pathsep.join([str(folder / "bin"), os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PATH": path}
    options = {"cwd": folder, "env": environment, "capture_output": True, "text": True, "timeout": timeout}
    done = subprocess.run([sys.executable, *launcher, *(words or ["train.py"])], **options)
    return Done(done.returncode, done.stdout, done.stderr, folder)
