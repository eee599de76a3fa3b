"""Cuts a graph at its reductions and totals, into scalar stages and passes.

A scalar is computed once, as early as it can be, and reaches later stages through scratch
memory. An element is never kept: a later pass computes it again, and only the last one stores.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusestep.compiler.program import SCRATCH, Program, Stage, Store, Walk
from fusestep.language.graph import F64, I64, Buffer, Extent, Node, Role, in_order, load, with_args
from fusestep.language.trace import RuleError

MAX_CHAIN = 32  # each link is another launch, and a pass repeats the work of all before it


def split(
    stores: Sequence[Store], totals: Mapping[Buffer, Node], skip: Node | None, walk: Walk
) -> Program:
    return _Splitter(stores, totals, skip).program(walk)


def _is_reduction(node: Node) -> bool:
    return node.op in ("sum", "max")


class _Splitter:
    def __init__(
        self, stores: Sequence[Store], totals: Mapping[Buffer, Node], skip: Node | None
    ) -> None:
        self.stores, self.totals, self.skip = list(stores), dict(totals), skip
        roots = [*(store.value for store in stores), *totals.values(), *([skip] if skip else [])]
        self.nodes = in_order(roots)
        self.stages: list[list[Store]] = []
        self.passes: set[int] = set()
        self.storing_pass: int | None = None
        self.slots = 0
        self.terms: dict[Buffer, tuple[int, int]] = {}
        self.ready: set[Node] = set()
        self.home: dict[Node, int] = {}  # the stage that computes a scalar
        self.kept: dict[Node, Node] = {}  # how later stages read a value back

    def program(self, walk: Walk) -> Program:
        links = 0
        while self._add_scalar_stage() or self._add_pass():
            links += 1
            if links > MAX_CHAIN + 1:  # the pass that stores is no link
                raise RuleError(
                    f"too many reductions and totals that each wait for the one before; the limit "
                    f"is {MAX_CHAIN}"
                )
        # Every tensor reads shared state at the start, so it is written in a stage of its own.
        self.stages.append(self.stores)
        # From the back, since a stage adds stores to the earlier ones whose scalars it reads.
        built = {i: self._finish(i) for i in reversed(range(len(self.stages)))}
        used = [i for i in sorted(built) if built[i].stores]
        terms = {total: (used.index(i), slot) for total, (i, slot) in self.terms.items()}
        return Program(tuple(built[i] for i in used), walk, self.slots, terms)

    def _add_scalar_stage(self) -> bool:
        """Returns whether it left terms of a total, which the next stage can then use."""
        here = len(self.stages)
        for node in self.nodes:
            if node not in self.ready and self._can_compute(node):
                self.ready.add(node)
                self.home[node] = here
        stage = self._take([x for x in self.stores if x.buffer.extent == Extent.TENSOR])
        ready = [x for x, term in self.totals.items() if term in self.ready and x not in self.terms]
        for total in ready:
            self.terms[total] = (here, self.slots)
            stage.append(Store(SCRATCH, self.totals[total], self._new_slot()))
        self.stages.append(stage)
        return bool(ready)

    def _can_compute(self, node: Node) -> bool:
        if _is_reduction(node):
            return node in self.kept
        if node.op == "load" and node.attr[0].role == Role.TOTAL:
            return node.attr[0] in self.terms
        return self.ready.issuperset(node.args)

    def _add_pass(self) -> bool:
        pending = [node for node in self.nodes if _is_reduction(node) and node not in self.kept]
        reductions = [node for node in pending if node.args[0] in self.ready]
        stage = [self._fold(node) for node in reductions]
        elements = [x for x in self.stores if x.buffer.extent > Extent.TENSOR]
        needed = [*(store.value for store in elements), *([self.skip] if self.skip else [])]
        if elements and len(reductions) == len(pending) and self.ready.issuperset(needed):
            stage += self._take(elements)
            self.storing_pass = len(self.stages)
        if stage:
            self.passes.add(len(self.stages))
            self.stages.append(stage)
        return bool(stage)

    def _take(self, stores: list[Store]) -> list[Store]:
        taken = [store for store in stores if store.value in self.ready]
        self.stores = [store for store in self.stores if store not in taken]
        return taken

    def _fold(self, reduction: Node) -> Store:
        if reduction.extent == Extent.ROW:
            buffer, slot = Buffer(Role.SCRATCH, f"rows {len(self.kept)}", Extent.ROW, F64), 0
        else:
            buffer, slot = SCRATCH, self._new_slot()
        self.kept[reduction] = load(buffer, slot)
        return Store(buffer, reduction.args[0], slot, fold=reduction.op)

    def _new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def _finish(self, index: int) -> Stage:
        skip = self.skip if index == self.storing_pass else None
        stage = Stage(index in self.passes, tuple(self.stages[index]), skip)

        def is_earlier(node: Node) -> bool:
            is_input = node.op == "load" and node.attr[0].role != Role.STATE
            if node.op == "const" or is_input:
                return False
            is_scalar = node.extent <= Extent.TENSOR
            return _is_reduction(node) or (is_scalar and self.home.get(node, index) != index)

        new: dict[Node, Node] = {}
        for node in in_order(stage.roots, stop=is_earlier):
            if is_earlier(node):
                new[node] = self._read_back(node)
            else:
                new[node] = with_args(node, (new[arg] for arg in node.args))
        return stage.mapped(new.__getitem__)

    def _read_back(self, node: Node) -> Node:
        if node not in self.kept:
            slot = self._new_slot()
            convert = Node.bitcast if node.dtype == I64 else Node.cast  # float64 has only 53 bits
            self.stages[self.home[node]].append(Store(SCRATCH, convert(node, F64), slot))
            self.kept[node] = convert(load(SCRATCH, slot), node.dtype)
        return self.kept[node]
