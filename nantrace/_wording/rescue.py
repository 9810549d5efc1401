"""What is said of a rescue: each action as it is taken, and all of them at the end."""

from .._data.formats import power, printable
from .._data.verdict import Row, row
from .fixes import Pasted, keep_lines
from .phrases import counted, listed, module_name


def applied(modules: list[str], scale: float | None) -> Row:
    names = listed([module_name(module) for module in modules])
    verb = "runs" if len(modules) == 1 else "run"
    text = f"From now on {names} {verb} in fp32"
    if scale is not None:
        text += f", and the loss scale starts again from {power(scale)}"
    return row("rescue", f"{text}.")


def dropped() -> Row:
    return row("rescue", "This step was dropped, with the buffers put back, and the run goes on.")


def gave_up(in_a_row: int) -> Row:
    return row("rescue", f"{in_a_row} steps in a row have failed, and no fix for them was proven. The run ends here.")


def too_late() -> Row:
    return row("rescue", "None is possible: the update has been made, and the sound weights are gone.")


def not_ours() -> Row:
    return row("rescue", "None is possible under DeepSpeed, whose engine holds the gradients.")


def summary(pasted: Pasted, steps: list[int], count: int) -> str:
    """`steps` are the first of the `count` that were dropped."""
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
