"""Describes the results of the experiments. Only these fixes have been tested."""

import os
import re
from collections.abc import Iterator

from .._data.diagnosis import Fix
from .._data.experiments import Experiments, Guarded, Maker, OperandRange, OtherKernel, Refuted, Repeats, WithoutSamples
from .._data.formats import LONGEST_CODE, format_of, is_library, number, printable
from .._data.verdict import Code, Row, Text, plain, row
from .phrases import listed, sentences

_NAMES = {"attention": "plain attention", "cudnn": "cuDNN turned off", "mkldnn": "mkldnn turned off"}
_SWITCHES = {
    "attention": (
        "from torch.nn.attention import SDPBackend, sdpa_kernel",
        "with sdpa_kernel(SDPBackend.MATH):  # around the forward and backward passes",
        "    ...",
    ),
    "cudnn": ("torch.backends.cudnn.enabled = False",),
    "mkldnn": ("torch.backends.mkldnn.enabled = False",),
}
_REFUTATIONS = {
    "pole": (
        "An eps or a clamp on that line would only hide the bug: in reruns, a smaller eps made the loss or the "
        "gradient larger."
    ),
    "moves": "An eps or a clamp on that line is not a fix: in a rerun, it also changed values that were fine.",
    "loss": "An eps or a clamp on that line is not a fix: in a rerun, it changed a loss that was finite.",
    "fails": "An eps or a clamp on that line is not a fix: a rerun with one failed too.",
    "unwritten": (
        "An eps or a clamp on that operand made a rerun finite, but nantrace could not write it as an edit of the line."
    ),
}


def proven_fix(experiments: Experiments, fails_in_fp32: bool) -> Fix | None:
    """Returns the fix, if one of the experiments made the step finite."""
    guard, kernel = experiments.guard, experiments.kernel
    if isinstance(guard, Guarded):
        return Fix([], None, fails_in_fp32, True, "\n".join(_edited_lines(guard)), edits=guard.edits)
    if kernel is not None and kernel.is_finite:
        return Fix([], None, fails_in_fp32, True, "\n".join(_SWITCHES[kernel.kind]))
    return None


def _edited_lines(guard: Guarded) -> Iterator[str]:
    for edit in guard.edits:
        yield printable(f"# {os.path.basename(edit.file)}:{edit.line}")
        yield printable(edit.new)


def rows_of(experiments: Experiments, fix: Fix | None) -> Iterator[Row]:
    """Yields the rows about the experiments. `fix` is the result of `proven_fix`."""
    guard, kernel = experiments.guard, experiments.kernel
    if experiments.samples is not None:
        yield row("tried", _without_samples(experiments.samples))
    if isinstance(guard, Refuted):
        yield row("tried", _refutation(guard))
        if guard.maker is not None and guard.why != "unwritten":
            yield row("source", _source(guard.maker))
    if kernel is not None and not kernel.is_finite:
        yield row(
            "tried", f"The step also fails with {_NAMES[kernel.kind]}, so the failure is not specific to one kernel."
        )
    if fix is not None:
        yield row("proven", _guard_fix(guard) if isinstance(guard, Guarded) else _faulty_kernel(kernel))
        yield Row("", (), paste=fix._lines)


def as_comments(rows: list[Row]) -> list[str]:
    """Returns the rows as comments and code, for a `Fix` that is printed alone."""
    return [line for each in rows for line in (each.paste or [f"# {printable(plain(each.text))}"])]


def _loss(loss: float | None) -> str:
    return "" if loss is None else f", with a loss of {loss:.5g}"


def _guard_fix(guard: Guarded) -> Text:
    lines = "these lines" if len(guard.edits) > 1 else "this line"
    effect = f"This fix makes the step finite{_loss(guard.loss)}."
    if guard.loss_before is not None:
        same = f"{guard.loss_before:.5g}" == f"{guard.loss or 0.0:.5g}"
        loss = f"stays at {guard.loss_before:.5g}" if same else f"goes from {guard.loss_before:.5g} to {guard.loss:.5g}"
        effect = f"This fix makes the step finite, gradients included. The loss {loss}."
    installed = next((edit.file for edit in guard.edits if is_library(edit.file)), None)
    return sentences(
        effect,
        installed and f"The line is in an installed package, in {_within_packages(installed)}.",
        installed and "An upgrade would undo the edit, so tell its maintainers.",
        f"The step was rerun with {lines}:",
    )


def _within_packages(file: str) -> str:
    return re.split(r"(?:site|dist)-packages[/\\]", file)[-1]


def _faulty_kernel(kernel: OtherKernel | None) -> str:
    assert kernel is not None
    return f"The kernel is at fault: a rerun with {_NAMES[kernel.kind]} was finite{_loss(kernel.loss)}. To switch it:"


def _refutation(guard: Refuted) -> str:
    if guard.why != "outside":
        return _REFUTATIONS[guard.why]
    return f"A clamp on that line would only hide the bug: the argument is {number(guard.amount)} outside the domain."


def _source(maker: Maker) -> Text:
    text = maker.text if len(maker.text) <= LONGEST_CODE else f"{maker.text[:LONGEST_CODE]} ..."
    place = Code(f"{os.path.basename(maker.file)}:{maker.line}  {text}", bare=True)
    return sentences(f"Look at the {maker.op} that made the bad operand, at", place)


def _without_samples(samples: WithoutSamples) -> str:
    is_one = len(samples.rows) == 1
    rerun = f"A rerun without {'row' if is_one else 'rows'} {listed(list(map(str, samples.rows)), 8)}"
    rerun += f", with another row in {'its' if is_one else 'their'} place,"
    if samples.is_finite:
        return (
            f"{rerun} was finite. For this step, it is enough to drop {'that sample' if is_one else 'those samples'}."
        )
    return f"{rerun} still failed. So dropping samples is not enough."


def values_of(operand: OperandRange) -> Row:
    shape = f"[{', '.join(map(str, operand.shape))}]" if operand.shape else "[scalar]"
    span = number(operand.low) + (f" to {number(operand.high)}" if operand.high != operand.low else "")
    return row("values", f"{operand.name} {shape} {span} ({format_of(operand.dtype).short})")


def is_transient(repeats: Repeats) -> bool:
    return repeats.are_alike and (repeats.match_the_step or repeats.failures > 0)


def about_repeats(repeats: Repeats) -> Iterator[Row]:
    """Yields the "why" row of a failure that a replay did not reproduce, and the "fix" row if it is transient."""
    reruns = f"{repeats.reruns + 1} reruns on the same inputs"
    if not repeats.are_alike:
        yield row("why", f"The {reruns} gave different losses, so the step uses state that nantrace cannot see.")
    elif not is_transient(repeats):
        unseen = "The step may use state that nantrace cannot see, or the fault may be transient."
        yield row(
            "why",
            f"All {reruns} were finite and gave the same loss, but the original step had a different loss. {unseen}",
        )
    else:
        seen = f"{repeats.failures} of {reruns} failed" if repeats.failures else f"all {reruns} were finite"
        same = ", with the same loss as the original step" if repeats.match_the_step else ""
        causes = "a race in a kernel, uninitialized memory, faulty hardware, or state that nantrace cannot see"
        yield row("why", f"The fault is transient: {seen}{same}. That can come from {causes}.")
        yield row(
            "fix",
            "Resume from a checkpoint. If the failure happens again, check any custom kernels, and try another device.",
        )
