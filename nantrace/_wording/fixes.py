"""What `find_fix` prints: lines to paste."""

from .._data.findings import MAX_RERUNS, MAX_SCALE, Findings, Proof
from .._data.formats import power, printable
from .verdict import describe


def describe_no_fix(last: Findings, reruns: int | None) -> str:
    """With no `reruns`, it was the rerun in fp32 that failed."""
    opening = "It also fails in fp32, so no precision or loss scale cures it."
    if reruns:
        opening = f"It is finite in fp32, but {reruns} reruns found no set of modules that cures it."
    diagnosis = describe(last)
    return "\n  ".join(map(printable, filter(None, (opening, diagnosis.headline, dict(diagnosis.verdict).get("fix")))))


def describe_fix(proof: Proof, scaler_device: str | None) -> str:
    modules, scale, current = proof.modules, proof.scale, proof.current_scale
    changes = bool(modules) or (scale is not None and scale < (current or 1.0))
    opening = "A fix, verified by a rerun" if changes else "Nothing to fix: the step is finite as it is"
    lines = [f"# {opening}. Loss {proof.loss:.5g}, against {proof.fp32_loss:.5g} in fp32 ({proof.reruns} reruns)."]
    if proof.reruns >= MAX_RERUNS:
        lines.append("# The search stopped at its limit, so fewer modules may be enough.")
    if len(modules) == 1:
        lines.append(f"nantrace.keep_fp32(model, {modules!r})")
    elif modules:
        lines += ["nantrace.keep_fp32(model, [", *(f"    {name!r}," for name in modules), "])"]
    if scale is not None:
        now = f"; it is {power(current)} now" if current else ""
        lines.append(f"# The largest safe loss scale is {power(scale)}{' or more' * (scale == MAX_SCALE)}{now}.")
        if scaler_device is None:
            lines.append(f"loss_scale = {power(scale, '**')}  # multiply the loss by it, and divide the gradients")
        else:
            lines.append(f"scaler = torch.amp.GradScaler({scaler_device!r}, init_scale={power(scale, '**')})")
    return "\n".join(map(printable, lines))
