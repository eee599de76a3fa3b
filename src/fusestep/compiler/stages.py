"""Cuts a graph at its reductions, totals and matrix functions, into stages.

A scalar is computed once, as early as it can be, and reaches later stages through scratch
memory. An element is never kept: a later pass computes it again, and only the last one stores.
Values for rows and matrices are computed again too. Those for columns would be computed again in
every row, so a stage over the columns leaves them in scratch memory for the passes.

A matrix function is the exception: a pass leaves its argument in scratch memory, and the result
takes its place. That memory serves a few tensors at a time, so all totals come before it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from fusestep.compiler.program import SCRATCH, MatrixStage, Program, Stage, Store, Walk
from fusestep.language.graph import (
    F32,
    F64,
    I32,
    I64,
    Buffer,
    Extent,
    Node,
    Role,
    in_order,
    load,
    select,
    with_args,
)
from fusestep.language.trace import RuleError

MAX_CHAIN = 32  # each link is another launch, and a pass repeats the work of all before it


def split(stores: Sequence[Store], totals: Mapping[Buffer, Node], skip: Node | None) -> Program:
    """The program walks flat memory, until the caller has chosen a walk from what it uses."""
    return _Splitter(stores, totals, skip).program()


def _is_cut(node: Node) -> bool:
    """Whether its argument is computed in one stage, and its result used in later ones."""
    return node.op in ("sum", "max", "matrix")


class _Splitter:
    def __init__(
        self, stores: Sequence[Store], totals: Mapping[Buffer, Node], skip: Node | None
    ) -> None:
        self.stores, self.totals, self.skip = list(stores), dict(totals), skip
        roots = [*(store.value for store in stores), *totals.values(), *([skip] if skip else [])]
        self.nodes = in_order(roots)
        self.stages: list[list[Store]] = []
        self.extents: list[Extent] = []  # of each stage
        self.matrix_stages: dict[int, MatrixStage] = {}
        self.skippable: set[int] = set()
        self.slots = 0
        self.terms: dict[Buffer, tuple[int, int]] = {}
        self.ready: set[Node] = set()
        self.home: dict[Node, int] = {}  # the stage that computes a scalar, or a column's value
        self.kept: dict[Node, Node] = {}  # how later stages read a value back

    def program(self) -> Program:
        links: Counter[bool] = Counter()
        while self._add_scalar_stage() or self._add_short_reductions() or self._add_pass():
            links[self.extents[-1] in (Extent.TENSOR, Extent.ELEMENT)] += 1
            if links[True] > MAX_CHAIN + 1 or links[False] > MAX_CHAIN:  # the last pass is no link
                raise RuleError(
                    f"too many reductions and totals that each wait for the one before; the limit "
                    f"is {MAX_CHAIN}"
                )
        if self._pending():
            raise RuleError(
                "a total cannot depend on a matrix function, whose results are kept for only a few "
                "tensors at a time: take the total of its argument, or reduce each tensor alone"
            )
        # Many lanes read the state of a column, and every tensor reads shared state. So these are
        # written last, in stages of their own.
        columns = [x for x in self.stores if x.buffer.extent == Extent.COLUMN]
        self.skippable.add(self._add(Extent.COLUMN, self._take(columns)))
        self._add(Extent.TENSOR, self.stores)
        # From the back, since a stage adds stores to the earlier ones whose scalars it reads.
        built = {i: self._finish(i) for i in reversed(range(len(self.stages)))}
        built |= self.matrix_stages
        used = [i for i in sorted(built) if built[i].stores or i in self.matrix_stages]
        terms = {total: (used.index(i), slot) for total, (i, slot) in self.terms.items()}
        return Program(tuple(built[i] for i in used), Walk.FLAT, self.slots, terms)

    def _add(self, extent: Extent, stores: list[Store]) -> int:
        self.stages.append(stores)
        self.extents.append(extent)
        return len(self.stages) - 1

    def _add_scalar_stage(self) -> bool:
        """Returns whether it left terms of a total, which the next stage can then use."""
        here = len(self.stages)
        for node in self.nodes:
            if node not in self.ready and self._can_compute(node):
                self.ready.add(node)
                if node.extent <= Extent.TENSOR:
                    self.home[node] = here
        # A matrix function may raise, so the tensor's scalars stay as they are until it has run.
        waits = any(node.op == "matrix" for node in self._pending())
        scalars = [x for x in self.stores if x.buffer.extent == Extent.TENSOR]
        stage = [] if waits else self._take(scalars)
        ready = [x for x, term in self.totals.items() if term in self.ready and x not in self.terms]
        for total in ready:
            self.terms[total] = (here, self.slots)
            stage.append(Store(SCRATCH, self.totals[total], self._new_slot()))
        self._add(Extent.TENSOR, stage)
        return bool(ready)

    def _can_compute(self, node: Node) -> bool:
        if _is_cut(node):
            return node in self.kept
        if node.op == "load" and node.attr[0].role == Role.TOTAL:
            return node.attr[0] in self.terms
        return self.ready.issuperset(node.args)

    def _pending(self) -> list[Node]:
        return [node for node in self.nodes if _is_cut(node) and node not in self.kept]

    def _folds(self, source: Extent) -> list[Store]:
        due = [x for x in self._pending() if x.attr == source and x.args[0] in self.ready]
        return [self._fold(node) for node in due]

    def _add_short_reductions(self) -> bool:
        """Those of values for matrices, rows or columns. They go first, as a pass may need them."""
        before = len(self.stages)
        for source in (Extent.MATRIX, Extent.ROW, Extent.COLUMN):
            if stage := self._folds(source):
                self._add(source, stage)
        return len(self.stages) > before

    def _add_pass(self) -> bool:
        calls = self._matrix_calls()
        stage = self._folds(Extent.ELEMENT) + [self._argument(node) for node in calls]
        written = (Extent.ROW, Extent.BLOCK, Extent.ELEMENT)
        elements = [x for x in self.stores if x.buffer.extent in written]
        needed = [*(store.value for store in elements), *([self.skip] if self.skip else [])]
        is_last = bool(elements) and not self._pending() and self.ready.issuperset(needed)
        is_last &= not calls
        if is_last:
            stage += self._take(elements)
        if not stage:
            return False
        before = self._add(Extent.COLUMN, [])
        self.home = {x: before for x in self.ready if x.extent == Extent.COLUMN} | self.home
        here = self._add(Extent.ELEMENT, stage)
        if is_last:
            self.skippable.add(here)
        for node in calls:
            matrix_stage = MatrixStage(call=node.attr, buffer=self.kept[node].attr[0])
            self.matrix_stages[self._add(matrix_stage.extent, [])] = matrix_stage
        return True

    def _matrix_calls(self) -> list[Node]:
        """Those whose arguments the next pass can write."""
        if len(self.terms) < len(self.totals):
            return []
        return [x for x in self._pending() if x.op == "matrix" and x.args[0] in self.ready]

    def _argument(self, call: Node) -> Store:
        """A skipped step gives the function zeros, since a NaN might make it raise."""
        (buffer, _), (value,) = self._scratch_for(call), call.args
        self.kept[call] = load(buffer)
        return Store(buffer, select(self.skip, 0, value) if self.skip else value)

    def _take(self, stores: list[Store]) -> list[Store]:
        taken = [store for store in stores if store.value in self.ready]
        self.stores = [store for store in self.stores if store not in taken]
        return taken

    def _fold(self, reduction: Node) -> Store:
        buffer, slot = self._scratch_for(reduction)
        self.kept[reduction] = load(buffer, slot)
        return Store(buffer, reduction.args[0], slot, fold=reduction.op)

    def _scratch_for(self, node: Node) -> tuple[Buffer, int]:
        if node.extent <= Extent.TENSOR:
            return SCRATCH, self._new_slot()
        name = f"{node.extent.name.lower()}s {len(self.kept)}"
        return Buffer(Role.SCRATCH, name, node.extent, F64 if node.dtype.itemsize == 8 else F32), 0

    def _new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def _finish(self, index: int) -> Stage:
        skip = self.skip if index in self.skippable and self.stages[index] else None
        stage = Stage(self.extents[index], tuple(self.stages[index]), skip)

        def is_earlier(node: Node) -> bool:
            is_input = node.op == "load" and node.attr[0].role != Role.STATE
            if node.op == "const" or is_input:
                return False
            if node.extent == Extent.COLUMN and stage.is_pass:
                return node.op != "load"
            is_scalar = node.extent <= Extent.TENSOR
            return _is_cut(node) or (is_scalar and self.home.get(node, index) != index)

        new: dict[Node, Node] = {}
        for node in in_order(stage.roots, stop=is_earlier):
            if is_earlier(node):
                new[node] = self._read_back(node)
            else:
                new[node] = with_args(node, (new[arg] for arg in node.args))
        return stage.mapped(new.__getitem__)

    def _read_back(self, node: Node) -> Node:
        if node not in self.kept:
            buffer, slot = self._scratch_for(node)
            is_bits = (node.dtype, buffer.dtype) in ((I64, F64), (I32, F32))  # too many for a cast
            convert = Node.bitcast if is_bits else Node.cast
            self.stages[self.home[node]].append(Store(buffer, convert(node, buffer.dtype), slot))
            self.kept[node] = convert(load(buffer, slot), node.dtype)
        return self.kept[node]
