"""Places steps on the axis that the charts of a run share."""

import math
from bisect import bisect_left
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

from ..style import MUTED, label
from .marks import BOLD, MIDDLE, line

StepSpan = tuple[int, int]  # a first and a last step
AXIS_HEIGHT = 38


class StepAxis(NamedTuple):
    """Places the steps from `first` to `last` between the pixels `left` and `right`."""

    first: int
    last: int
    left: float
    right: float

    @property
    def pixels_per_step(self) -> float:
        return (self.right - self.left - 16) / max(self.last - self.first, 1)

    def x(self, step: float) -> float:
        return (self.left + self.right) / 2 + (step - (self.first + self.last) / 2) * self.pixels_per_step

    def draw(self, y: float) -> list[str]:
        """Draws the ticks, their numbers and the axis's name in the `AXIS_HEIGHT` pixels below `y`."""
        most = max(int((self.right - self.left) / (40 + 7 * len(str(self.last)))), 2)
        stride = max(round(round_stride(self.last - self.first, most)), 1)
        parts = []
        for step in range(math.ceil(self.first / stride) * stride, self.last + 1, stride):
            text = f"{step:,}"
            parts.append(line(self.x(step), y, self.x(step), y + 5, MUTED))
            parts.append(label(min(self.x(step), self.right + 6 - 3 * len(text)), y + 17, text, 11, MUTED, MIDDLE))
        return [*parts, label((self.left + self.right) / 2, y + 33, "optimizer step", 11, MUTED, f"{MIDDLE} {BOLD}")]


def round_stride(length: float, most: int) -> float:
    """Returns the smallest round number that cuts `length` into at most `most` parts."""
    if length <= 0:
        return 1.0
    unit = 10.0 ** math.floor(math.log10(length / most))
    return next((unit * factor for factor in (1, 2, 5) if length / (unit * factor) <= most), unit * 10)


def split_into_spans(steps: Collection[int], most: int) -> list[StepSpan]:
    """Gives each step a span of its own. If there are too many steps, neighbours share one."""
    ordered = sorted(steps)
    if len(ordered) <= most:
        return [(step, step) for step in ordered]
    first, length = ordered[0], ordered[-1] + 1 - ordered[0]
    cuts = [bisect_left(ordered, first + length * part / most) for part in range(most + 1)]
    return [(ordered[start], ordered[end - 1]) for start, end in pairwise(cuts) if start < end]


def span_text(span: StepSpan) -> str:
    first, last = span
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
