"""`watch` for Lightning: `Trainer(callbacks=[nantrace.lightning.NanTraceCallback()])`."""

from functools import partial
from textwrap import indent
from typing import Any

from ._report import Report
from ._watch import WatchCallback

try:
    from lightning.pytorch import Callback
except ImportError as error:
    raise ImportError("nantrace.lightning needs Lightning. Install it with `pip install lightning`.") from error

__all__ = ["NanTraceCallback"]


class NanTraceCallback(WatchCallback, Callback):
    """Watches `training_step`. Takes the options of `nantrace.watch`, and has its `reports` and `warnings`."""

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
        watched.archive.note_trainer("lightning", trainer.precision_plugin.forward_context())
        watched.listeners += [partial(_tell, logger) for logger in trainer.loggers]
        self._patch(strategy, "training_step", lambda original, *args, **kwargs: watched(*args, **kwargs))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop(in_step=False)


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
