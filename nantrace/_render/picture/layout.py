"""Places boxes and edges with Graphviz. The DOT holds sizes and numbers only, never the user's text."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass

from .edges import Edge
from .view import GraphView

Point = tuple[float, float]
Rectangle = tuple[float, float, float, float]  # left, top, width, height
# Graphviz runs in a child process, because it can abort the process and it ignores Ctrl-C.
_CHILD = (
    "import json, sys; sys.path[:], dot = json.load(sys.stdin); import pygraphviz;"
    "sys.stdout.buffer.write(pygraphviz.AGraph(string=dot).draw(format='json0', prog='dot'))"
)
_GAP = 22


class LayoutError(Exception):
    pass


@dataclass
class GraphLayout:
    """The places of a graph's parts. `curves` holds each edge's Bézier points, from tail to head."""

    width: float
    height: float
    boxes: list[Rectangle]
    frames: list[Rectangle]
    curves: list[list[Point]]


def to_dot(view: GraphView, edges: list[Edge], sizes: list[Point], frame_widths: list[float]) -> str:
    import graphviz

    graph = graphviz.Digraph(
        graph_attr={"ranksep": "0.3", "nodesep": "0.25", "nslimit": "4", "newrank": "true"},
        node_attr={"shape": "box", "fixedsize": "true", "label": ""},
        edge_attr={"dir": "none"},
    )

    def fill(into: graphviz.Digraph, frame: int | None) -> None:
        for index, (box, (width, height)) in enumerate(zip(view.boxes, sizes)):
            if box.frame == frame:
                into.node(f"n{index}", width=f"{width / 72:.3f}", height=f"{height / 72:.3f}")
        for index, inner in enumerate(view.frames):
            if inner.parent == frame:
                with into.subgraph(name=f"cluster{index}") as cluster:
                    cell = f'<td width="{frame_widths[index]:.0f}" height="10"></td>'
                    cluster.attr(label=f'<<table border="0" cellspacing="0"><tr>{cell}</tr></table>>', margin="10")
                    fill(cluster, index)

    fill(graph, None)
    for index, (tail, head, kind) in enumerate(edges):
        ends = (head, tail) if kind == "loop" else (tail, head)
        graph.edge(*(f"n{end}" for end in ends), id=f"e{index}", weight="8" if kind == "main" else "1")
    if not edges:  # the boxes then go from top to bottom, in order of first call
        for index in range(1, len(view.boxes)):
            graph.edge(f"n{index - 1}", f"n{index}", id=f"order{index}")
    return str(graph.source)


def lay_out(dot: str, view: GraphView, edges: list[Edge], timeout: float) -> GraphLayout:
    attempts = [([sys.executable, "-I", "-S", "-c", _CHILD], json.dumps([sys.path, dot]))]
    if system_dot := shutil.which("dot"):
        attempts.append(([system_dot, "-Tjson0"], dot))
    reason = ""
    for command, given in attempts:
        try:
            done = subprocess.run(command, input=given.encode(), capture_output=True, timeout=timeout, check=True)
            return _read(json.loads(done.stdout), view, edges)
        except subprocess.TimeoutExpired:
            raise LayoutError("Graphviz timed out") from None
        except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
            reason = "Graphviz failed; check that pygraphviz is installed"
    raise LayoutError(reason)


def _read(document: dict, view: GraphView, edges: list[Edge]) -> GraphLayout:
    def numbers(text: str) -> list[float]:
        return [float(part) for part in text.split(",")]

    _, _, width, height = numbers(document["bb"])
    objects = {item["name"]: item for item in document.get("objects", ())}
    boxes, frames = [], []
    for index in range(len(view.boxes)):
        node = objects[f"n{index}"]
        (x, y), w, h = numbers(node["pos"]), float(node["width"]) * 72, float(node["height"]) * 72
        boxes.append((x - w / 2, height - y - h / 2, w, h))
    for index in range(len(view.frames)):
        left, bottom, right, top = numbers(objects[f"cluster{index}"]["bb"])
        frames.append((left, height - top, right - left, top - bottom))
    splines = {item["id"]: item["pos"] for item in document.get("edges", ())}
    curves = []
    for index, edge in enumerate(edges):
        points = [(x, height - y) for x, y in map(numbers, splines[f"e{index}"].split())]
        curves.append(points[::-1] if edge.kind == "loop" else points)
    return GraphLayout(width, height, boxes, frames, curves)


def in_rows(sizes: list[Point], width: float) -> GraphLayout:
    """Places the boxes in order, like words on a page. This needs no Graphviz."""
    boxes, x, y = [], 0.0, 0.0
    for w, h in sizes:
        if x and x + w > width:
            x, y = 0.0, y + max(height for _, height in sizes) + _GAP / 2
        boxes.append((x, y, w, h))
        x += w + _GAP / 2
    return GraphLayout(max(x + w for x, _, w, _ in boxes), max(y + h for _, y, _, h in boxes), boxes, [], [])
