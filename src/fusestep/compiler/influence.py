"""Finds out what a rule's own reductions go into, in this step or through state in a later one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from fusestep.compiler.program import Store
from fusestep.language.graph import Buffer, Extent, Node, Role, in_order


class Graph(NamedTuple):
    """One branch of a rule."""

    stores: Sequence[Store]
    totals: Mapping[Buffer, Node]  # the rule's own
    reports: Collection[Node]
    of_options: Collection[Node]  # what they make of their norms, which are right for lazy rows too

    def needed_by(self, roots: Iterable[Node]) -> list[Node]:
        return in_order(roots, stop=self.of_options.__contains__)


def reduces_tensor(nodes: Iterable[Node]) -> bool:
    """Whether one of them takes more than a row."""
    return any(
        x.op == "matrix"
        or (x.op in ("sum", "max") and x.extent != Extent.ROW)
        or (x.op == "load" and x.attr[0].role == Role.TOTAL)
        for x in nodes
    )


def reduction_reaches_weights(branches: Sequence[Graph]) -> bool:
    """Or a state for elements or rows, which would not be right if some rows were left out."""
    sinks = {x.buffer for its in branches for x in its.stores if x.buffer.extent > Extent.TENSOR}
    for graph in branches:  # a total that this tensor does not use is there for others
        used = _loads(in_order([*(x.value for x in graph.stores), *graph.reports]))
        if graph.totals.keys() - used:
            return True
    while True:
        nodes = [
            node
            for graph in branches
            for node in graph.needed_by(x.value for x in graph.stores if x.buffer in sinks)
            if node not in graph.of_options
        ]
        if reduces_tensor(nodes) or _loads(nodes) <= sinks:
            return reduces_tensor(nodes)
        sinks |= _loads(nodes)


def _loads(nodes: Iterable[Node]) -> set[Buffer]:
    return {node.attr[0] for node in nodes if node.op == "load"}
