"""Finds the edges between a view's boxes. It keeps only those that show the shape of the model."""

from collections import defaultdict
from typing import NamedTuple

from ..._data.diagnosis import Diagnosis, is_bad
from ..style import HARMED
from .order import later_calls
from .view import Box, GraphView, Tree

_SHORTCUTS = 12


class Edge(NamedTuple):
    """An arrow. `kind` is "main", "shortcut" if a longer way exists too, or "loop" if it leads to an earlier box."""

    tail: int
    head: int
    kind: str


def damage_along(diagnosis: Diagnosis, tail: Box, head: Box) -> str | None:
    """Says which way an inf or NaN went between two boxes: "forward", "backward", or None if none did."""
    backward = diagnosis.origin is not None and diagnosis.origin.phase == "backward"
    source, target = (head, tail) if backward else (tail, head)
    if source.risk not in HARMED or target.risk not in HARMED:
        return None
    if target.risk == "origin" and not _is_the_input(diagnosis, source):  # only a bad input leads into the origin
        return None
    carried, arrived = (box.bad_gradient if backward else box.bad_activation for box in (source, target))
    if not arrived or not (carried or source.risk == "origin"):
        return None
    return "backward" if backward else "forward"


def _is_the_input(diagnosis: Diagnosis, box: Box) -> bool:
    return diagnosis.origin is not None and diagnosis.origin.phase == "input" and not box.members


def find_edges(diagnosis: Diagnosis, view: GraphView) -> list[Edge]:
    joins = _connections(diagnosis, view)
    reach: dict[int, set[int]] = {box: set() for box in range(len(view.boxes))}
    forward, loops = [], []
    for tail, head in joins:  # in the order they happened, so the edge that closes a cycle is the one that loops
        if tail in reach[head]:
            loops.append((tail, head))
            continue
        forward.append((tail, head))
        for box, reached in reach.items():
            if box == tail or tail in reached:
                reached |= reach[head] | {head}
    main = [(a, b) for a, b in forward if not any(b in reach[via] for via in reach[a])]
    # A residual stream joins everything to everything later; keep the shortcuts that cross one join at most.
    shortcuts = sorted((pair for pair in forward if pair not in main and joins[pair] <= 1), key=joins.__getitem__)
    loops = sorted(loops, key=joins.__getitem__)[: _SHORTCUTS // 4]
    kinds = (("main", main), ("shortcut", shortcuts[:_SHORTCUTS]), ("loop", loops))
    return [Edge(tail, head, kind) for kind, pairs in kinds for tail, head in pairs]


def find_reused_modules(diagnosis: Diagnosis, tree: Tree, view: GraphView) -> set[str]:
    """Finds modules with no weights that are called in several places, such as a shared ReLU. They tangle a graph."""
    pairs = _connections(diagnosis, view)
    reused = set()
    for index, box in enumerate(view.boxes):
        if len(box.members) == 1 and not box.folded and box.risk in ("ok", "downstream"):
            layer = tree.modules[box.members[0]].layer
            ends = [sum(pair[side] == index for pair in pairs) for side in (0, 1)]
            if layer.calls > 1 and layer.parameter_gradient is None and min(ends) > 1:
                reused.add(box.members[0])
    return reused


def _connections(diagnosis: Diagnosis, view: GraphView) -> dict[tuple[int, int], int]:
    """Finds each pair of boxes with data flowing between them, and the fewest joins that the data crosses."""
    joins: dict[tuple[int, int], int] = {}
    senders: dict[int, dict[int, int]] = defaultdict(dict)

    def arrive(arriving: dict[int, int], box: int) -> dict[int, int]:
        for sender, count in arriving.items():
            if sender != box:
                joins[sender, box] = min(count, joins.get((sender, box), count))
        return {box: 0}

    origin, code = diagnosis.origin, view.origin_box
    fed_by_the_input, later = _fed_by_the_input(diagnosis, view), later_calls(diagnosis)
    for index in view.span or range(len(diagnosis.flow)):
        module, parents = diagnosis.flow[index]
        arriving = _joined([senders[parent] for parent in parents])
        if index in fed_by_the_input and code is not None:
            arriving = arriving | {code: 0}
        if module in view.box_of and index >= later.get(module, 0):
            arriving = arrive(arriving, view.box_of[module])
        if index == diagnosis.origin_flow and code is not None:
            arriving = arrive(arriving, code)
        senders[index] = arriving
    if origin and code is not None and (origin.phase, origin.module) == ("backward", None) and diagnosis.flow:
        last = senders[len(diagnosis.flow) - 1]  # the loss's backward pass is no part of the flow
        arrive({box: count for box, count in last.items() if view.boxes[box].bad_gradient}, code)
    return joins


def _fed_by_the_input(diagnosis: Diagnosis, view: GraphView) -> set[int]:
    """Finds the entries of the flow that got an inf or NaN directly from the input."""
    if diagnosis.origin is None or diagnosis.origin.phase != "input" or view.origin_box is None:
        return set()
    harmed = {m.name for m in diagnosis.modules if m.layer.risk in HARMED and is_bad(m.layer.activation)}
    first: set[int] = set()
    reached: set[int] = set()
    for index, (module, parents) in enumerate(diagnosis.flow):
        if not reached.isdisjoint(parents):
            reached.add(index)
        elif module in harmed:
            first.add(index)
            reached.add(index)
    return first


def _joined(flows: list[dict[int, int]]) -> dict[int, int]:
    """Merges flows, which adds one join to each. A flow maps each box that it comes from to the joins since."""
    if len(flows) == 1:
        return flows[0]
    joined: dict[int, int] = {}
    for flow in flows:
        for sender, count in flow.items():
            joined[sender] = min(count + 1, joined.get(sender, count + 1))
    return joined
