"""Finds the fewest places whose rounding makes the difference, by playing the tape with only some of them rounding."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor

from .._data import ops
from .._data.comparison import FIX_FACTOR, MOST_SITES, RoundingCause, Symptom, Values
from .._data.formats import format_of
from .._data.record import Site
from .._torch.tensors import dtype_name
from .gradient import Gauge
from .tape import Op, Rounding

Sites = frozenset[Site]
_HEAVY = ops.MATMULS | ops.CONVOLUTIONS
_LARGE_OFFSET = 8
_ROWS, _COLUMNS, _SHORT_ROW = 256, 1024, 8


class RoundingSearch:
    """Searches for the rounding that causes a symptom.

    Errors from separate places add as squares, so a half that was not played is the whole minus the other half.
    """

    def __init__(self, gauge: Gauge, symptom: Symptom, classes: Mapping[str | None, str]) -> None:
        played, self._gauge = gauge
        self.ops, self.classes = [op for op in played if op.rounds], classes
        self.size, self.limit = symptom.size, symptom.limit
        self.sites = list(dict.fromkeys(op.site for op in self.ops))
        self.everything, self.how = frozenset(self.sites), Rounding()
        self._known: dict[Sites, float] = {frozenset(): 0.0}

    def blame(self) -> RoundingCause | None:
        """Returns the cause, or None if the tape's rounding does not explain the symptom."""
        if self._size_with(self.everything) < self.size / 2:
            self.how, self._known = Rounding(in_kernels=True), {frozenset(): 0.0}
            if self._size_with(self.everything) < self.size / FIX_FACTOR:
                return None
        self.size = self._size_with(self.everything)
        in_fp16 = any(view.dtype is torch.float16 for op in self.ops for view in op.outputs)
        underflows = in_fp16 and self._fixes(self._play(lambda op: True, lambda op: True))
        sites = self._fewest()
        left = self._size_with(self.everything - set(sites)) if sites else None
        if not (sites or underflows):
            return RoundingCause("rounding", "forward", [], None, None, self.how.in_kernels, self._first_offset())
        # A cast may be to blame because of what the next op on its line makes of it.
        same_line = frozenset(site for site in self.sites if not sites or _line(site) == _line(sites[0]))
        blamed = frozenset(sites[:1]) if sites and sites[0].op != "_to_copy" and not underflows else same_line
        backward, worst, values = self._look_at(blamed, underflows)
        sites.sort(key=lambda site: site != worst)
        cause = "underflow" if underflows else "rounding"
        phase = "backward" if backward else "forward"
        return RoundingCause(cause, phase, sites, left, values, self.how.in_kernels, values_of=worst)

    def _play(self, applies: Callable[[Op], bool], unbounded: Callable[[Op], bool] = lambda op: False) -> float:
        return self._gauge(self.how._replace(applies=applies, unbounded=unbounded))

    def _size_with(self, rounding: Sites) -> float:
        if rounding not in self._known:
            self._known[rounding] = self._play(lambda op: op.site in rounding)
        return self._known[rounding]

    def _fixes(self, left: float) -> bool:
        return left <= self.size / FIX_FACTOR

    def _fewest(self) -> list[Site]:
        """Returns the fewest sites.

        It searches lines of code, which all layers of a class share, then the sites on them.
        """
        lines, is_fixed = self._pick(_grouped(self.sites, lambda s: (self.classes.get(s.module), s.file, s.line)))
        if not is_fixed:
            return []
        on_lines = [site for site in self.sites if any(site in line for line in lines)]
        picks, is_fixed = self._pick([frozenset({site}) for site in on_lines])
        sites = [site for pick in picks for site in pick]
        if is_fixed:
            return sites
        heavy = {op.site for op in self.ops if op.info.base in _HEAVY}
        # The line that every matmul goes through is the whole model.
        is_the_model = len(heavy.intersection(on_lines)) > max(len(heavy) / 2, 1)
        one_class = len({self.classes.get(site.module) for site in on_lines}) == 1
        return list(dict.fromkeys(sites + on_lines)) if one_class and not is_the_model else []

    def _pick(self, units: list[Sites]) -> tuple[list[Sites], bool]:
        """Picks the worst units until the step is healthy.

        Also returns whether running them in fp32 fixes the symptom.
        """
        picks: list[Sites] = []
        left, goal = self.size, min(self.size / FIX_FACTOR, self.limit)
        while len(picks) < min(MOST_SITES, len(units)) and left > goal:
            unit, inferred = self._heaviest(units, picks, left**2)
            if (weight := self._size_with(unit) ** 2) < inferred / 4:  # they do not add, so every half is played
                unit, weight = self._heaviest(units, picks, None)
            if weight < left**2 / (MOST_SITES - len(picks)) / 4:  # so few as light as this would not be enough
                break
            picks.append(unit)
            left = self._size_with(self.everything - _union(picks))
        if not self._fixes(left):
            return picks, False
        for pick in picks[::-1]:
            rest = [other for other in picks if other is not pick]
            if rest and self._size_with(self.everything - _union(rest)) <= max(
                goal, min(1.5 * left, self.size / FIX_FACTOR)
            ):
                picks = rest
        return picks, True

    def _heaviest(self, units: list[Sites], taken: list[Sites], whole: float | None) -> tuple[Sites, float]:
        """Finds the worst unit by bisection. The halves are always the same, so unchanged ones are played only once."""
        weight = whole or 0.0
        while len(units) > 1:
            halves = units[: len(units) // 2], units[len(units) // 2 :]
            first, second = (_union(half) - _union(taken) for half in halves)
            if not (first and second):
                units = halves[0] if first else halves[1]
                continue
            one = self._size_with(first) ** 2
            clear = whole and not 0.25 * weight < one < 0.6 * weight and second not in self._known
            other = max(weight - one, 0.0) if clear else self._size_with(second) ** 2
            units, weight = (halves[0], one) if one >= other else (halves[1], other)
        return units[0], weight if whole else self._size_with(units[0]) ** 2

    def _first_offset(self) -> str | None:
        modules: list[str] = []

        def witness(op: Op, values: Tensor, dtype: torch.dtype) -> None:
            if op.site.module and not (modules or op.backward):
                modules.extend(op.site.module for _, seen in _described(values, dtype) if seen.offset > _LARGE_OFFSET)

        self._gauge(Rounding(lambda op: True, witness=witness))
        return next(iter(modules), None)

    def _look_at(self, sites: Sites, underflows: bool) -> tuple[bool, Site | None, Values | None]:
        """Returns whether the backward pass of these sites does the harm, and the site and values that round worst."""
        seen: dict[bool, list[tuple[float, Values, Site]]] = {False: [], True: []}

        def witness(op: Op, values: Tensor, dtype: torch.dtype) -> None:
            adds_up = self.how.in_kernels and not (op.info.pointwise or op.info.moves)
            seen[op.backward] += [(*entry, op.site) for entry in _described(values, dtype, by_the_peak=adds_up)]

        def is_in(backward: bool, op: Op) -> bool:
            return op.site in sites and op.backward == backward

        self.how = self.how._replace(witness=witness)
        forward = self._play(partial(is_in, False))
        backward = forward < self.size / FIX_FACTOR and self._play(partial(is_in, True)) > forward
        worst = max(
            seen[backward],
            key=lambda entry: entry[1].faint + entry[1].flushed if underflows else entry[0],
            default=None,
        )
        return (backward, worst[2], worst[1]) if worst else (backward, None, None)


def _described(values: Tensor, dtype: torch.dtype, by_the_peak: bool = False) -> list[tuple[float, Values]]:
    """Describes the values other than masks and zeros, with the size of their rounding relative to their differences.

    `by_the_peak` means that they are running totals, of which the largest stop growing first.
    """
    dense = values.coalesce().values() if values.is_sparse else values
    if not dense.numel():
        return []
    rows = dense.reshape(-1, dense.shape[-1] if dense.dim() else 1)
    rows = rows[:: len(rows) // _ROWS | 1, :: rows.shape[1] // _COLUMNS | 1].cpu()
    usable = (rows.abs() < torch.finfo(dtype).max / 2) & (rows != 0)
    sample = rows[usable]
    if not len(sample):
        return []
    rounded, name = sample.to(dtype).float(), dtype_name(dtype)
    median, peak = float(sample.median()), float(sample[sample.abs().argmax()])
    is_typical, spread = abs(median) > abs(peak) / 4 and not by_the_peak, float(sample.std(correction=0))
    if rows.shape[1] >= _SHORT_ROW and usable.all():  # each row may have an offset of its own
        spread = min(float(rows.std(1, correction=0).median()) or spread, spread)
    size, flushed = median if is_typical else peak, float((rounded == 0).float().mean())
    harm = float((rounded - sample).square().mean().sqrt()) / (spread or abs(peak))
    faint = sample.abs()[sample.abs() < format_of(name).normal]
    share, low = len(faint) / len(sample), float(faint.median()) if len(faint) else 0.0
    return [(harm, Values(name, size, is_typical, format_of(name).step_at(size), spread, share, flushed, low))]


def _line(site: Site) -> Hashable:
    return site.module, site.file, site.line


def _grouped(sites: list[Site], key: Callable[[Site], Hashable]) -> list[Sites]:
    groups: dict[Hashable, set[Site]] = {}
    for site in sites:
        groups.setdefault(key(site), set()).add(site)
    return list(map(frozenset, groups.values()))


def _union(units: Iterable[Sites]) -> Sites:
    return frozenset().union(*units)
