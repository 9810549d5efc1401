"""Examines a window of ops. The checks of a round run side by side on all of them, and share their fetches."""

from ...._measure import Asking, Task, answer_all
from ..invocation import Invocation
from ..values import Flag
from .absorption import find_absorption
from .lineage import Lineage
from .non_finite import explain
from .ranges import note_operand_peaks, note_ranges
from .underflow import find_underflow, inherit_underflow, may_underflow


def examine(lineage: Lineage, invocations: list[Invocation]) -> None:
    context, tasks = lineage.context, []
    for invocation in invocations:
        note_ranges(lineage, invocation)
        inherit_underflow(invocation)
        if invocation.incoming & Flag.LARGE:
            tasks.append(Task(note_operand_peaks(lineage, invocation)))
        tasks += [Task(find_underflow(invocation, o)) for o in invocation.outputs if may_underflow(invocation, o)]
    answer_all(tasks, context.meter, context.guard)
    for invocation in invocations[1:] if tasks else ():
        inherit_underflow(invocation)

    tasks = []
    for invocation in invocations:
        written = [output.value for output in invocation.outputs] + [value for value, _ in invocation.handovers]
        if invocation.incoming & Flag.DIRTY or any(value.flags & Flag.DIRTY for value in written):
            tasks.append(Task(_follow_the_dirt(lineage, invocation, tasks, len(tasks))))
            for value in written:
                value.examination = tasks[-1]
    answer_all(tasks, context.meter, context.guard)


def _follow_the_dirt(lineage: Lineage, invocation: Invocation, tasks: list[Task], mine: int) -> Asking[None]:
    """An op's events link to its operands', so it waits for the ops that wrote them."""
    sources = [operand.value for operand in (*invocation.inputs, *(target for target, _ in invocation.targets))]
    for value in sources + [value for _, sent in invocation.handovers for value in sent]:
        if value.flags & Flag.DIRTY and not value.dirt and value.examination is not tasks[mine]:
            # What no op wrote may have come back from Python, from any earlier op.
            yield from (task for task in ([value.examination] if value.examination else tasks[:mine]) if not task.done)
    for value, sent in invocation.handovers:
        value.dirt = tuple((event, None) for other in sent for event, _ in other.dirt)
    for output in invocation.outputs:
        if output.floating:
            yield from explain(lineage, invocation, output)
            yield from find_absorption(lineage, invocation, output)
