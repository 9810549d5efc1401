"""Writes the advice for an inf or NaN that cannot be traced to a torch op."""

from .._data.findings import Culprit, Findings
from .._data.kinds import NAN
from .._data.record import Event
from .._data.verdict import Code
from .phrases import ASK_FIND_FIX, Advice, bad_among_all, kernel_name, listed, module_name, sentences


def already_non_finite(found: Findings, culprit: Culprit) -> Advice:
    event = culprit.event
    stats, role = event.stats, event.source.role if event.source else "input"
    name = culprit.origin.tensor or "A tensor from outside the step"
    held = f"{name} held {bad_among_all(stats)}"
    if role == "gradient":
        return Advice(
            f"{held} before this step began. Backward adds to .grad, so one old overflow looks like a new one at "
            "every step and every loss scale, even 1.",
            (
                "Call ",
                Code("model.zero_grad()"),
                " before each backward pass, after skipped steps too. ",
                Code("optimizer.zero_grad()"),
                " clears only the optimizer's own tensors. If those are master copies, the model keeps its gradients.",
            ),
        )
    if role in ("parameter", "buffer", "state"):
        return _in_a_stored_tensor(found, event, role, f"{held} before this step began.")
    if role == "python" and stats.size == 1:  # one number, which may have filled many places
        held = f"{name} was given {'a NaN' if stats.nans else 'an inf'} from Python"
    fix = ("Fix the data: drop the sample, or replace the values (", Code("torch.nan_to_num"), ").")
    return Advice(f"{held} before any op used it.", fix)


def _in_a_stored_tensor(found: Findings, event: Event, role: str, why: str) -> Advice:
    stats, tokens = event.stats, event.bad_tokens
    if tokens:
        ids = listed(list(map(str, tokens)), 8)
        why += f" They are in the {'row of token id' if len(tokens) == 1 else 'rows of token ids'} {ids}."
    if role == "buffer" and not stats.nans and stats.low is None:
        return Advice(
            f"{why} All its values are infinite, like the starting value of a running minimum or maximum.",
            "If it has never been updated, calibrate it on data that reaches this module. Otherwise, restore it.",
        )
    if event.is_frozen:
        remedy = "Initialize those rows" if tokens else "Load it again from a checkpoint in which it is finite"
        return Advice(f"{why} It is frozen, so no update did that.", f"{remedy}, and check any cast of it.")
    fix = sentences(
        "Go back to a checkpoint in which it is finite.",
        bool(tokens) and "If those tokens are new, initialize their rows.",
    )
    is_training = bool(found.record.passes)
    further = ("If training corrupts it, ", Code("nantrace run"), " names the step.")
    return Advice(why, fix, further if is_training else "")


def hyperparameter(found: Findings, culprit: Culprit) -> Advice:
    if (source := culprit.event.source) is not None:
        return bad_setting(f"{source.name}, a tensor")
    return bad_setting(culprit.evidence.name if culprit.evidence else None)


def bad_setting(setting: str | None) -> Advice:
    return Advice(
        f"One of the optimizer's own settings is not finite: {setting}.",
        "Fix the schedule or the code that sets it, and restore the weights.",
    )


def outside_torch(found: Findings, culprit: Culprit) -> Advice:
    return Advice(
        "No torch op made it. It came in on this line, from Python or NumPy.",
        (
            "Find where that value is computed: look for a mean of an empty list, a division by zero, missing data or "
            "a NaN constant. ",
            Code("numpy.seterr(all='raise')"),
            " stops where NumPy makes one.",
        ),
    )


def other_rank(found: Findings, culprit: Culprit) -> Advice:
    return Advice(
        "This rank's own values were finite; the inf/NaN arrived through a collective.",
        (
            "Save every rank's report as JSON in one folder, and run ",
            Code("nantrace show FOLDER"),
            " to find the rank.",
        ),
    )


def unknown(found: Findings, culprit: Culprit) -> Advice:
    event = culprit.event
    if culprit.rivals:
        return _one_of_several(culprit)
    if not found.record.ops:
        why = "Only module boundaries were measured, so the op and the cause are unknown."
        return Advice(why, "Trace it with ops=True.")
    if event.opaque:
        return _made_by_a_kernel(event)
    if event.between is not None:
        return _overwritten(culprit, event.between)
    if event.is_uninitialised:
        return Advice(
            f"It was in memory that {event.site.op} allocated on this line, in places that no torch op had written.",
            "Allocate it with zeros: a mask does not clear a NaN. If an extension's kernel fills it, look there.",
        )
    if event.source is not None:
        why = "No traced op wrote it. It came from a kernel that bypasses PyTorch's dispatcher, or from another thread."
        return Advice(why, "Check what each extension that is called there writes.", ASK_FIND_FIX)
    if event.made & culprit.kind:
        what = "it from finite operands"
    else:
        what = "a NaN" if culprit.kind == NAN else "it"
    reason = sentences(
        f"{kernel_name(culprit)} made {what}, for an unknown reason.",
        bool(culprit.evidence and culprit.evidence.wider == "finite") and "It is finite in a wider dtype.",
    )
    return Advice(reason, "Look at that op's operands.", ASK_FIND_FIX)


def _one_of_several(culprit: Culprit) -> Advice:
    places = [f"{site.op or 'the data'} in {module_name(site.module)}" for site in culprit.rivals]
    return Advice(
        f"It came from one of these: {listed(places, 4)}. Their values were combined in one tensor, where nantrace "
        "could not tell them apart, and a later op dropped some of them.",
        "Trace a smaller batch, or change the code so that it does not make the harmless inf or NaN values.",
    )


def _made_by_a_kernel(event: Event) -> Advice:
    if event.opaque == "triton":
        return Advice(
            f"The Triton kernel {event.kernel} made it, from operands that did not contain it.",
            (
                "Look in that kernel for a division, root, log or exp of such values, for a store that does not fit "
                "the output's dtype, and for a masked load without ",
                Code("other="),
                " or a part of the output that is never stored.",
            ),
        )
    return Advice(
        "A fused kernel made it, from operands that did not contain it. nantrace cannot see which of the fused ops "
        "made it.",
        (
            "Trace the step eagerly. If the step fails there too, the report names the op and the cause. If the step "
            "is finite, keep these lines out of the compiler: move them to a function under ",
            Code("@torch.compiler.disable"),
            ".",
        ),
    )


def _overwritten(culprit: Culprit, between: tuple[str | None, ...]) -> Advice:
    why = "Finite values were overwritten by a kernel that bypasses PyTorch's dispatcher, such as an extension's."
    if culprit.origin.phase == "parameter":
        return Advice(
            f"{why} NumPy or another thread can do the same.",
            "Look for the code that holds this tensor or shares its memory, and writes to it in place.",
        )
    if culprit.origin.phase == "forward" and set(between) - {culprit.origin.module}:
        found_in = f", and was found overwritten in {module_name(between[1])}" if len(between) > 1 else ""
        why += f" The tensor came from {module_name(between[0])}{found_in}."
    if op := culprit.event.or_made_by:
        why += f" It is also possible that the kernel overwrote the input of {op}, and that op made it."
    return Advice(why, "Check what each extension that is called there writes in place.", ASK_FIND_FIX)
