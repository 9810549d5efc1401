"""What each of two gloo processes does for `test_distributed.py`. Usage: ranks.py RANK FOLDER KIND..."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import Apply, assert_identical, blamed, chain
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import nantrace

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])


def build(kind):
    torch.manual_seed(0)
    model = chain(
        first=nn.Linear(4, 8),
        norm=nn.BatchNorm1d(8),
        drop=nn.Dropout(0.2),
        last=nn.Linear(8, 2),
    )
    model = Apply(lambda self, x: self.body(self.log(x)), log=Apply(torch.log), body=model)
    if kind == "fsdp":
        mesh = init_device_mesh("cpu", (2,))
        for part in (model.body.first, model.body.last, model):
            fully_shard(part, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=kind == "ddp views")
    torch.manual_seed(RANK)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def batch(bad):
    x = torch.rand(6, 4) + 0.5
    x[0, 0] = -1.0 if bad and RANK == 1 else 1.0
    return x


def weights(model):
    tensors = [*model.parameters(), *model.buffers()]
    return [(t.to_local() if hasattr(t, "to_local") else t).detach().clone() for t in tensors]


def step(model, optimizer, bad):
    optimizer.zero_grad()
    model(batch(bad)).square().mean().backward()
    optimizer.step()


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        self.count += "c10d" in str(func)
        return func(*args, **(kwargs or {}))


def tracing(kind, ops):
    results = {}
    for bad in (False, True):
        plain, optimizer = build(kind)
        step(plain, optimizer, False)
        with Collectives() as expected:
            step(plain, optimizer, bad)
        model, optimizer = build(kind)
        step(model, optimizer, False)
        with Collectives() as seen, nantrace.trace(model, ops=ops) as report:
            step(model, optimizer, bad)
        assert_identical(weights(model), weights(plain))
        results["bad" if bad else "good"] = blamed(report)
    folder = FOLDER / f"{kind}-{ops}"
    folder.mkdir(exist_ok=True)
    report.save(folder / f"{RANK}.json")
    covered = [name for name, layer in report.layers.items() if layer.parameter_gradient]
    extra = seen.count - expected.count
    return results | {"rank": report.rank, "covered": covered, "extra": extra, "text": str(report)}


def watching(kind):
    def run(watched):
        model, optimizer = build(kind)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, enabled=kind == "ddp")

        def compute_loss(x):
            return model(x).square().mean()

        if watched:
            compute_loss = nantrace.watch(compute_loss, model, scaler=scaler, sample_every=2)
        for index in range(6):
            optimizer.zero_grad()
            for micro in range(2):
                scaler.scale(compute_loss(batch(index == 3 and micro == 1))).backward()
            scaler.step(optimizer)
            scaler.update()
        if watched:
            compute_loss.close()
        return weights(model), compute_loss

    expected, _ = run(False)
    actual, watcher = run(True)
    assert_identical(actual, expected)
    return [[report.step, report.rank, blamed(report), str(report)] for report in watcher.reports]


def skipping(kind):
    def run(steps, **options):
        model, optimizer = build(kind)
        (model if kind == "fsdp" else model.module).body.drop.p = 0.0
        data = [batch(index == 2) for index in range(5)]
        compute_loss = nantrace.watch(lambda x: model(x).square().mean(), model, **options)
        for index in steps:
            optimizer.zero_grad()
            compute_loss(data[index]).backward()
            optimizer.step()
        compute_loss.close()
        return weights(model)[:6]

    assert_identical(run(range(5), on_failure="skip"), run([0, 1, 3, 4]))


def uneven_and_unused(watched):
    torch.manual_seed(0)
    parts = {"log": Apply(torch.log), "a": nn.Linear(4, 2), "b": nn.Linear(4, 2)}
    model = Apply(lambda self, x, name: getattr(self, name)(self.log(x)), **parts)
    model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", init_scale=4.0)

    def compute_loss(x, name):
        return model(x, name).square().mean()

    compute_loss = nantrace.watch(compute_loss, model, scaler=scaler) if watched else compute_loss
    with model.join():
        for index in range(5 + 2 * RANK):
            optimizer.zero_grad()
            scaler.scale(compute_loss(batch(index == 2), "ab"[index % 2])).backward()
            scaler.step(optimizer)
            scaler.update()
    if watched:
        compute_loss.close()
        assert [blamed(report)[3] for report in compute_loss.reports] == ["domain"] * RANK
    return weights(model)


def refusal(kind, inner):
    model, _ = build(kind)
    try:
        nantrace.find_fix(lambda: model(batch(True)).sum(), model.module if inner else model)
    except RuntimeError as error:
        return str(error)
    return None


dist.init_process_group("gloo", f"file://{FOLDER}/store", timedelta(seconds=60), world_size=2, rank=RANK)
found = {}
assert_identical(uneven_and_unused(True), uneven_and_unused(False))
for kind in sys.argv[3:]:
    skipping(kind)
    found |= {f"trace {kind} {ops}": tracing(kind, ops) for ops in (True, False)}
    found |= {f"watch {kind}": watching(kind), f"fix {kind}": refusal(kind, inner=kind == "ddp views")}
(FOLDER / f"results-{RANK}").write_text(json.dumps(found))
dist.barrier()
dist.destroy_process_group()
