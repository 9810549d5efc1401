"""Things that are wrong although the step may be finite: few, true, and one for each root cause."""

from __future__ import annotations

from collections.abc import Iterator

from .._diagnosis import StepWarning
from .._formats import format_of, number, power
from .._record import POS, Event, Record, Site
from .blame import Blame
from .cause import find_cause
from .graph import descendants
from .scale import SafeScale, scale_used
from .underflow import find_underflow
from .words import listed, module_name, tensor_name


def find_warnings(record: Record, blame: Blame, scale: SafeScale | None) -> tuple[StepWarning, ...]:
    failed = any(harm.label.role in ("loss", "gradient") for harm, _ in blame.harms)
    return (
        *_absorbed(record, blame),
        *find_underflow(record, scale, failed),
        *_poisoned(record, blame),
        *_loop(record),
    )


def _absorbed(record: Record, blame: Blame) -> Iterator[StepWarning]:
    roots: list[tuple[Event, float | None, Site, set[int], list[str]]] = []
    seen = {suspect.event for _, suspects in blame.harms for suspect in suspects}
    for absorption in record.absorptions:
        for suspect in sorted(blame.suspects((absorption.event,))):
            cause, magnitude = find_cause(suspect, blame)
            if cause != "overflow" or suspect.event in seen:
                continue
            seen.add(suspect.event)
            event = record.events[suspect.event]
            # Once a value is wrong, what overflows after it may do so only for that reason.
            root = next((r for r in roots if event.flow in r[3] or event.site.module == r[0].site.module), None)
            if root is None:
                roots.append((event, magnitude, absorption.site, descendants(record.flow, absorption.flow), []))
            elif (name := module_name(event.site.module)) not in (*root[4], root[0].site.module):
                root[4].append(name)
    for event, magnitude, absorber, _, later in roots:
        needed = f"reached {number(magnitude)} and " if magnitude else ""
        yield StepWarning(
            "absorbed_overflow",
            event.site.module,
            f"{event.site.op} in {module_name(event.site.module)} {needed}overflowed "
            f"{format_of(event.stats.dtype).short}; {absorber.op} in {module_name(absorber.module)} hid that, so the "
            f"result is finite but wrong.{f' So did {listed(later, 1)} after it.' if later else ''} "
            "Keep it in fp32: nantrace.find_fix lists the modules.",
        )


def _poisoned(record: Record, blame: Blame) -> Iterator[StepWarning]:
    left = [
        sighting.label
        for sighting in record.sightings
        if sighting.final
        and sighting.label.role in ("buffer", "state")
        # A stored -inf is a mask, and so is +inf among zeros; a lone +inf is an observer that has seen nothing yet.
        and any(
            not suspect.doubt or (suspect.kind == POS and sighting.stats.size > 1 and sighting.stats.high != 0)
            for suspect in blame.suspects(sighting.events)
        )
    ]
    for role, noun, remedy in (
        (
            "buffer",
            "Buffers",
            "Skipping the step does not undo this, and eval mode will use them: restore or reset them.",
        ),
        ("state", "Optimizer state", "It spoils later updates: restore it from a checkpoint, or clear it."),
    ):
        labels = list(dict.fromkeys(label for label in left if label.role == role))
        if labels:
            names = listed([tensor_name(label) for label in labels], 2)
            yield StepWarning("poisoned_state", labels[0].module, f"{noun} left non-finite: {names}. {remedy}")


def _loop(record: Record) -> Iterator[StepWarning]:
    scale = scale_used(record)
    if any(each.in_autocast for each in record.passes):
        yield StepWarning(
            "loop",
            None,
            "backward was called inside autocast, which can put fp32 gradient ops in low precision. "
            "End the autocast block after the loss.",
        )
    threshold = record.clipped_while_scaled
    # A threshold of the scale's own order was multiplied by it on purpose.
    if threshold is not None and scale is not None and threshold < min(2 * scale**0.5, scale) and scale > 1:
        yield StepWarning(
            "loop",
            None,
            f"Gradients were clipped while still scaled by {power(scale)}, so the threshold was that much too tight. "
            "Call scaler.unscale_(optimizer), or divide by the scale, before clipping.",
        )
    if scale is None and any(each.fits for each in record.passes):
        yield StepWarning(
            "loop",
            None,
            "Gradients are fp16 with no loss scaler, so small ones round to zero. "
            "Use torch.amp.GradScaler with fp32 weights and autocast, or use bfloat16.",
        )
    if (label := record.reused_gradient) is not None:
        yield StepWarning(
            "loop",
            label.module,
            f"An optimizer step applied gradients left over from the previous step ({tensor_name(label)}). "
            "Call zero_grad() between steps.",
        )
