"""Cuts a pass's arithmetic into phases, so that its loop works on several vectors at once.

Instructions that wait for a long chain of others fill the processor's queue, and it stalls. So the
rest of such a chain is left for the next round: while phase 0 has one vector, phase 1 has the one
before. Values go from phase to phase through the stack.

A pass over blocks also has phases with a lane for each block. So there a phase goes through a whole
batch of blocks before the next one does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from fusestep.compiler.program import Stage, Store
from fusestep.language.graph import BOOL, F32, F64, Extent, Node, Role, in_order

MOST_PHASES = 8  # a power of two
_CYCLES = {
    "sqrt": 16,
    "div": 11,
    "fma": 4,
    "mul": 3,
    "add": 3,
    "sub": 3,
}
_LONG_CHAIN = 12  # cycles: a chain is cut where both parts are this long
_MOST_HANDED_ON = 128  # values: bounds the stack, and a wider graph keeps the processor busy


class Phase(NamedTuple):
    takes: list[Node]  # from earlier phases
    nodes: list[Node]
    stores: list[Store]
    extent: Extent = Extent.ELEMENT  # of its lanes


def phases_of(stage: Stage) -> list[Phase]:
    has_blocks = any(x.extent == Extent.BLOCK for x in stage.buffers)
    divide = _alternating if has_blocks else _staggered
    inner = [node for node in stage.nodes if node.extent >= Extent.BLOCK]
    phases = divide(stage, inner, MOST_PHASES)
    fit = sum(len(x.takes) for x in phases) <= _MOST_HANDED_ON
    return phases if fit else divide(stage, inner, 1)


def _staggered(stage: Stage, inner: list[Node], most: int) -> list[Phase]:
    earliest, ends = _chains(inner, most)
    return _divided(stage, earliest, ends, lambda store: earliest.get(store.value, 0))


def _alternating(stage: Stage, inner: list[Node], most: int) -> list[Phase]:
    """Even phases have a lane for each block, and odd ones for each element.

    Within the first `most`, a chain is also cut before and after a square root.
    """
    earliest: dict[Node, int] = {}
    ends: dict[Node, None] = {}

    def first_phase(args: Iterable[Node], by_element: bool, is_root: bool = False) -> int:
        first = int(by_element)
        for arg in filter(earliest.__contains__, _through_masks(args)):
            is_cut = (is_root or arg.op == "sqrt") and earliest[arg] + 2 < most
            wait = (earliest[arg] - by_element) % 2 or 2 * is_cut
            first = max(first, earliest[arg] + wait)
            if wait:
                ends[arg] = None
        return first

    for node in inner:
        by_element = node.extent == Extent.ELEMENT or (node.op, node.attr) == ("select", "seldom")
        earliest[node] = first_phase(node.args, by_element, node.op == "sqrt")
    due = {x: first_phase([x.value], x.buffer.extent != Extent.BLOCK) for x in _stores_of(stage)}
    phases = enumerate(_divided(stage, earliest, ends, due.__getitem__))
    return [
        x if i % 2 else x._replace(extent=Extent.BLOCK) for i, x in phases if x.nodes or x.stores
    ]


def _through_masks(nodes: Iterable[Node]) -> list[Node]:
    """A block's mask is worked out in each phase that needs it."""
    found = in_order(nodes, stop=lambda x: (x.extent, x.dtype) != (Extent.BLOCK, BOOL))
    return [x for x in found if (x.extent, x.dtype) != (Extent.BLOCK, BOOL)]


def _stores_of(stage: Stage) -> list[Store]:
    return [x for x in stage.stores if x.fold or x.buffer.extent >= Extent.BLOCK]


def _divided(
    stage: Stage, earliest: dict[Node, int], ends: dict[Node, None], when: Callable[[Store], int]
) -> list[Phase]:
    """Stores and the ends of chains come as early as they can, and the rest when it is needed."""
    inner, stores = list(earliest), _stores_of(stage)
    result, done = [], set[Node]()
    for number in range(max([0, *earliest.values(), *map(when, stores)]) + 1):
        due = [store for store in stores if when(store) == number]
        overwritten = {store.buffer for store in due}
        if any(x.role == Role.PARAM for x in overwritten):  # which may be its own gradient
            overwritten.update(x for x in stage.reads if x.role == Role.GRAD)
        roots = [x for x in ends if earliest[x] == number] + [store.value for store in due]
        # What is overwritten now is read now, even if only a later phase needs it.
        roots += [x for x in inner if x.op == "load" and x.attr[0] in overwritten and x not in done]
        needed = in_order(roots, stop=lambda x: x in done or x not in earliest)
        nodes = [x for x in needed if x in earliest and x not in done]
        result.append(Phase([x for x in needed if x in done], nodes, due))
        done.update(x for x in nodes if x in ends or _is_worth_keeping(x))
    return result


def _chains(nodes: list[Node], most: int) -> tuple[dict[Node, int], dict[Node, None]]:
    """The first phase that each node can be in, and the nodes at which a chain is cut."""
    ready: dict[Node, tuple[int, int]] = {}  # in which phase, and after how many cycles
    ends: dict[Node, None] = {}
    to_go = _cycles_to_go(nodes)
    for node in nodes:
        starts = [(0, 0)]
        for arg in filter(ready.__contains__, node.args):
            phase, cycles = ready[arg]
            is_due = min(cycles, to_go[node]) >= _LONG_CHAIN or _widens(node)
            if is_due and phase + 1 < most and arg.dtype != BOOL:
                ends[arg], phase, cycles = None, phase + 1, 0
            starts.append((phase, cycles))
        phase, cycles = max(starts)
        ready[node] = phase, cycles + _CYCLES.get(node.op, 1)
    return {node: phase for node, (phase, _) in ready.items()}, ends


def _cycles_to_go(nodes: list[Node]) -> dict[Node, int]:
    """The longest chain that starts with each node."""
    to_go: dict[Node, int] = {}
    for node in reversed(nodes):
        to_go[node] = to_go.get(node, 0) + _CYCLES.get(node.op, 1)
        to_go.update({arg: max(to_go.get(arg, 0), to_go[node]) for arg in node.args})
    return to_go


def _widens(node: Node) -> bool:
    """From memory, this needs no shuffle to split the register."""
    if node.op != "cast" or node.args[0].op == "load":
        return False
    return (node.args[0].dtype, node.dtype) == (F32, F64)


def _is_worth_keeping(node: Node) -> bool:
    """A mask is quicker to work out again, and a bitcast would keep the same bits twice."""
    return node.dtype != BOOL and node.op != "bitcast"
