"""Inductor's Triton kernels: on a GPU, or on the stand-in through Triton's interpreter.

The interpreter is turned on or off for a whole process, so the steps run in one of their own: this file, as a script.
"""

if __name__ == "__main__":
    import standin

    if standin.ACTIVE:
        standin.interpret_inductor()

import functools
import importlib.util
import math
import os
import subprocess
import sys

import pytest
import torch
from helpers import chain, verdict
from torch import nn

import nantrace

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="it needs Triton")]


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


class Mask(nn.Module):
    def forward(self, x):
        return x.masked_fill(x < 0, -math.inf)


class MaskedRoot(nn.Module):
    """One kernel stores a mask of -inf, and a later one takes its root."""

    def __init__(self):
        super().__init__()
        self.mask, self.root = Mask(), Root()

    def forward(self, x):
        masked = self.mask(x)
        torch._dynamo.graph_break()
        return self.root(masked)


class Halve(nn.Module):
    def forward(self, x):
        return x / 2 - 1


def with_padded_rows():
    """Inductor pads rows that are long and unaligned, and then halves them in place."""
    return chain(root=Root(), wide=nn.Linear(8, 1031, bias=False), halve=Halve(), head=nn.Linear(1031, 2, bias=False))


MODELS = {"mask": MaskedRoot, "padding": with_padded_rows}


@functools.cache
def reports_in(folder):
    # test_triton.py turns the interpreter on as it is collected.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, __file__, folder], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {name: nantrace.load(folder / f"inductor-{name}.json") for name in MODELS}


@pytest.mark.parametrize("name", MODELS)
def test_only_the_kernel_that_makes_the_nan_is_blamed(name, tmp_path_factory):
    report = reports_in(tmp_path_factory.getbasetemp())[name]
    assert report.origin.module == "root" and report.origin.op.startswith("triton_"), report
    assert "born later" not in verdict(report) and "unseen" not in verdict(report), report


def main(folder):
    torch._inductor.config.compile_threads = 1
    torch._inductor.config.shape_padding = False  # it is chosen by timing, and would align the rows
    for name, build in MODELS.items():
        torch.manual_seed(0)
        model, x = build().cuda(), torch.randn(8, 8).cuda()
        with torch.no_grad(), nantrace.trace(model, compiled=True) as report:
            torch.compile(model)(x)
        report.save(os.path.join(folder, f"inductor-{name}.json"))


if __name__ == "__main__":
    import torch._inductor.config

    main(sys.argv[1])
