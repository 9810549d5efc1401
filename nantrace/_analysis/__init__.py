"""Pure functions of a record: a Record in, Findings out."""

from .._data.diagnosis import Module
from .._data.findings import Culprit, Damage, Findings, Gap
from .._data.record import Record
from .blame import Blame, fed_by
from .graph import build_graph
from .hazards import find_hazards
from .origin import find_culprits
from .risk import judge_layers
from .scale import find_safe_scale

__all__ = ["analyse", "build_graph", "without_read_outs"]


def analyse(record: Record) -> Findings:
    blame = Blame(record)
    culprits = find_culprits(record, blame)
    modules = judge_layers(record, blame, culprits)
    scale = find_safe_scale(record, culprits)
    damage = _damage(record, blame, culprits, modules) if culprits else None
    bystander = analyse(record._replace(raised=False)).origin if record.raised and not culprits else None
    return Findings(
        record, culprits, damage, _gap(record), modules, scale, find_hazards(record, blame, scale), bystander
    )


def without_read_outs(record: Record) -> Record:
    """A validation metric is no part of the training step that it stands beside."""
    return record._replace(sightings=tuple(each for each in record.sightings if each.label.role != "metric"))


def _gap(record: Record) -> Gap | None:
    if record.cut_short or not (record.layers or (record.any_model and record.passes) or record.compiled):
        return "cut short" if record.cut_short else "never ran"
    if record.unseen:
        return "unseen"
    return "eager" if record.eager else None


def _damage(record: Record, blame: Blame, culprits: list[Culprit], modules: tuple[Module, ...]) -> Damage:
    roles = [label.role for label in {sighting.label for sighting, _ in blame.harms}]
    parents = {module.parent for module in modules}
    victims = {m.name for m in modules if m.layer.risk == "downstream" and m.name and m.name not in parents}
    start = next(index for index, event in enumerate(record.events) if event is culprits[0].event)
    reached = [record.events[index] for index in fed_by(record, start)]
    in_forward = (event.site.module for event in reached if event.phase == "forward")
    first = next((module for module in in_forward if module in victims), None)
    return Damage(
        {role: roles.count(role) for role in set(roles)},
        sum(sighting.label.role == "output" and not sighting.label.name for sighting in record.sightings),
        None if any(culprit.origin.module == first for culprit in culprits) else first,
        next((event.left_at for event in reached if event.left_at), None),
        next((event.site for event in reached if event.source is None), None) if culprits[0].event.source else None,
    )
