"""Provides `watch` for Lightning: `Trainer(callbacks=[nantrace.lightning.NanTraceCallback()])`."""

from functools import partial
from textwrap import indent
from typing import Any

import torch  # noqa: F401  # first, for the reason that `nantrace.__getattr__` gives

from ._report import Report
from ._watch import WatchCallback

try:
    from lightning.pytorch import Callback
except ImportError as error:
    raise ImportError("nantrace.lightning needs Lightning. Install it with `pip install lightning`.") from error

__all__ = ["NanTraceCallback"]


class NanTraceCallback(WatchCallback, Callback):
    """Watches `training_step`, as `nantrace.watch` would, and gathers `reports` and `warnings`.

    Args:
        directory: Where to write each report and its batch. With None, nothing is written.
        on_failure: "log", "raise", "skip", "rescue" or a function of the report, as for `nantrace.watch`.
        sample_every: Measure the layers' ranges every N steps, and warn if one grows towards fp16's limit.
        snapshot: Also write what `nantrace.replay` needs. "trainable" omits frozen weights.

    Raises:
        TypeError, ValueError: An argument is invalid; or, when training starts, the module optimizes manually.
        NonFiniteError: During training, as `on_failure` says.

    Example:
        >>> import lightning, nantrace.lightning, torch
        >>> class Task(lightning.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = torch.nn.Linear(1, 1)
        ...     def training_step(self, batch, index):
        ...         return self.layer(batch.log()).mean()
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), 0.1)
        >>> callback = nantrace.lightning.NanTraceCallback(on_failure="skip")
        >>> trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True, callbacks=[callback])
        >>> trainer.fit(Task(), torch.utils.data.DataLoader(torch.tensor([[1.0], [-1.0], [2.0]])))
        >>> [(report.step, report.origin.op) for report in callback.reports]
        [(1, 'log')]
    """

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not pl_module.automatic_optimization:
            raise ValueError(
                "NanTraceCallback cannot replay a training_step that runs backward and the optimizer itself. "
                "With manual optimization, wrap the forward-and-loss part in nantrace.watch instead."
            )
        self._stop()
        strategy = trainer.strategy
        training_step = strategy.training_step  # the strategy's, which adds autocast and goes through DDP
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        watched = self._watch(training_step, strategy.model, scaler, trainer.global_step)
        watched.archive.record_trainer("lightning", trainer.precision_plugin.forward_context())
        watched.listeners += [partial(_tell, logger) for logger in trainer.loggers]
        self._patch("a Lightning strategy", strategy, lambda original, /, *args, **kwargs: watched(*args, **kwargs))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop()


def _tell(logger: Any, report: Report) -> None:
    text, experiment = str(report), getattr(logger, "experiment", None)
    if hasattr(logger, "log_text"):  # W&B
        logger.log_text("nantrace", columns=["verdict"], data=[[text]])
    elif experiment is not None and hasattr(experiment, "add_text"):  # TensorBoard, which reads it as Markdown
        experiment.add_text("nantrace", indent(text, "    "), report.step)
        experiment.flush()
    elif hasattr(logger, "run_id") and experiment is not None:  # MLflow
        experiment.log_text(logger.run_id, text, f"nantrace-step-{report.step}.txt")
    else:
        logger.log_metrics({f"nantrace/{report.status}": 1}, report.step)
