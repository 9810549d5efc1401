"""Estimates how much of the gradient is lost below fp16's range.

A zero may be an underflow, or the work of a ReLU or a mask. The values just above zero tell which: their density is
extended downwards as a power law, and only the zeros that it predicts count as lost.
"""

import math
from collections.abc import Iterable, Iterator

from .._data.findings import SafeScale, Underflow
from .._data.record import Record, UnderflowCounts

_NOTICEABLE, _SEVERE = 0.3, 0.95
_HEADROOM = 32
_ENOUGH = 16  # values near zero, to fit a slope to


def _lost(tally: UnderflowCounts) -> float:
    """Returns the estimated number of values in the sample that underflowed."""
    near_zero, kept = tally.ones + tally.two_to_eight, tally.sampled - tally.zeros
    if not tally.ones or near_zero < _ENOUGH:
        # Zeros beside nothing but healthy values are of another kind, such as an embedding's unused rows.
        flushed = tally.flushed and (near_zero or not kept)
        return tally.zeros if flushed or near_zero > kept / 2 > 0 else 0.0
    # If the count below x grows as x**slope, the bins (0, 1/2), (1/2, 3/2) and (3/2, 17/2) stand in these ratios.
    slopes = (hundredths / 100 for hundredths in range(100, 2, -1))
    ratio = tally.two_to_eight / tally.ones
    slope = next((s for s in slopes if (17**s - 3**s) / (3**s - 1) <= ratio), 0.0)
    return min(tally.zeros, tally.ones / (3**slope - 1) if slope else 100 * tally.ones)


def _share(tallies: Iterable[UnderflowCounts]) -> float | None:
    """Returns the share that is lost among the values that should not be zero."""
    lost = total = 0.0
    for tally in tallies:
        weight, gone = tally.size / tally.sampled, _lost(tally)
        lost, total = lost + weight * gone, total + weight * (gone + tally.sampled - tally.zeros)
    return lost / total if total else None


def _tallies_that_matter(record: Record) -> dict[str, list[UnderflowCounts]]:
    """Returns the tallies of the weights' gradients, which drive training, or of the outputs' if there are none."""
    of_weights = any(tally.of_parameter for layer in record.layers for tally in layer.tallies)
    return {layer.name: [t for t in layer.tallies if t.of_parameter == of_weights] for layer in record.layers}


def find_underflow(record: Record, scale: SafeScale | None) -> Iterator[Underflow]:
    tallies = _tallies_that_matter(record)
    shares = {name: share for name, own in tallies.items() if (share := _share(own)) and share >= _NOTICEABLE}
    losing = sorted(shares, key=lambda name: -shares[name])
    # A wide softmax always has gradients too small for fp16. That matters if a far larger scale would fit.
    used, largest = record.scale_used or 1.0, scale.largest if scale else math.inf
    if not losing or (largest < _HEADROOM * used and shares[losing[0]] < _SEVERE):
        return
    total = _share(tally for own in tallies.values() for tally in own)
    yield Underflow(total or 0.0, {name: shares[name] for name in losing}, used, scale.largest if scale else None)
