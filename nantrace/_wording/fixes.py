"""What a `Fix` prints: lines to paste."""

from .._data.comparison import Cure
from .._data.findings import MAX_SCALE, Findings, Proof
from .._data.formats import power, printable
from .._data.verdict import plain
from .advice import advise
from .phrases import keep_fp32_call
from .verdict import describe


def describe_no_fix(last: Findings, reruns: int | None, other_draw: bool) -> str:
    """With no `reruns`, it was the rerun in fp32 that failed."""
    opening = "It also fails in fp32, so no precision or loss scale cures it."
    if reruns:
        opening = f"It is finite in fp32, but {reruns} reruns found no set of modules that cures it."
    if other_draw:
        opening += " That is under other random numbers than the step's own."
    lines = [opening, describe(last).headline]
    if last.culprits and not reruns:
        lines.append(plain(advise(last, last.culprits[0]).fix))
    return "\n  ".join(map(printable, lines))


def describe_fix(proof: Proof, scaler_device: str | None) -> str:
    """`scaler_device` is None for a model with fp16 weights, whose gradients a GradScaler refuses."""
    modules, scale, current = proof.modules, proof.scale, proof.current_scale
    draws = f" under {proof.draws} random draws" if proof.draws else ""
    opening = (
        f"A fix, verified by a rerun{draws}" if proof.changes else f"The forward and backward passes are finite{draws}"
    )
    lines = [f"# {opening}. Loss {proof.loss:.5g}, against {proof.fp32_loss:.5g} in fp32 ({proof.reruns} reruns)."]
    if not proof.changes:
        lines.append("# The optimizer was not run. If the run fails all the same, trace a step with its update.")
        if proof.ran_eagerly:
            lines.append("# Compiled code ran eagerly. If it fails only when compiled, trace it with compiled=True.")
        if scaler_device is None:
            lines.append("# These weights are fp16, where an optimizer's eps and squares vanish: keep them in fp32.")
    if proof.at_limit:
        lines.append("# The search stopped at its limit, so fewer modules may be enough.")
    now = f"; it is {power(current)} now" if current else ""
    or_more = " or more" if scale == MAX_SCALE else ""
    about = f"# The largest safe loss scale is {power(scale or 1)}{or_more}{now}."
    return "\n".join(map(printable, lines + _to_paste(modules, scale, scaler_device, about)))


def describe_cure(cure: Cure, effect: str) -> str:
    lines = [f"# A fix, verified by a rerun. It {effect}."]
    about = "# A loss scale that lifts the small gradients into fp16's range, and leaves room above."
    return "\n".join(map(printable, lines + _to_paste(cure.modules, cure.scale, cure.scaler_device, about)))


def _to_paste(modules: list[str], scale: float | None, scaler_device: str | None, about_scale: str) -> list[str]:
    lines = []
    if modules:
        lines.append("# keep_fp32 is not part of a checkpoint: apply it again when you resume.")
    if len(modules) == 1:
        lines.append(keep_fp32_call(modules))
    elif modules:
        lines += ["nantrace.keep_fp32(model, [", *(f"    {name!r}," for name in modules), "])"]
    if scale is None:
        return lines
    if scaler_device is None:
        use = f"loss_scale = {power(scale, '**')}  # multiply the loss by it, and divide the gradients"
    else:
        use = f"scaler = torch.amp.GradScaler({scaler_device!r}, init_scale={power(scale, '**')})"
    return [*lines, about_scale, use]
