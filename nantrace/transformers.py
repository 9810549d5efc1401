"""`watch` for the Hugging Face Trainer: `Trainer(callbacks=[nantrace.transformers.NanTraceCallback()])`."""

import inspect
from functools import partial
from textwrap import indent
from typing import Any

from ._report import Report
from ._watch import WatchCallback

try:
    from transformers import Trainer, TrainerCallback
except ImportError as error:
    raise ImportError("nantrace.transformers needs the Trainer: `pip install transformers accelerate`.") from error

__all__ = ["NanTraceCallback"]


class NanTraceCallback(WatchCallback, TrainerCallback):
    """Watches `Trainer.compute_loss`. Takes the options of `nantrace.watch`, and has its `reports` and `warnings`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop(in_step=False)  # the Trainer tells callbacks nothing when a run ends in an exception
        trainer = _calling_trainer()
        original, model = trainer.compute_loss, trainer.model_wrapped

        def compute_loss(inputs: Any, **options: Any) -> Any:
            return original(model, inputs, **options)

        watched = self._watch(compute_loss, model, trainer.accelerator.scaler, state.global_step)
        watched.archive.note_trainer(_style_of(trainer), trainer.accelerator.autocast())
        for callback in trainer.callback_handler.callbacks:  # `trainer.log` would also add a row to its history
            if any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__):
                watched.listeners.append(partial(_tell, trainer, callback))

        def dispatch(original: Any, given: Any, inputs: Any, *more: Any, **options: Any) -> Any:
            if given is model and not more:
                return watched(inputs, **options)
            return original(given, inputs, *more, **options)

        self._patch(trainer, "compute_loss", dispatch)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()


def _style_of(trainer: Any) -> str:
    """Empty if the loss is the user's own, which `replay` has to be given."""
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
