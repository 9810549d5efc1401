"""DeepSpeed engines on two gloo ranks. Run as a script, this file is one of those ranks."""

import importlib.util
import json
import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from helpers import Apply, assert_identical, chain
from torch import nn

import nantrace

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
STEPS, MICRO, BAD = 4, 2, 2
RUNS = [(tool, stage, fault) for tool in ("trace", "watch") for stage in range(4) for fault in ("forward", "backward")]
RUNS += [("watch", stage, fault) for stage in (2, 3) for fault in ("none", "high scale", "offload")]
RUNS += [("trainer", stage, "backward") for stage in (2, 3)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = chain(stem=nn.Linear(8, 8, bias=False), length=Apply(lambda x: x + x.square().sum(-1, True).sqrt()))
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(8, 1)
        nn.init.uniform_(self.body.stem.weight, 0.2, 0.3)

    def forward(self, x):
        return {"loss": self.head(self.drop(self.body(x.to(self.head.bias.dtype)))).float().square().mean()}


def batch(step, micro, fault):
    x = torch.rand(2, 8, generator=torch.Generator().manual_seed(step * MICRO + micro)) / 4
    if (step, micro, os.environ["RANK"]) == (BAD, 0, "1") and fault in ("forward", "backward", "offload"):
        x[1] = 6e4 if fault == "forward" else 0
    return x


def settings(stage, fault):
    zero = {"stage": stage, "reduce_bucket_size": 64, "stage3_param_persistence_threshold": 0}
    zero |= {"offload_optimizer": {"device": "cpu"}} if fault == "offload" else {}
    scaling = {"enabled": True, "initial_scale_power": 17 if fault == "high scale" else 6, "hysteresis": 1}
    batches = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": MICRO}
    return {**batches, "zero_optimization": zero, "fp16": scaling, "zero_force_ds_cpu_optimizer": False}


def weights_of(engine):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return [weight.detach().clone() for weight in engine.parameters()]


def in_a_loop(tool, stage, fault):
    import deepspeed

    model = Net()
    engine = deepspeed.initialize(
        model=model, optimizer=torch.optim.Adam(model.parameters()), config=settings(stage, fault)
    )[0]
    loss, reports = nantrace.watch(engine, engine) if tool == "watch" else engine, []
    for step in range(STEPS):
        with nantrace.trace(engine) if tool == "trace" else nullcontext() as report:
            for micro in range(MICRO):
                engine.backward(loss(batch(step, micro, fault))["loss"])
                engine.step()
        reports += [(step, report)] if report and report.status != "healthy" else []
    if tool == "watch":
        loss.close()
        reports = [(report.step, report) for report in loss.reports]
    return weights_of(engine), reports


def in_the_trainer(tool, stage, fault):
    import transformers

    import nantrace.transformers

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return [{"x": batch(step, micro, fault)} for step in range(STEPS) for micro in range(MICRO)]

    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": MICRO, "max_steps": STEPS}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    config = settings(stage, fault) | {"gradient_clipping": "auto"}
    arguments = transformers.TrainingArguments(
        "out", deepspeed=config, fp16=True, optim="adamw_torch", **sizes, **quiet
    )
    callback = nantrace.transformers.NanTraceCallback()
    trainer = Trainer(Net(), arguments, train_dataset=[0], callbacks=[callback] if tool else [])
    trainer.train()
    assert type(trainer.model_wrapped).__name__ == "DeepSpeedEngine"
    return weights_of(trainer.model_wrapped), [(report.step, report) for report in callback.reports]


def main():
    from datetime import timedelta

    rank = int(os.environ["RANK"])
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", timedelta(seconds=60), 2, rank)
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    for tool, stage, fault in RUNS:
        train, results = in_the_trainer if tool == "trainer" else in_a_loop, []
        for each in (None, tool):
            torch.manual_seed(0)
            results.append(train(each, stage, fault))
        assert_identical(results[0][0], results[1][0])
        origins = [
            (step, *((r.origin.phase, r.origin.module, r.origin.cause) if r.origin else ()))
            for step, r in results[1][1]
        ]
        with open(f"{rank}.jsonl", "a") as file:
            print(json.dumps(origins), file=file)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    shared = {"WORLD_SIZE": "2", "DS_ACCELERATOR": "cpu", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    ranks = []
    for rank in "01":
        with (folder / f"{rank}.log").open("w") as log:
            environment = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank, "CUDA_VISIBLE_DEVICES": ""}
            ranks.append(
                subprocess.Popen([sys.executable, __file__], cwd=folder, env=environment, stdout=log, stderr=log)
            )
    codes = [process.wait(400) for process in ranks]
    assert codes == [0, 0], [(folder / f"{rank}.log").read_text()[-3000:] for rank in "01"]
    return dict(zip(RUNS, zip(*(map(json.loads, (folder / f"{r}.jsonl").read_text().splitlines()) for r in "01"))))


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_the_guilty_rank_names_the_origin_and_the_run_is_unchanged(outcomes, run):
    innocent, guilty = outcomes[run]
    forward, backward = [BAD, "forward", "body.stem", "overflow"], [BAD, "backward", "body.length", "division_by_zero"]
    assert guilty == {"forward": [forward], "backward": [backward], "offload": [backward]}.get(run[2], [])
    assert all((step, cause) == (BAD, "other_rank") for step, _, _, cause in innocent)


if __name__ == "__main__":
    main()
