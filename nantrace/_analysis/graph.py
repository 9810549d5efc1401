"""Builds the graph of the dataflow between modules."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from .._data.record import Flow

if TYPE_CHECKING:
    import networkx


def build_graph(modules: Iterable[str], flow: Flow) -> networkx.DiGraph:
    """Builds a graph with an edge wherever one leaf module's output reached another through only functional code.

    A residual stream joins every block to every later one, so this can be quadratic where the flow is linear.
    """
    import networkx

    graph = networkx.DiGraph()
    graph.add_nodes_from(modules)
    senders: list[frozenset[str]] = []
    for module, parents in flow:
        arriving = senders[parents[0]] if len(parents) == 1 else frozenset().union(*(senders[p] for p in parents))
        if module is not None:
            graph.add_edges_from((sender, module) for sender in sorted(arriving))
        senders.append(arriving if module is None else frozenset({module}))
    return graph


def descendants(flow: Flow, start: int | None) -> set[int]:
    """Returns `start` and the flow nodes that it fed."""
    if start is None:
        return set()
    reached = {start}
    for index in range(start + 1, len(flow)):
        if not reached.isdisjoint(flow[index][1]):
            reached.add(index)
    return reached


def feeds_a_module(flow: Flow, start: int | None) -> bool:
    return any(flow[index][0] is not None for index in descendants(flow, start) - {start})
