"""Helpers that the tests on a CUDA device share."""

import sys
from contextlib import closing
from types import ModuleType

import torch
from helpers import blamed

import nantrace

IN_THE_ROOT = ("forward", "root", "sqrt", "domain")


def pretend_installed(monkeypatch, name, **members):
    module = ModuleType(name)
    vars(module).update(members)
    monkeypatch.setitem(sys.modules, name, module)


def reports_of_watching(model, batches, update):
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
