"""Collects facts that do not change the origin, but that the advice needs."""

from itertools import islice

from torch import nn

from ...._data import ops
from ...._data.record import Event
from ...._measure import Asking
from ...._torch import private
from ...._torch.tensors import REDUCIBLE, local_float
from ..invocation import Invocation, Operand
from .lineage import Labels, Lineage

_PARAMETERS_SHOWN = 2


def with_parameters(lineage: Lineage, invocation: Invocation, event: Event) -> Asking[Event]:
    """Adds the parameters of the op's module to the event, unless they have been written since."""
    module = lineage.context.index.modules.get(event.site.module) if event.site.module is not None else None
    if module is None or invocation.phase == "optimizer":
        return event
    weights = {}
    for name, weight in islice(module.named_parameters(recurse=False), _PARAMETERS_SHOWN):
        tensor = local_float(weight)
        value = None if tensor is None else lineage.table.known(tensor)
        if tensor is not None and value is not None and (value.writer is None or value.writer.order <= event.order):
            weights[name] = Operand(tensor, value)
    yield from lineage.read(weights.values())
    known = ((name, operand.known()) for name, operand in weights.items())
    return event._replace(parameters=tuple((name, seen.freeze()) for name, seen in known if seen and seen.size))


def describe_weight(lineage: Lineage, operand: Operand, event: Event) -> Asking[Event]:
    """Adds details to an event that may be a parameter which was non-finite before the step."""
    label = event.source
    owner = lineage.context.index.modules.get(label.module) if label and label.module is not None else None
    if label is None or label.role != "parameter" or owner is None:
        return event
    weight = private.parameters_of(owner).get(label.name or "")
    event = event._replace(is_frozen=weight is not None and not weight.requires_grad)
    is_a_table = isinstance(owner, (nn.Embedding, nn.EmbeddingBag)) and type(weight) is nn.Parameter
    if weight is None or not is_a_table or weight.dim() != 2 or weight.dtype not in REDUCIBLE or not weight.numel():
        return event
    is_finite = yield [weight.amin(1).isfinite() & weight.amax(1).isfinite()]
    tokens = tuple(token for token, flag in enumerate(is_finite) if not flag)
    return event._replace(bad_tokens=tokens) if len(tokens) < len(is_finite) else event


def with_ignored_labels(lineage: Lineage, invocation: Invocation, event: Event) -> Asking[Event]:
    """Adds the `ignore_index` if all labels are ignored. The loss itself takes the mean, or a division of its sum."""
    evidence = event.nan_evidence
    if evidence is None or evidence.cause != "empty_reduction":
        return event
    labels = lineage.last_labels
    if event.base in ops.PICKS_TARGET:
        labels = Labels.of(invocation)
    elif labels is None or event.base not in ops.DIVISIONS or invocation.inputs[0].value.flow != labels.flow:
        return event
    if labels is None or (target := labels.target.get()) is None or not target.numel():
        return event
    (are_all_ignored,) = yield [(target == labels.ignore_index).all()]
    return (
        event._replace(nan_evidence=evidence._replace(ignore_index=labels.ignore_index)) if are_all_ignored else event
    )
