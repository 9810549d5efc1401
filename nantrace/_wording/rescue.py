"""Describes a rescue: each action as it is taken, and all of them at the end."""

from .._data.formats import power, printable
from .._data.incident import FixApplied, GaveUp, RescueAction, Rescued
from .._data.verdict import Row, row
from .fixes import Pasted, keep_lines
from .phrases import counted, listed, module_name

_SAID = {
    Rescued.DROPPED: "nantrace dropped this step and restored the buffers. The run continues.",
    Rescued.UNDONE: "The update corrupted the weights. nantrace restored them, and the run continues.",
    Rescued.TOO_LATE: "Cannot rescue this run: inf or NaN has already been written into the weights.",
    Rescued.NOT_UNANIMOUS: "Cannot rescue this run: not every rank could be reached, so their weights would differ.",
    Rescued.NOT_UNDER_DEEPSPEED: "Cannot rescue a run under DeepSpeed, whose engine holds the gradients.",
}


def describe_action(action: RescueAction) -> Row:
    if isinstance(action, FixApplied):
        return row("rescue", _applied(action))
    if isinstance(action, GaveUp):
        return row("rescue", f"{action.in_a_row} steps in a row have failed, and no fix worked. The run ends here.")
    return row("rescue", _SAID[action])


def has_gone_on(actions: list[RescueAction]) -> bool:
    """Returns whether the rescue's last action lets the run continue."""
    return bool(actions) and (isinstance(actions[-1], FixApplied) or actions[-1] in (Rescued.DROPPED, Rescued.UNDONE))


def _applied(fix: FixApplied) -> str:
    names = listed([module_name(module) for module in fix.modules])
    text = f"From now on {names} {'runs' if len(fix.modules) == 1 else 'run'} in fp32"
    if fix.scale is not None:
        text += f", and the loss scale starts again from {power(fix.scale)}"
    return f"{text}."


def summary(pasted: Pasted, steps: list[int], count: int) -> str:
    """Summarizes a rescue. `steps` are the first of the `count` steps that were dropped."""
    parts = []
    if modules := sum(map(len, pasted.values())):
        parts.append(f"kept {counted(modules, 'module')} in fp32")
    if count:
        which = ", ".join(map(str, steps))
        if count > len(steps):
            which += f" and {count - len(steps):,} more"
        parts.append(f"dropped {counted(count, 'step')} ({which})")
    text = f"The rescue {' and '.join(parts)}."
    if not modules:
        return text
    lines = [f"{text} To make that permanent, add this after the line that builds the model:"]
    lines += [f"    {line}" for line in keep_lines(pasted)]
    return "\n".join(map(printable, lines))


def missing_after_a_resume(pasted: Pasted) -> str:
    lines = [
        "A rescue in an earlier job kept modules in fp32, but this job does not. Add this after the line that builds "
        "the model:"
    ]
    return "\n".join(map(printable, [*lines, *(f"    {line}" for line in keep_lines(pasted))]))
