"""Pure functions of a record: a Record in, Findings out."""

from .._data.diagnosis import Module
from .._data.findings import Culprit, Damage, Findings, Gap
from .._data.record import Record
from .blame import Blame
from .graph import build_graph
from .hazards import find_hazards
from .origin import fed_by, find_culprits
from .risk import judge_layers
from .scale import find_safe_scale

__all__ = ["analyse", "build_graph"]


def analyse(record: Record) -> Findings:
    blame = Blame(record)
    culprits = find_culprits(record, blame)
    modules = judge_layers(record, blame, culprits[0] if culprits else None)
    scale = find_safe_scale(record, culprits)
    damage = _damage(record, blame, culprits, modules) if culprits else None
    return Findings(record, culprits, damage, _gap(record), modules, scale, find_hazards(record, blame, scale))


def _gap(record: Record) -> Gap | None:
    if record.cut_short or not record.layers:
        return "cut short" if record.cut_short else "never ran"
    return "unseen" if record.unseen else None


def _damage(record: Record, blame: Blame, culprits: list[Culprit], modules: tuple[Module, ...]) -> Damage:
    roles = [label.role for label in {sighting.label for sighting, _ in blame.harms}]
    parents = {module.parent for module in modules}
    victims = {m.name for m in modules if m.layer.risk == "downstream" and m.name not in parents}
    start = next(index for index, event in enumerate(record.events) if event is culprits[0].event)
    reached = (record.events[index].site.module for index in fed_by(record, start))
    first = next((name for name in reached if name in victims), None)
    return Damage(
        {role: roles.count(role) for role in set(roles)},
        sum(sighting.label.role == "output" for sighting in record.sightings),
        None if any(culprit.origin.module == first for culprit in culprits) else first,
    )
