"""Defines the three kinds of non-finite value, as bits. Counts and masks always come in the order of KINDS."""

from collections.abc import Iterable
from itertools import compress
from math import inf

NAN, POS, NEG = 1, 2, 4
INF = POS | NEG
KINDS = (NAN, POS, NEG)


def kinds_present(counts: Iterable[float]) -> int:
    return sum(compress(KINDS, counts))


def kinds_among(numbers: Iterable[float]) -> int:
    return sum({NAN if number != number else {inf: POS, -inf: NEG}.get(number, 0) for number in numbers})
