"""Finds, from what a rule does with its states, those that narrow storage would spoil.

A small error in a state under a root, in a logarithm or in a divisor is a large error in the step.
So such a state must keep its relative precision, and a difference of two such states keeps none.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from fusestep.language.graph import Extent, Node, in_order

_MAGNIFIED_ARGUMENT = {"sqrt": 0, "log": 0, "pow": 0, "div": 1, "atan2": 1}


class Sensitivity(NamedTuple):
    magnified: frozenset[str] = frozenset()  # under a root or in a divisor
    cancelling: frozenset[str] = frozenset()  # subtracted from each other on the way there


def sensitivity(results: Iterable[Node], states: Mapping[Node, str]) -> Sensitivity:
    """`states` names the value of each per-element state, before and after its update."""

    def is_end(node: Node) -> bool:
        return node in states or node.extent != Extent.ELEMENT

    def reached(roots: Iterable[Node]) -> frozenset[str]:
        return frozenset(states[x] for x in in_order(roots, stop=is_end) if x in states)

    magnified = [
        node.args[_MAGNIFIED_ARGUMENT[node.op]]
        for node in in_order(results)
        if node.op in _MAGNIFIED_ARGUMENT
    ]
    cancelling: set[str] = set()
    for node in in_order(magnified, stop=is_end):
        for kept, taken in () if is_end(node) else _differences(node):
            left, right = reached([kept]), reached(taken)
            if left and right:
                cancelling |= left | right
    return Sensitivity(reached(magnified), frozenset(cancelling))


def _differences(node: Node) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    """What is subtracted from what, also as `addcmul(value=-1)` and `sub(alpha=)` write it."""
    if node.op == "sub":
        yield node.args[0], node.args[1:]
    elif node.op == "fma" and any(map(_is_negated, node.args[:2])):
        yield node.args[2], node.args[:2]
    elif node.op == "add" and any(map(_is_negated, node.args)):
        yield node.args[0], node.args[1:]


def _is_negated(node: Node) -> bool:
    factors = in_order([node], stop=lambda x: x.op not in ("mul", "cast"))
    return any(x.op == "const" and x.attr < 0 for x in factors)
