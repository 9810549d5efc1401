"""Provides `watch` for the Hugging Face Trainer: `Trainer(callbacks=[nantrace.transformers.NanTraceCallback()])`."""

import inspect
from functools import partial
from textwrap import indent
from typing import Any

import torch  # noqa: F401  # first, for the reason that `nantrace.__getattr__` gives

from ._report import Report
from ._watch import WatchCallback

try:
    from transformers import Trainer, TrainerCallback
except ImportError as error:
    raise ImportError("nantrace.transformers needs the Trainer: `pip install transformers accelerate`.") from error

__all__ = ["NanTraceCallback"]


class NanTraceCallback(WatchCallback, TrainerCallback):
    """Watches `Trainer.compute_loss`, as `nantrace.watch` would, and gathers `reports` and `warnings`.

    Args:
        directory: Where to write each report and its batch. With None, nothing is written.
        on_failure: "log", "raise", "skip", "rescue" or a function of the report, as for `nantrace.watch`.
        sample_every: Measure the layers' ranges every N steps, and warn if one grows towards fp16's limit.
        snapshot: Also write what `nantrace.replay` needs. "trainable" omits frozen weights.

    Raises:
        TypeError, ValueError: An argument is invalid.
        RuntimeError: Training is begun by something other than a `transformers.Trainer`.
        NonFiniteError: During training, as `on_failure` says.

    Example:
        >>> import nantrace.transformers, tempfile, torch, transformers
        >>> class Task(torch.nn.Linear):
        ...     def forward(self, x):
        ...         return {"loss": super().forward(x.log()).mean()}
        >>> callback = nantrace.transformers.NanTraceCallback(on_failure="skip")
        >>> arguments = transformers.TrainingArguments(tempfile.mkdtemp(), use_cpu=True, max_steps=1, report_to=[])
        >>> data = [{"x": torch.tensor([-1.0])}]
        >>> trainer = transformers.Trainer(Task(1, 1), arguments, train_dataset=data, callbacks=[callback])
        >>> _ = trainer.train()
        {'train_runtime': ...}
        >>> [(report.step, report.origin.op) for report in callback.reports]
        [(0, 'log')]
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()  # the Trainer tells callbacks nothing when a run ends in an exception
        trainer = _calling_trainer()
        original, model = trainer.compute_loss, trainer.model_wrapped

        def compute_loss(inputs: Any, **options: Any) -> Any:
            return original(model, inputs, **options)

        watched = self._watch(compute_loss, model, trainer.accelerator.scaler, state.global_step)
        watched.archive.record_trainer(_style_of(trainer), trainer.accelerator.autocast())
        for callback in trainer.callback_handler.callbacks:  # `trainer.log` would also add a row to its history
            if any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__):
                watched.listeners.append(partial(_tell, trainer, callback))

        def dispatch(original: Any, given: Any, inputs: Any, *more: Any, **options: Any) -> Any:
            if given is model and not more:
                return watched(inputs, **options)
            return original(given, inputs, *more, **options)

        self._patch("a Trainer", trainer, dispatch)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()


def _style_of(trainer: Any) -> str:
    """Returns how `replay` should call the model.

    It is empty if the loss is the user's own, which `replay` then needs.
    """
    own = getattr(trainer.compute_loss, "__func__", None) is not Trainer.compute_loss
    if own or trainer.compute_loss_func or trainer.label_smoother:
        return ""
    return "transformers with count" if trainer.model_accepts_loss_kwargs else "transformers"


def _tell(trainer: Any, logger: Any, report: Report) -> None:
    logs = {"nantrace": indent(str(report), "    ")}  # TensorBoard reads it as Markdown
    logger.on_log(trainer.args, trainer.state, trainer.control, logs=logs, model=trainer.model)


def _calling_trainer() -> Any:
    """Callbacks are given the model but not the trainer, which has the loss function and the scaler."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer
        frame = frame.f_back
    raise RuntimeError("NanTraceCallback works only inside transformers.Trainer. In your own loop, use nantrace.watch.")
