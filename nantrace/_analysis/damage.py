"""Finds what the first origin's value went through, and what it reached."""

from collections import Counter

from .._data.diagnosis import Module
from .._data.findings import Culprit, Damage
from .._data.record import Event, Record, Site
from .blame import Blame, fed_by


def find_damage(record: Record, blame: Blame, culprits: list[Culprit], modules: tuple[Module, ...]) -> Damage:
    harmed = {bad_tensor.label for bad_tensor, _ in blame.harms}
    outputs = [each for each in record.bad_tensors if each.label.role == "output" and not each.label.name]
    reached = _reached_by(record, culprits[0].event)
    return Damage(
        harmed=dict(Counter(label.role for label in harmed)),
        bad_outputs=len(outputs),
        first_victim=_first_victim(reached, culprits, modules),
        detour=next((event.left_at for event in reached if event.left_at), None),
        first_use=_first_op(reached) if culprits[0].event.source else None,
    )


def _reached_by(record: Record, origin: Event) -> list[Event]:
    start = next(index for index, event in enumerate(record.events) if event is origin)
    return [record.events[index] for index in fed_by(record, start)]


def _first_victim(reached: list[Event], culprits: list[Culprit], modules: tuple[Module, ...]) -> str | None:
    """Returns the first leaf module that only passed the value on."""
    parents = {module.parent for module in modules}
    victims = {module.name for module in modules if module.layer.risk == "downstream"} - parents - {""}
    in_forward = (event.site.module for event in reached if event.phase == "forward")
    first = next((module for module in in_forward if module in victims), None)
    return None if any(culprit.origin.module == first for culprit in culprits) else first


def _first_op(reached: list[Event]) -> Site | None:
    return next((event.site for event in reached if event.source is None), None)
