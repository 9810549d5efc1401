"""Defines a run's history as plain data: its steps, its layers' peaks, and its events."""

from dataclasses import dataclass

from .record import Flow


@dataclass(frozen=True, slots=True)
class StepRow:
    """One optimizer step.

    Attributes:
        step: Its number, counting from 0.
        loss: The unscaled loss. None if it was inf or NaN, or if the step had none.
        rate: The highest learning rate, or None if that is not known.
        scale: The loss scale, or None if there is no scaler.
        skipped: Whether the scaler or a rescue skipped the update.
    """

    step: int
    loss: float | None
    rate: float | None
    scale: float | None
    skipped: bool


@dataclass(frozen=True, slots=True)
class LayerRow:
    """The largest absolute values of one module's outputs in one step.

    Attributes:
        step: The step's number.
        activation: The peak of the outputs. None if they held an inf or NaN.
        gradient: The peak of their gradients, with the loss scale. None if none came, or if they held an inf or NaN.
        non_finite: "activation" or "gradient", whichever first held an inf or NaN; otherwise "".
    """

    step: int
    activation: float | None
    gradient: float | None
    non_finite: str = ""


@dataclass(frozen=True)
class LayerHistory:
    """The history of one module.

    `name` is "" for the model itself. `dtype` is that of its outputs, such as "float16".
    """

    name: str
    type: str
    dtype: str
    rows: tuple[LayerRow, ...]


@dataclass(frozen=True)
class Mark:
    """Something that happened at a step. `kind` is "report", "rescue" or "restart". `page` is a report's .html file."""

    step: int
    kind: str
    text: str
    page: str | None = None


@dataclass(frozen=True)
class RunHistory:
    """What one rank has recorded. A long run keeps only some of its later steps, so step numbers may have gaps."""

    rank: int | None = None
    steps: tuple[StepRow, ...] = ()
    layers: tuple[LayerHistory, ...] = ()  # in the order of their first call
    flow: Flow = ()  # empty if no step was traced
    marks: tuple[Mark, ...] = ()
    summary: str = ""  # the run's last lines; empty while it runs, or if it was killed
