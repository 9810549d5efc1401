"""Finds the code that overwrote a finite tensor without an op, as an extension's kernel does through a pointer.

So the answer is the innermost call that holds every piece of foreign code that ran in between.
"""

from collections.abc import Iterable

from ..._measure import Meter
from ..._torch.containers import tensors_in
from ..._torch.tensors import is_float, span_of
from ..state import Call, Location, Log
from .values import Flag, Value, ValueTable


def overwritten_input(table: ValueTable, meter: Meter, call: Call | None) -> Value | None:
    """Returns an input of the outermost running call that is no longer finite. Bounded ops may have passed it on."""
    if call is None:
        return None
    for each in call.callers():
        for tensor in tensors_in(each.arguments):
            value = table.known(tensor)
            if value is None or value.flags & (Flag.MAY_BE_BAD | Flag.UNKNOWN) or not is_float(tensor):
                continue
            if not meter.defers(tensor) and (reading := meter.take(tensor)).counts:
                value.mark_non_finite(reading, span_of(tensor))
                return value
    return None


def blame(log: Log, since: Location, until: Location | None) -> Location:
    """Returns where the overwrite happened. If `until` is None, it was not found before the step's end."""
    if since.phase == "backward":  # only a hand-written backward can call such a kernel
        calls = {location.call for location in (since, until) if location and location.inner}
        return Location(since.phase, since.order, calls.pop() if len(calls) == 1 else None)
    if since.phase == "optimizer":
        return Location(since.phase, since.order)
    if since.call is None or until is None or until.phase != "forward":
        return Location("forward", since.order, since.call and since.call.callers()[0])
    between = (call for call in log.foreign_calls if since.order < call.scope < until.order)
    return Location("forward", since.order, until.call and _among_those_that_ran(since.call, between, until.call))


def _among_those_that_ran(writer: Call, between: Iterable[Call], finder: Call) -> Call | None:
    if (around := Call.around([writer, finder])) is None:
        return None
    ran = [*writer.callers(), *finder.callers(), *between]
    suspects: list[Call | None] = [call for call in ran if call.foreign and around in call.callers()]
    further_out = (call for call in reversed(around.callers()) if call.foreign)
    return Call.around(suspects) or next(further_out, around)
