"""The callbacks, on the real trainers. Sample 13 of 32 holds a negative number, whose log the model takes."""

import pytest
import torch
from helpers import Apply, assert_identical, blamed, chain
from torch import nn

import nantrace

pytestmark = pytest.mark.filterwarnings("ignore")
FAULT = ("forward", "net.log", "log", "domain")
FRESH = {}  # the class of each trainer's model


def samples():
    x = torch.rand(32, 4, generator=torch.Generator().manual_seed(0)) + 0.5
    x[13, 0] = -1.0
    return x


def network():
    torch.manual_seed(0)
    return chain(log=Apply(torch.log), first=nn.Linear(4, 8), drop=nn.Dropout(0.3), last=nn.Linear(8, 1))


def fit_lightning(folder, callbacks, fp16, board=False):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision
    from torchmetrics import SumMetric

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.seen, self.losses = network(), SumMetric(), []

        def training_step(self, batch, index):
            loss = self.net(batch).float().square().mean()
            self.log("batches", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
            self.seen.update(len(batch))
            self.losses.append(loss.detach())
            return {"loss": loss}

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    task, FRESH["lightning"] = Task(), Task
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=2,
        plugins=[MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**20))] if fp16 else [],
        callbacks=callbacks,
        default_root_dir=folder,
        logger=board and lightning.pytorch.loggers.TensorBoardLogger(folder),
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    try:
        trainer.fit(task, torch.utils.data.DataLoader(samples(), batch_size=2))
    finally:
        assert "training_step" not in vars(trainer.strategy)
    return [*task.parameters(), *task.losses, task.seen.compute(), trainer.callback_metrics["batches"]]


def fit_transformers(folder, callbacks, fp16, board=False):
    import transformers

    class Task(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, x):
            with torch.autocast("cpu", torch.float16, enabled=fp16):
                return {"loss": self.net(x).float().square().mean()}

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *args):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        logging_steps=1,
        save_strategy="no",
        report_to=["tensorboard"] * board,
        disable_tqdm=True,
    )
    trainer = InOrder(Task(), arguments, train_dataset=[{"x": x} for x in samples()], callbacks=callbacks)
    FRESH["transformers"] = Task
    if fp16:  # what fp16=True sets up on a GPU
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    trainer.train()
    assert "compute_loss" not in vars(trainer)
    return [*trainer.model.parameters(), torch.tensor([entry.get("loss", 0.0) for entry in trainer.state.log_history])]


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize(("package", "fit"), [("lightning", fit_lightning), ("transformers", fit_transformers)])
def test_one_report_and_no_trace_in_weights_or_metrics(package, fit, fp16, tmp_path):
    pytest.importorskip(package)
    callback = getattr(nantrace, package).NanTraceCallback(directory=tmp_path / "reports", sample_every=2)
    assert_identical(fit(tmp_path, [callback], fp16), fit(tmp_path, [], fp16))
    (report,) = callback.reports
    assert (report.step, blamed(report)) == (3, FAULT)
    assert "micro-batch 0 of this step's 2" in str(report)
    assert torch.load(tmp_path / "reports" / "step-000003.batch.pt", weights_only=True)["args"]


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize(("package", "fit"), [("lightning", fit_lightning), ("transformers", fit_transformers)])
def test_a_skipped_step_is_in_tensorboard_and_replays_from_the_model_alone(package, fit, fp16, tmp_path):
    pytest.importorskip(package)
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    callback = getattr(nantrace, package).NanTraceCallback(directory=tmp_path, snapshot=True, on_failure="skip")
    assert all(weight.isfinite().all() for weight in fit(tmp_path, [callback], fp16, board=True)[:4])
    boards = [events.EventAccumulator(str(file)).Reload() for file in tmp_path.rglob("*tfevents*")]
    (text,) = [board.Tensors(tag)[0] for board in boards for tag in board.Tags()["tensors"] if "nantrace" in tag]
    assert b"Step 3: NaN born in net.log" in text.tensor_proto.string_val[0]
    step = nantrace.replay(tmp_path / "step-000003.json", model := FRESH[package]())
    with nantrace.trace(model) as report:
        step().backward()
    assert blamed(report) == FAULT and report.layers["net.last"].activation.dtype == ("float16" if fp16 else "float32")


def test_lightning_raises_on_request(tmp_path):
    pytest.importorskip("lightning")
    with pytest.raises(nantrace.NonFiniteError) as caught:
        fit_lightning(tmp_path, [nantrace.lightning.NanTraceCallback(on_failure="raise")], fp16=False)
    assert blamed(caught.value.report) == FAULT


def test_lightning_refuses_manual_optimization(tmp_path):
    pytest.importorskip("lightning")
    module = Apply(None)
    module.automatic_optimization = False
    with pytest.raises(ValueError, match="nantrace.watch instead"):
        nantrace.lightning.NanTraceCallback().on_train_start(None, module)


def test_the_trainer_raises_on_request(tmp_path):
    pytest.importorskip("transformers")
    with pytest.raises(nantrace.NonFiniteError) as caught:
        fit_transformers(tmp_path, [nantrace.transformers.NanTraceCallback(on_failure="raise")], fp16=False)
    assert blamed(caught.value.report) == FAULT


def test_a_plain_accelerate_loop():
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = chain(net=network())
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    compute_loss = nantrace.watch(lambda x: model(x).square().mean(), model, scaler=accelerator.scaler)
    for batch in samples().split(2):
        with accelerator.accumulate(model):
            accelerator.backward(compute_loss(batch))
            optimizer.step()
            optimizer.zero_grad()
    compute_loss.close()
    assert [(report.step, blamed(report)) for report in compute_loss.reports] == [(3, FAULT)]
