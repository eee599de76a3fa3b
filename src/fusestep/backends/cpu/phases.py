"""Cuts a pass's arithmetic into phases, so that its loop works on several vectors at once.

Instructions that wait for a long chain of others fill the processor's queue, and it stalls. So the
rest of such a chain is left for the next round: while phase 0 has one vector, phase 1 has the one
before. Values go from phase to phase through the stack.
"""

from __future__ import annotations

from typing import NamedTuple

from fusestep.compiler.program import Stage, Store
from fusestep.language.graph import BOOL, F32, F64, Extent, Node, Role, in_order

MOST_PHASES = 8  # a power of two
_CYCLES = {
    "sqrt": 16,
    "rough_fourth_root": 16,
    "block_max": 16,
    "div": 11,
    "fma": 4,
    "mul": 3,
    "add": 3,
    "sub": 3,
}
_LONG_CHAIN = 12  # cycles: a chain is cut where both parts are this long
_LONG_CHAIN_OF_FOUR = 18  # four registers to a vector hide more of it, and take longer to hand on
_MOST_HANDED_ON = 128  # values: bounds the stack, and a wider graph keeps the processor busy


class Phase(NamedTuple):
    takes: list[Node]  # from earlier phases
    nodes: list[Node]
    stores: list[Store]


def phases_of(stage: Stage, registers: int) -> list[Phase]:
    long_chain = _LONG_CHAIN if registers < 4 else _LONG_CHAIN_OF_FOUR
    phases = _divided(stage, MOST_PHASES, long_chain)
    fit = sum(len(x.takes) for x in phases) <= _MOST_HANDED_ON
    return phases if fit else _divided(stage, 1, long_chain)


def _divided(stage: Stage, most: int, long_chain: int) -> list[Phase]:
    """Stores and the ends of chains come as early as they can, and the rest when it is needed."""
    inner = [node for node in stage.nodes if node.extent >= Extent.BLOCK]
    earliest, ends = _chains(inner, most, long_chain)
    stores = [x for x in stage.stores if x.fold or x.buffer.extent >= Extent.BLOCK]
    result, done = [], set[Node]()
    for number in range(max(earliest.values(), default=0) + 1):
        due = [store for store in stores if earliest.get(store.value, 0) == number]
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


def _chains(
    nodes: list[Node], most: int, long_chain: int
) -> tuple[dict[Node, int], dict[Node, None]]:
    """The first phase that each node can be in, and the nodes at which a chain is cut."""
    ready: dict[Node, tuple[int, int]] = {}  # in which phase, and after how many cycles
    ends: dict[Node, None] = {}
    to_go = _cycles_to_go(nodes)
    for node in nodes:
        starts = [(0, 0)]
        for arg in filter(ready.__contains__, node.args):
            phase, cycles = ready[arg]
            is_due = min(cycles, to_go[node]) >= long_chain or _widens(node)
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
