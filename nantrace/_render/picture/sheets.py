"""Describes the whole graph for the page's script. A box that can be opened holds a sheet, which is rows of boxes."""

import graphlib
from typing import Any

from ..._data.diagnosis import Diagnosis
from ..._data.formats import printable
from ..style import look_of
from .edges import Edge, damage_along, find_edges, find_reused_modules
from .view import Box, GraphView, Tree, box_for, code_box, fold, is_in_one_place, is_outside, merge, riskiest

_BREADTH, _ROW, _DEPTH = 10, 4, 60
Node = dict[str, Any]


class Sheets:
    """Builds the sheets. Each has `boxes`, `rows` and `edges`. The box of one module has `own`, its table row."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis, self.tree = diagnosis, Tree(diagnosis)
        self.rows = {module.name: at for at, module in enumerate(diagnosis.modules)}
        self.focus = riskiest(diagnosis)[0].name if diagnosis.modules and not is_outside(diagnosis) else None
        self.focus_row = "" if self.focus is None else self.rows[self.focus]
        self.path = set(self.tree.path_to(self.focus)) | {""}
        self.damage: str | None = None
        self._nodes: dict[str | None, list[int]] = {}
        for at, (module, _) in enumerate(diagnosis.flow):
            self._nodes.setdefault(module, []).append(at)
        groups = fold(self.tree, self.tree.children.get(None, []), self.path, _BREADTH)
        self.top = self._sheet(groups, None, is_outside(diagnosis), 0)

    def _sheet(self, groups: list[list[str]], level: str | None, with_code: bool, depth: int) -> Node:
        diagnosis, tree, view = self.diagnosis, self.tree, GraphView([], [], {}, None)
        for group in groups:
            inside = tree.below(group)
            view.box_of.update({module.name: len(view.boxes) for module in inside})
            view.boxes.append(box_for(tree, group, inside, level, None, diagnosis))
        if with_code:
            view.origin_box = len(view.boxes)
            view.boxes.append(code_box(diagnosis, tree, None))
        else:
            nodes = [at for name in view.box_of for at in self._nodes.get(name, ())]
            view.span = range(min(nodes, default=0), max(nodes, default=0) + 1) if diagnosis.flow else None
        for reused in find_reused_modules(diagnosis, tree, view):
            del view.box_of[reused]
        edges = find_edges(diagnosis, view)
        ways = [damage_along(diagnosis, view.boxes[tail], view.boxes[head]) for tail, head, _ in edges]
        self.damage = self.damage or next(filter(None, ways), None)
        boxes = [self._node(box, level, depth) for box in view.boxes]
        if depth <= 1 and len(boxes) <= 2:  # so few boxes would show too little while folded
            for node in boxes:
                node["open"] = "sheet" in node
        return {
            "boxes": boxes,
            "rows": _rows(len(view.boxes), edges),
            "edges": [[tail, head, way or kind] for (tail, head, kind), way in zip(edges, ways)],
        }

    def _node(self, box: Box, level: str | None, depth: int) -> Node:
        texts, group = (box.title, box.kind, box.figures), box.members
        node: Node = {"text": list(map(printable, texts)), "mark": look_of(box.risk).mark, "risk": box.risk}
        if len(group) > 1:
            node["sheet"] = self._sheet(merge([[name] for name in group], _BREADTH), level, False, depth + 1)
        elif group:
            name, children = group[0], self.tree.children.get(group[0])
            node["own"] = self.rows[name]
            if children and depth < _DEPTH:
                in_own_code = name == self.focus and self.tree.modules[name].layer.risk == "origin"
                node["sheet"] = self._sheet(
                    fold(self.tree, children, self.path, _BREADTH), name, in_own_code, depth + 1
                )
                node["open"] = name in self.path and (name != self.focus or not name or is_in_one_place(self.diagnosis))
        return node


def _rows(count: int, edges: list[Edge]) -> list[list[int]]:
    """Puts each box below all that feed it. A box that nothing feeds goes just above its first use."""
    forward = [edge for edge in edges if edge.kind != "loop"]
    feeders = {box: [tail for tail, head, _ in forward if head == box] for box in range(count)}
    ranks: dict[int, int] = {}
    for box in graphlib.TopologicalSorter(feeders).static_order():
        ranks[box] = max((ranks[feeder] + 1 for feeder in feeders[box]), default=0)
    for box in (box for box in range(count) if not feeders[box]):
        ranks[box] = min((ranks[head] - 1 for tail, head, _ in forward if tail == box), default=count)
    rows = [[box for box in range(count) if ranks[box] == rank] for rank in sorted(set(ranks.values()))]
    return [row[at : at + _ROW] for row in rows for at in range(0, len(row), _ROW)]
