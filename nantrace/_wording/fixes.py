"""Writes what a `Fix` prints: lines to paste."""

import dataclasses
from collections.abc import Iterator

from .._data.comparison import WHOLE, PrecisionFix
from .._data.diagnosis import Fix, Onset
from .._data.experiments import Experiments
from .._data.findings import MAX_SCALE, NoFix, Proof, Unproven
from .._data.formats import percent, power, printable
from .._data.verdict import Row, plain
from .advice import advise
from .experiments import as_comments, proven_fix, rows_of
from .onset import is_runaway
from .phrases import UNTRIED, counted, keep_fp32_call
from .verdict import describe

Pasted = dict[str, list[str]]  # the names to give to `keep_fp32`, by the variable that holds their model

_ONLY_MORE_RANGE = "# This only gives more range to values that keep growing. It does not fix the cause of the growth."
_LEARNS_FROM_IT = "# With this fix, the model also trains on this batch. If it is bad data, remove it instead."


def describe_search(result: Proof | NoFix, tried: Experiments | None = None) -> Fix:
    if isinstance(result, NoFix):
        tried = tried or Experiments()
        proven = proven_fix(tried, result.fails_in_fp32)
        rows = list(rows_of(tried, proven))
        if proven is not None:
            return dataclasses.replace(proven, _text="\n".join(as_comments(rows)))
        return Fix([], None, result.fails_in_fp32, False, _describe_no_fix(result, rows))
    # With fp16 weights, finite passes are no promise that the update will be finite.
    verified = result.changes or result.scaler_device is not None or result.loss is None
    lines = _describe_proof(result, {"model": result.modules})
    return Fix(result.modules, result.scale, False, verified, _joined(lines))


def describe_search_in_a_run(result: Proof | NoFix | Unproven, pasted: Pasted, onset: Onset | None) -> Fix:
    """Describes a run's search for a fix. The text is printed under a verdict, so it does not repeat that."""
    if isinstance(result, NoFix):
        return Fix([], None, result.fails_in_fp32, False, _why_no_fix(result))
    if isinstance(result, Unproven):
        opening = f"The search for a fix {result.reason}, after {counted(result.reruns, 'rerun')}."
        lines = [f"# {opening} This is its partial result.", *keep_lines(pasted)] if result.modules else [opening]
        return Fix(result.modules, None, False, False, _joined(lines))
    if result.scale is not None and result.scale >= (result.current_scale or 1.0):
        lines = _describe_proof(result._replace(scale=None), pasted)  # the run's own scale will do
    else:
        lines = _describe_proof(result, pasted)
    if is_runaway(onset):
        lines.insert(1, _ONLY_MORE_RANGE)
    elif onset is not None and onset.cause == "bad_batch":
        lines.insert(1, _LEARNS_FROM_IT)
    return Fix(result.modules, result.scale, False, True, _joined(lines))


def _joined(lines: list[str]) -> str:
    return "\n".join(map(printable, lines))


def _why_no_fix(result: NoFix) -> str:
    if result.fails_in_fp32:
        text = "The step fails in fp32, so no precision or loss scale fixes it."
    else:
        text = f"The step is finite in fp32, but {result.reruns} reruns found no set of modules that fixes it."
    return f"{text} The reruns used different random numbers from the original step." if result.other_draw else text


def _describe_no_fix(result: NoFix, tried: list[Row]) -> str:
    last = result.last
    lines = [_why_no_fix(result), describe(last).headline]
    lines += [plain(each.text) for each in tried]
    if last.culprits and result.fails_in_fp32 and not tried:
        lines.append(f"{UNTRIED} {plain(advise(last, last.culprits[0]).fix)}")
    return "\n  ".join(map(printable, lines))


def against_fp32(proof: Proof) -> str:
    """Describes how the fixed step compares with fp32."""
    if proof.loss is not None and proof.fp32_loss is not None:
        return f"Loss {proof.loss:.5g}, against {proof.fp32_loss:.5g} in fp32"
    if proof.same_choices is False:
        return "The outputs are finite, but differ from fp32"
    if proof.output_error is not None:
        return f"The outputs differ from fp32 by {percent(proof.output_error)}"
    return "The outputs match fp32" if proof.same_choices else "The outputs are finite"


def _when_nothing_changes(proof: Proof) -> Iterator[str]:
    if proof.loss is not None:
        yield "# The optimizer was not run. If the run still fails, trace a step with its update."
    if proof.ran_eagerly:
        yield "# Compiled code ran eagerly. If it fails only when compiled, trace it with compiled=True."
    if proof.scaler_device is None and proof.loss is not None:
        yield "# These weights are fp16, where an optimizer's eps and squared gradients underflow. Keep them in fp32."


def _describe_proof(proof: Proof, pasted: Pasted) -> list[str]:
    scale, current = proof.scale, proof.current_scale
    if proof.changes:
        opening = "A fix, verified by a rerun"
    elif proof.loss is None:
        opening = "The forward pass is finite"
    else:
        opening = "The forward and backward passes are finite"
    if proof.draws:
        opening += f" with {proof.draws} sets of random numbers"
    lines = [f"# {opening}. {against_fp32(proof)} ({proof.reruns} reruns)."]
    if not proof.changes:
        lines += _when_nothing_changes(proof)
    if proof.same_choices is False or (proof.output_error or 0.0) > WHOLE:
        lines.append("# nantrace.compare shows whether rounding causes the difference, and where.")
    if proof.at_limit:
        lines.append("# The search stopped at its limit, so fewer modules may be enough.")
    now = f"; it is {power(current)} now" if current else ""
    or_more = " or more" if scale == MAX_SCALE else ""
    about = f"# The largest safe loss scale is {power(scale or 1)}{or_more}{now}."
    return lines + _to_paste(pasted, scale, proof.scaler_device, about)


def describe_precision_fix(precision_fix: PrecisionFix, effect: str) -> str:
    lines = [f"# A fix, verified by a rerun. It {effect}."]
    about = "# This loss scale brings the small gradients into fp16's range, with a margin against overflow."
    return _joined(lines + _to_paste(precision_fix.pasted, precision_fix.scale, precision_fix.scaler_device, about))


def keep_lines(pasted: Pasted) -> Iterator[str]:
    if any(pasted.values()):
        yield "import nantrace"
    for variable, names in pasted.items():
        if len(names) == 1:
            yield keep_fp32_call(names, variable)
        elif names:
            yield f"nantrace.keep_fp32({variable}, ["
            yield from (f"    {name!r}," for name in names)
            yield "])"


def _to_paste(pasted: Pasted, scale: float | None, scaler_device: str | None, about_scale: str) -> list[str]:
    lines = list(keep_lines(pasted))
    if lines:
        lines.insert(0, "# keep_fp32 is not part of a checkpoint: apply it again when you resume.")
    if scale is None:
        return lines
    if scaler_device is None:
        use = f"loss_scale = {power(scale, '**')}  # multiply the loss by it, and divide the gradients"
    else:
        use = f"scaler = torch.amp.GradScaler({scaler_device!r}, init_scale={power(scale, '**')})"
    return [*lines, about_scale, use]
