"""Decides where to draw a module that was called more than once.

It is drawn at its first call, unless only a later call held an inf or NaN. At the first call, it would seem to hold
that value before the origin made it.
"""

from ..._data.diagnosis import Diagnosis, Module


def later_calls(diagnosis: Diagnosis) -> dict[str, int]:
    """Returns the modules that are drawn at a later call, each with that call's entry of the flow."""
    if any(module.layer.risk == "origin" and module.layer.calls > 1 for module in diagnosis.modules):
        return {}  # the origin is in a loop, so its inf or NaN does reach the layers before it
    return {module.name: module.harmed_from for module in diagnosis.modules if module.harmed_from is not None}


def in_drawing_order(diagnosis: Diagnosis) -> list[Module]:
    later = later_calls(diagnosis)
    if not later:
        return list(diagnosis.modules)
    parents = {module.name: module.parent for module in diagnosis.modules}
    first_entries: dict[str, int] = {}  # of the module, or of any inside it
    for index, (name, _) in enumerate(diagnosis.flow):
        if name is None or index < later.get(name, 0):
            continue
        while name is not None and name not in first_entries:
            first_entries[name] = index
            name = parents[name]
    places, place = {}, 0
    for module in diagnosis.modules:  # one that is not in the flow stays behind its neighbour
        places[module.name] = first_entries.get(module.name, place)
        if module.name not in later:
            place = places[module.name]
    return sorted(diagnosis.modules, key=lambda module: places[module.name])
