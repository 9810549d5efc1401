"""Examines the ops that are waiting. The checks run side by side on all of them, and share their fetches."""

from ...._data.formats import is_narrow
from ...._data.kinds import NAN, kinds_among
from ...._measure import Asking, Task, answer_all
from ...._torch.tensors import dtype_name
from ..invocation import Deferred, Invocation
from ..values import PYTHON, Flag, Value, flags_among, pass_on
from .absorption import find_absorption, find_clipping, find_tie, may_be_clipped
from .lineage import PATIENCE, Lineage
from .non_finite import explain, read_what_explains, record_taint
from .ranges import record_operand_peaks, record_ranges
from .underflow import find_underflow, inherit_underflow, is_near_zero, may_underflow

_DOUBTFUL = Flag.MAY_BE_BAD | Flag.TAINTED
_NOTABLE = Flag.MAY_BE_BAD | Flag.TESTED | Flag.UNKNOWN


def examine(lineage: Lineage, ops: list[Invocation | Deferred]) -> None:
    """Examines the ops. It runs the checks early once a NaN has spread, because later ops may then need none."""
    notable: list[Invocation] = []
    start, with_nans, enough = 0, 0, 2 * PATIENCE
    for at, each in enumerate(ops):
        if isinstance(each, Deferred):
            if _needs_no_check(each, lineage.context.floor):
                continue
            each = ops[at] = each.unpack()
        record_ranges(lineage, each)
        inherit_underflow(each)
        notable.append(each)
        with_nans += any(o.reading and o.reading.kinds & NAN for o in each.outputs) and not each.incoming & Flag.SPREAD
        if with_nans == enough:
            _run_checks(lineage, notable, ops[start : at + 1])
            notable, start, with_nans, enough = [], at + 1, 0, 2 * enough
    _run_checks(lineage, notable, ops[start:])


def _needs_no_check(deferred: Deferred, floor: float) -> bool:
    """Returns whether a deferred op needs no check. The shortcut decides this at once on a CPU."""
    op, values, value, reading, incoming = deferred.op, deferred.values, deferred.value, deferred.value.reading, 0
    assert reading is not None and value.writer is not None
    for operand in values:
        incoming |= operand.flags
    if reading.counts:
        spread = bool(incoming & Flag.SPREAD and reading.kinds & NAN)
        if spread:
            pass_on(values, value)
        return spread
    forward, peak = value.writer.phase == "forward", reading.peak
    if incoming & _NOTABLE or (forward and (incoming & Flag.LARGE or peak >= floor)) or reading.low > reading.high:
        return False
    if op.positive or is_near_zero(op, value.writer.phase, reading) or (op.keeps_zero and values[0].rounding):
        return False
    value.peak, value.flags = peak, value.flags | (incoming & Flag.FLUSHED if value.writer.phase == "backward" else 0)
    return True


def _run_checks(lineage: Lineage, notable: list[Invocation], ops: list[Invocation | Deferred]) -> None:
    if not any(map(_needs_a_check, notable)):
        return
    meter, guard = lineage.context.meter, lineage.context.guard
    outputs = [(each, output) for each in notable for output in each.outputs]
    with_bad_values = [
        each for each in notable if each.incoming & _DOUBTFUL or flags_among(_written(each)) & Flag.MAY_BE_BAD
    ]
    # These need nothing from each other.
    underflows = [find_underflow(lineage, *pair) for pair in outputs if may_underflow(*pair)]
    checks = underflows + [record_operand_peaks(lineage, each) for each in notable if each.incoming & Flag.LARGE]
    checks += [find_clipping(lineage, *pair) for pair in outputs if may_be_clipped(*pair)]
    checks.append(read_what_explains(lineage, with_bad_values))
    answer_all(list(map(Task, checks)), meter, guard)
    if underflows:
        _pass_underflow_on(ops[1:])
    answer_all(_explaining_tasks(lineage, with_bad_values), meter, guard)


def _pass_underflow_on(ops: list[Invocation | Deferred]) -> None:
    for each in ops:
        if isinstance(each, Invocation):
            inherit_underflow(each)
        elif any(value.rounding or value.flags & Flag.FLUSHED for value in each.values):
            inherit_underflow(each.unpack())


def _explaining_tasks(lineage: Lineage, with_bad_values: list[Invocation]) -> list[Task]:
    """Returns a task for each op with bad values. Each waits for the tasks that explain its operands."""
    tasks: list[Task] = []
    writers: dict[int, Task] = {}
    for each in with_bad_values:
        unexplained = [value for value in _read(each) if value.flags & _DOUBTFUL and not value.bad_parts]
        is_from_python = kinds_among(each.numbers) or any(value.source is PYTHON for value in unexplained)
        if is_from_python and lineage.context.log.exits:
            earlier = list(tasks)  # it may have come back from any of them
        else:
            earlier = [writers[id(value)] for value in unexplained if id(value) in writers]
        tasks.append(Task(_explain_outputs(lineage, each, earlier)))
        writers.update((id(value), tasks[-1]) for value in _written(each))
    return tasks


def _read(invocation: Invocation) -> list[Value]:
    operands = [*invocation.inputs, *(target for target, _ in invocation.targets)]
    return [operand.value for operand in operands] + [value for _, sent in invocation.handovers for value in sent]


def _needs_a_check(invocation: Invocation) -> bool:
    if invocation.incoming & (_DOUBTFUL | Flag.LARGE) or invocation.op.collective:
        return True
    return any(o.value.flags & Flag.MAY_BE_BAD or is_narrow(dtype_name(o.dtype)) for o in invocation.outputs)


def _written(invocation: Invocation) -> list[Value]:
    return [output.value for output in invocation.outputs] + [value for value, _ in invocation.handovers]


def _explain_outputs(lineage: Lineage, invocation: Invocation, earlier: list[Task]) -> Asking[None]:
    """Explains an op's outputs.

    It first waits for the ops that wrote its operands, because its events link to theirs.
    """
    yield from (task for task in earlier if not task.done)
    for value, sent in invocation.handovers:
        value.bad_parts = tuple(dict.fromkeys((event, None) for other in sent for event, _ in other.bad_parts))
        value.flags |= flags_among(sent) & Flag.SPREAD
    for output in invocation.outputs:
        if output.floating:
            yield from explain(lineage, invocation, output)
            yield from find_absorption(lineage, invocation, output)
        elif output.value.flags & Flag.TAINTED:
            yield from record_taint(lineage, invocation, output)
            yield from find_tie(lineage, invocation, output)
