"""Describes the result of `compare`."""

import dataclasses
import linecache
import os
from collections.abc import Iterator

from .._data import ops
from .._data.comparison import MODULE, WHOLE, Comparison, PrecisionFix, RoundedBuffer, RoundingCause
from .._data.diagnosis import Diagnosis, Fix, Module, Origin
from .._data.findings import AbsorbedOverflow
from .._data.formats import format_of, number, percent, power
from .._data.record import Site
from .._data.verdict import Code, Row, Text, Words, row
from .fixes import describe_precision_fix
from .phrases import counted, keep_fp32_call, listed, module_name, sentences, tensor_name
from .verdict import notes_on, shown_in_the_stack, where_in_the_code
from .warnings import warning_for


def describe_comparison(result: Comparison) -> Diagnosis:
    found, site = result.found, _first_site(result)
    sources = {frame[:2]: linecache.getline(*frame[:2]).strip() for frame in site.stack}
    origin = _origin(result, site)
    headline, rows = _answer(result)
    code = where_in_the_code(sources, origin) if origin else ()
    return Diagnosis(
        status=result.status,
        headline=headline,
        verdict=(*code, *rows, *_further_rows(result), *notes_on(found)),
        dtype=next(iter(result.formats), "float32"),
        origin=origin,
        modules=_graded(result, _blamed(result, origin)),
        flow=found.record.flow,
        warnings=tuple(warning_for(hazard) for hazard in found.hazards if isinstance(hazard, AbsorbedOverflow)),
        max_loss_scale=found.safe_scale.largest if found.safe_scale else None,
        rank=found.record.rank,
        stack_lines=shown_in_the_stack(sources, origin) if origin else (),
        error=result.error,
        fix=_fix(result),
    )


def _answer(result: Comparison) -> tuple[str, list[Row]]:
    """Returns the headline, and the rows that explain it."""
    if result.is_off:
        return _off(result)
    if result.lost:
        return _stuck(result)
    if result.rounded:
        return _rounded(result.rounded, _measured_thing(result))
    return _fine(result) if result.status == "healthy" else _unsure(result)


def _first_site(result: Comparison) -> Site:
    if result.is_off:
        return result.blame.sites[0] if result.blame and result.blame.sites else Site()
    if result.lost:
        return result.lost[0].site or Site()
    return Site()


def _blamed(result: Comparison, origin: Origin | None) -> set[str | None]:
    if result.blame and result.is_off:
        return {site.module for site in result.blame.sites}
    return {origin.module if origin else None}


def _fix(result: Comparison) -> Fix | None:
    if (precision_fix := result.precision_fix) is None:
        return None
    return Fix(
        precision_fix.modules,
        precision_fix.scale,
        fails_in_fp32=False,
        verified=True,
        _text=describe_precision_fix(precision_fix, _effect(result)),
    )


def _fix_row(result: Comparison, remedy: Words) -> Row:
    fix = _fix(result)
    return row("fix", remedy, paste=fix._lines if fix else ())


def _origin(result: Comparison, site: Site) -> Origin | None:
    blame, place = result.blame or RoundingCause("rounding", "forward", [], None, None, False), (site.file, site.line)
    if result.is_off:
        size = blame.values and abs(blame.values.size)
        return Origin(blame.phase, site.module, site.op, blame.cause, None, None, *place, size, stack=site.stack)
    if not result.lost:
        label = result.rounded.label if result.rounded else None
        return None if label is None else Origin("parameter", label.module, None, "rounding", label.name)
    (_, module, name), size = result.lost[0].label, result.lost[0].size
    phase = "forward" if result.lost[0].site else "optimizer"
    return Origin(phase, module, site.op, "lost_update", name, None, *place, size, stack=site.stack)


def _graded(result: Comparison, blamed: set[str | None]) -> tuple[Module, ...]:
    """Sets each layer's risk from its error. A module that owns weights but is never called counts in its parent."""
    called, shares = {module.name for module in result.found.modules}, {each.label.module: each for each in result.lost}

    def nearest(name: str | None) -> str | None:
        while name and name not in called:
            name = name.rpartition(".")[0]
        return name

    origins = set(map(nearest, blamed))

    def graded(module: Module) -> Module:
        error, lost = result.errors.get(module.name), shares.get(module.name)
        if module.name in origins:
            risk = "origin"
        elif lost or (error or 0.0) > MODULE:
            risk = "far_off"
        else:
            risk = "off" if (error or 0.0) > WHOLE else "ok"
        note = lost and f"{percent(lost.share)} of the update of {lost.label.name} is lost."
        return dataclasses.replace(module, layer=dataclasses.replace(module.layer, risk=risk, error=error), note=note)

    return tuple(map(graded, result.found.modules))


def _short(result: Comparison) -> str:
    return " and ".join(format_of(dtype).short for dtype in result.formats) or "half precision"


def _measured_thing(result: Comparison) -> str:
    return "the output" if result.of_outputs else "the gradient"


def _symptom(result: Comparison) -> str:
    symptom = result.symptom
    assert symptom is not None
    if symptom.site is not None:
        return f"{percent(symptom.size)} of the choices of {symptom.site.op} in {_place(symptom.site)} differ from fp32"
    whose = _measured_thing(result) if symptom.kind == "whole" else f"the gradient of {symptom.module or 'the model'}"
    return f"{whose} is {percent(symptom.size)} off"


def _place(site: Site) -> str:
    return f"{site.outsider}, outside the model" if site.outsider and site.module is None else module_name(site.module)


def _op(site: Site) -> str:
    return "a cast" if site.op == "_to_copy" else site.op or "an op"


def _off(result: Comparison) -> tuple[str, list[Row]]:
    blame, short, opening = result.blame, _short(result), f"Imprecise: {_symptom(result)}"
    if blame is None:
        return f"{opening}, and the search for the cause did not finish.", [_measured(result)]
    why = [row("why", _why(blame))] if blame.values else []
    fix = [_measured(result), _fix_row(result, _remedy(result, blame))]
    if not blame.sites and blame.cause != "rounding":
        return f"{opening}, from fp16 {blame.cause} in the {blame.phase} pass", why + fix
    if not blame.sites:
        spread = "No set of up to four ops, and no single line of code, explains the error. Many ops each add a little."
        return f"{opening}, from {short} rounding that is spread over the whole model", [row("why", spread), *fix]
    first, places = blame.sites[0], set(map(_place, blame.sites))
    headline = f"{opening}, from {short} {blame.cause} in {_place(first)} ({_op(first)}, {blame.phase})"
    if len(places) > 1:
        headline += f" and {counted(len(places) - 1, 'other place')}"
    return headline, [*why, *_proof(blame), *fix]


def _proof(blame: RoundingCause) -> Iterator[Row]:
    ops_in: dict[str, list[str]] = {}
    for site in blame.sites:
        ops_in.setdefault(_place(site), []).append(_op(site))
    names = listed([f"{' and '.join(dict.fromkeys(names))} in {place}" for place, names in ops_in.items()])
    yield row("proof", f"With only these ops in fp32, the error is {percent(blame.left or 0.0)}: {names}.")
    lines = list(dict.fromkeys(f"{os.path.basename(site.file)}:{site.line}" for site in blame.sites if site.file))
    if len(lines) > 1:
        yield row("also", f"Precision is also lost at {listed(lines[1:])}.")


def _why(blame: RoundingCause) -> str:
    values = blame.values
    assert values is not None
    limits, what = format_of(values.dtype), "gradients" if blame.phase == "backward" else "results"
    size = f"{'are about' if values.is_typical else 'reach'} {number(values.size)}"
    if blame.cause == "underflow":
        return (
            f"{'On that line' if blame.sites else 'At the worst op'}, {percent(values.faint)} of the {what} are "
            f"very small, around {number(values.low)}, and {percent(values.flushed)} round to 0. "
            f"{limits.short} loses precision below {number(limits.normal)}, "
            f"and its smallest positive value is {number(limits.subnormal)}."
        )
    whose = f"The {what} of {_op(blame.values_of)} on that line" if blame.values_of else f"That line's {what}"
    text = f"{whose} {size}. At that size, {limits.short} values are {_fraction(values.step)} apart"
    text += f", and the {what} differ from each other by about {number(values.spread)}." if values.offset > 1 else "."
    if blame.in_kernel:
        text += f" The kernel also accumulates in {limits.short}, so small terms are lost."
    return text


def _fraction(step: float) -> str:
    return f"1/{1 / step:,.0f}" if 2**-11 < step < 1 else number(step)


def _measured(result: Comparison) -> Row:
    said = result.symptom.kind == "whole" if result.symptom else result.status == "healthy"  # by the headline
    parts = [] if said else [f"{_measured_thing(result).capitalize()} is {percent(result.error)} off."]
    if result.errors:
        worst = max(result.errors, key=result.errors.__getitem__)
        parts.append(f"The worst layer is {worst or 'the model itself'}, at {percent(result.errors[worst])}.")
    if result.losses:
        parts.append("The loss is {:.5g}, against {:.5g} in fp32.".format(*result.losses))
    return row("error", sentences(*parts, "The fp32 run used the same random numbers and discrete choices."))


def _effect(result: Comparison) -> str:
    """Describes the effect of the fix on the symptom."""
    symptom = result.symptom
    if result.precision_fix is None or symptom is None:
        return "makes the update take effect"
    names = {
        "whole": f"{_measured_thing(result)}'s error",
        "module": "that layer's error",
        "flips": "the share of differing choices",
    }
    what = names[symptom.kind]
    return f"brings {what} from {percent(symptom.size)} to {percent(result.precision_fix.left)}"


def _remedy(result: Comparison, blame: RoundingCause) -> Words:
    site, precision_fix = next(iter(blame.sites), None), result.precision_fix
    if precision_fix:
        text = (_fix_in_short(precision_fix), f" {_effect(result)}, verified by a rerun.")
        is_outside_any_module = site is not None and not site.module and not precision_fix.scale
        return (_by_hand(site), " Or: ", text) if site and is_outside_any_module else text
    if site:
        return _by_hand(site)
    if blame.cause != "rounding":
        tried = blame.phase == "backward" and "No loss scale that was tried fixes it."
        return sentences(tried, "Use bf16, which has fp32's range.")
    fp16 = "fp16" if result.of_outputs else "fp16 with a GradScaler"
    finer = f"{fp16}, which is 8 times more precise, or " if "bfloat16" in result.formats else ""
    fares = "performs" if result.of_outputs else "trains"
    return (
        f"The error comes from too many ops to fix one by one. If the model {fares} worse than in fp32, use "
        f"{finer}fp32."
    )


def _fix_in_short(precision_fix: PrecisionFix) -> Words:
    if not precision_fix.modules:
        return f"A loss scale of {power(precision_fix.scale or 1)}"
    if len(precision_fix.modules) > 3:
        return f"Keeping the {len(precision_fix.modules)} modules below in fp32"
    return _keep_calls(precision_fix)


def _keep_calls(precision_fix: PrecisionFix) -> Code:
    return Code("; ".join(keep_fp32_call(names, variable) for variable, names in precision_fix.pasted.items()))


def _by_hand(site: Site) -> Text:
    is_autocast = site.op != "_to_copy" and ops.base_name(site.op or "") in ops.AUTOCAST_NARROW
    care = "with autocast off around it" if is_autocast else "and remove any cast to half precision from it"
    return "Compute that line in fp32: call ", Code(".float()"), f" on its operands, {care}."


def _stuck(result: Comparison) -> tuple[str, list[Row]]:
    lost = result.lost
    first, short = lost[0], format_of(lost[0].dtype).short
    name, role = tensor_name(first.label), first.label.role
    name = f"the optimizer's {name}" if role == "state" else name
    if first.is_miscomputed:
        headline = (
            f"Imprecise: the update of {name} is {percent(first.share)} off, because an intermediate value is rounded"
        )
        why = "The buffer itself is precise enough. But a count or a sum that goes into it is held in half precision."
        return headline, [row("why", why), _fix_row(result, "Compute that update in fp32, with autocast off.")]
    headline = f"Imprecise: {percent(first.share)} of the update of {name} is lost, because it is stored in {short}"
    why = (
        f"Its values are about {number(first.size)}. At that size, {short} values are {_fraction(first.step)} apart. "
        f"The update is about {number(first.move)}, so the result rounds back to the old value."
    )
    if first.overshoot:
        why += f" So the weights move {number(first.overshoot)} times as far as in fp32."
    remedies = {
        "parameter": "Keep these weights in fp32, and use autocast for speed. Or use an optimizer that has fp32 master "
        "weights, Kahan summation or stochastic rounding.",
        "state": "Keep the weights in fp32 and use autocast, so that the optimizer's state is fp32 too.",
        "buffer": "Store this tensor in fp32, and cast only the copy that is used.",
    }
    remedy = remedies["buffer" if first.site else role]
    others = [tensor_name(each.label) for each in lost[1:]]
    more = [row("also", f"The same happens to {listed(others)}.")] if others else []
    return headline, [row("why", why), *more, _fix_row(result, remedy)]


def _rounded(buffer: RoundedBuffer, measured: str) -> tuple[str, list[Row]]:
    name, short = tensor_name(buffer.label), format_of(buffer.dtype).short
    which = name if buffer.is_alone else f"{name}, like other buffers,"
    why = f"If it was rounded to {short}, for example by a cast of the whole model, that changes {measured} by about "
    why += (
        f"{percent(buffer.effect)}. The original values are lost, so nantrace estimated this by adding a typical "
        "rounding error."
    )
    fix = "Keep that buffer in fp32: build the model in its dtype instead of casting it, or compute the buffer again "
    fix += "in fp32 after the cast. Casting the rounded values to fp32 does not restore them."
    return f"Imprecise: {which} is stored in {short}, and needs more precision", [
        row("why", why),
        row("fix", fix),
    ]


def _unsure(result: Comparison) -> tuple[str, list[Row]]:
    if near := result.convergence:
        why = (
            f"With slightly different weights, the true gradient is {number(near.growth)} times as large, and "
            f"{percent(near.error)} off. Near convergence the gradient is so small that any rounding looks large "
            "beside it."
        )
        advice = "Compare another step: on a batch that the model has not fitted, or from an earlier checkpoint."
        headline = (
            f"Incomplete: this step gives no clear answer. Here {_symptom(result)}, but the true gradient is nearly 0."
        )
        return headline, [row("why", why), row("next", advice)]
    if result.unexplained:
        why = (
            "Adding the same rounding to the fp32 run does not reproduce the difference, so the comparison itself may "
            "cause it: "
        )
        why += "a kernel may be random, or work in ways that cannot be repeated in fp32."
        return f"Incomplete: {_symptom(result)}, but rounding does not explain it.", [
            row("why", why),
            _measured(result),
        ]
    if result.error is None:
        return "Incomplete: the step is finite, but could not be compared with fp32.", []
    if result.found.gap == "eager" and not result.gaps:
        return "Incomplete: no precision problem was found in eager mode, but the compiled code was not compared.", [
            _measured(result)
        ]
    return "Incomplete: no precision problem was found, but only part of the step was compared.", [_measured(result)]


def _fine(result: Comparison) -> tuple[str, list[Row]]:
    if not result.formats:
        hint = "If the run is meant to use autocast, autocast was off in this step, or was enabled for another device."
        return "Healthy: nothing in this step is computed in half precision.", [row("note", hint)]
    headline = (
        f"Healthy: in {_short(result)} {_measured_thing(result)} is within {percent(result.error)} of the fp32 result."
    )
    return headline, [_measured(result)]


def _further_rows(result: Comparison) -> Iterator[Row]:
    if result.lost and result.is_off:
        names = listed([tensor_name(each.label) for each in result.lost])
        yield row("also", f"Most of the update is lost in {counted(len(result.lost), 'place')}: {names}.")
    elif result.lost and result.precision_fix:
        yield row("proof", "With ", _keep_calls(result.precision_fix), " the update takes effect, verified by a rerun.")
    if result.rounded and (result.is_off or result.lost):
        moved = _measured_thing(result)
        name, effect = tensor_name(result.rounded.label), percent(result.rounded.effect)
        yield row(
            "also",
            f"If {name} was rounded by a cast, that changes {moved} by about {effect}. Keep it in fp32.",
        )
    if result.untried_update:
        yield row(
            "note",
            "The weights are in half precision. Pass ",
            Code("optimizer="),
            " to see whether the updates change them.",
        )
    if result.dropped_dropout:
        yield row(
            "note", "Dropout inside a fused kernel was turned off in both runs, because they cannot share its mask."
        )
    if result.gaps:
        yield row("unseen", f"{listed(result.gaps, 2)}.")
