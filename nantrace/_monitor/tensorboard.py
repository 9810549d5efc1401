"""Writes the run's history to TensorBoard."""

import math
from pathlib import Path

from .._data.metrics import LayerPeaks, StepMetrics


class TensorBoard:
    """Writes the history as TensorBoard events.

    `first_step` is where a resumed job continues. TensorBoard hides what an earlier job wrote from that step on.
    """

    def __init__(self, directory: str, rank: int | None, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        path = Path(directory) if rank is None else Path(directory, f"rank{rank}")
        self._writer = SummaryWriter(str(path), purge_step=first_step or None, max_queue=10_000)

    def add_step(self, step: StepMetrics) -> None:
        figures = {"loss": step.loss, "rate": max(step.rates, default=None), "scale": step.scale}
        for name, value in (figures | {"skipped": float(step.skipped)}).items():
            if value is not None:
                self._writer.add_scalar(f"nantrace/{name}", value, step.step)

    def add_peaks(self, step: int, peaks: list[LayerPeaks]) -> None:
        for layer in peaks:
            for kind, peak in ("activation", layer.activation), ("gradient", layer.gradient):
                if peak is not None:
                    self._writer.add_scalar(f"{kind}/{layer.name or 'model'}", peak if peak >= 0 else math.inf, step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
