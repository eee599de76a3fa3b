"""Cuts a graph at its reductions, totals and matrix functions, into stages.

A scalar is computed once, as early as it can be, and reaches later stages through scratch
memory. An element is never kept: a later pass computes it again, and so only the last one stores,
except for a state that no later pass needs.
Values for rows and matrices are computed again too. Those for columns would be computed again in
every row, so a stage over the columns leaves them in scratch memory for the passes.

Matrix functions are the exception: passes leave their arguments in scratch memory, and find their
results there. That memory serves a few tensors at a time, so all totals come before it.
Matrices with other sides than the parameter's have stages of their own, of all these kinds.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from fusestep.compiler.program import SCRATCH, Domain, MatrixStage, Program, Stage, Store, Walk
from fusestep.language.graph import (
    F32,
    F64,
    I32,
    I64,
    Buffer,
    Extent,
    Node,
    Role,
    Sides,
    in_order,
    load,
    select,
    with_args,
)
from fusestep.language.stacking import Product
from fusestep.language.trace import RuleError

MAX_CHAIN = 32  # each link is another launch, and a pass repeats the work of all before it


def split(
    stores: Sequence[Store],
    totals: Mapping[Buffer, Node],
    skip: Node | None,
    reports: Mapping[str, Node] | None = None,
) -> Program:
    """The program walks flat memory, until the caller has chosen a walk from what it uses.

    A program with reports leaves out no pass, so its stores have to heed `skip` themselves.
    """
    return _Splitter(stores, totals, skip, reports or {}).program()


def _is_cut(node: Node) -> bool:
    """Whether its argument is computed in one stage, and its result used in later ones."""
    return node.op in ("sum", "max", "result")


class _Splitter:
    def __init__(
        self,
        stores: Sequence[Store],
        totals: Mapping[Buffer, Node],
        skip: Node | None,
        reports: Mapping[str, Node],
    ) -> None:
        self.reports = {name: slot for slot, name in enumerate(reports)}
        stores = [*stores, *(Store(SCRATCH, x, self.reports[name]) for name, x in reports.items())]
        self.stores, self.totals, self.skip = stores, dict(totals), skip
        roots = [*(store.value for store in stores), *totals.values(), *([skip] if skip else [])]
        self.nodes = in_order(roots)
        self.uncalled = [x for x in self.nodes if x.op == "matrix"]
        # What something else than a matrix function uses.
        self.in_kernels = {*roots, *(x for y in self.nodes if y.op != "argument" for x in y.args)}
        self.arguments: dict[tuple[Node, Sides], Buffer] = {}
        self.stages: list[list[Store]] = []
        self.domains: list[Domain] = []  # of each stage
        self.matrix_stages: dict[int, MatrixStage] = {}
        self.skippable: set[int] = set()
        self.slots = len(reports)
        self.terms: dict[Buffer, tuple[int, int]] = {}
        self.ready: set[Node] = set()
        self.home: dict[Node, int] = {}  # the stage that computes a scalar, or a column's value
        self.kept: dict[Node, Node] = {}  # how later stages read a value back

    def program(self) -> Program:
        links: Counter[bool] = Counter()
        while self._add_scalar_stage() or self._add_short_reductions() or self._add_passes():
            links[self.domains[-1].extent in (Extent.TENSOR, Extent.ELEMENT)] += 1
            if links[True] > MAX_CHAIN + 1 or links[False] > MAX_CHAIN:  # the last pass is no link
                raise RuleError(
                    f"too many reductions and totals that each wait for the one before; the limit "
                    f"is {MAX_CHAIN}"
                )
        if self._is_waiting():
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
        used = [i for i in sorted(built) if built[i].stores]
        terms = {total: (used.index(i), slot) for total, (i, slot) in self.terms.items()}
        return Program(tuple(built[i] for i in used), Walk.FLAT, self.slots, terms, self.reports)

    def _add(self, extent: Extent, stores: list[Store], sides: Sides = None) -> int:
        self.stages.append(stores)
        self.domains.append(Domain(extent, sides))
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
        scalars = [x for x in self.stores if x.buffer.extent == Extent.TENSOR]
        stage = [] if self.uncalled else self._take(scalars)
        ready = [x for x, term in self.totals.items() if term in self.ready and x not in self.terms]
        for total in ready:
            self.terms[total] = (here, self.slots)
            stage.append(Store(SCRATCH, self.totals[total], self._new_slot()))
        self._add(Extent.TENSOR, stage)
        return bool(ready)

    def _can_compute(self, node: Node) -> bool:
        if _is_cut(node) or node.op in ("argument", "matrix"):
            return node in self.kept
        if node.op == "load" and node.attr[0].role == Role.TOTAL:
            return node.attr[0] in self.terms
        return self.ready.issuperset(node.args)

    def _reductions(self) -> list[Node]:
        return [x for x in self.nodes if x.op in ("sum", "max") and x not in self.kept]

    def _is_waiting(self) -> bool:
        return bool(self.uncalled or self._reductions())

    def _folds(self, source: Extent) -> defaultdict[Sides, list[Store]]:
        stages = defaultdict[Sides, list[Store]](list)
        for node in self._reductions():
            if node.attr == source and node.args[0] in self.ready:
                stages[node.sides].append(self._fold(node))
        return stages

    def _add_short_reductions(self) -> bool:
        """Those of values for matrices, rows or columns. They go first, as a pass may need them."""
        before = len(self.stages)
        for source in (Extent.MATRIX, Extent.ROW, Extent.COLUMN):
            for sides, stage in self._folds(source).items():
                self._add(source, stage, sides)
        return len(self.stages) > before

    def _add_passes(self) -> bool:
        passes, calls = self._folds(Extent.ELEMENT), self._calls_due()
        functions = self._matrix_stage(calls, passes) if calls else None
        written = (Extent.ROW, Extent.BLOCK, Extent.ELEMENT)
        elements = [x for x in self.stores if x.buffer.extent in written]
        needed = [*(store.value for store in elements), *([self.skip] if self.skip else [])]
        is_last = not (calls or self._is_waiting()) and self.ready.issuperset(needed)
        last = self._take(elements) if is_last else []
        for store in last or self._take(self._finished_by(passes.get(None, []))):
            passes[store.buffer.sides].append(store)
        for sides, stage in passes.items():
            before = self._add(Extent.COLUMN, [], sides)
            columns = (x for x in self.ready if (x.extent, x.sides) == (Extent.COLUMN, sides))
            self.home = dict.fromkeys(columns, before) | self.home
            here = self._add(Extent.ELEMENT, stage, sides)
            self.skippable |= {here} if stage[-1] in last else set()
        if functions:
            self.matrix_stages[self._add(functions.extent, [])] = functions
        return bool(passes or calls)

    def _finished_by(self, folds: list[Store]) -> list[Store]:
        """The states that a pass reads to reduce a tensor, and that no later one has to read."""
        may_fail = self.skip or any(x.op == "matrix" for x in self.nodes)
        if may_fail or not any(x.buffer.extent == Extent.TENSOR for x in folds):
            return []
        at_hand = self._read_for(x.value for x in folds)
        states = (x for x in self.stores if x.buffer.role == Role.STATE and x.value in self.ready)
        early = [x for x in states if {x.buffer, *self._read_for([x.value])} <= at_hand]
        for _ in range(len(early)):  # one that has to wait may read another
            later = [*self._reductions(), *(x.value for x in self.stores if x not in early)]
            early = [x for x in early if x.buffer not in self._read_for(later)]
        return early

    def _read_for(self, values: Iterable[Node]) -> set[Buffer]:
        nodes = in_order(values, stop=self.kept.__contains__)
        return {x.attr[0] for x in nodes if x.op == "load" and x.extent >= Extent.BLOCK}

    def _calls_due(self) -> list[Node]:
        """Those whose arguments the next passes can write, or that follow one of them directly."""
        due: list[Node] = []
        for call in self.uncalled if len(self.terms) == len(self.totals) else ():
            values = (argument.args[0] for argument in call.args)
            if all(x in self.ready or (x.op == "result" and x.args[0] in due) for x in values):
                due.append(call)
        self.uncalled = [x for x in self.uncalled if x not in due]
        return due

    def _matrix_stage(self, calls: list[Node], passes: dict[Sides, list[Store]]) -> MatrixStage:
        """Adds its arguments to the passes. Results that only it uses stay PyTorch's tensors."""
        later = {(x.args[0], x.sides) for call in self.uncalled for x in call.args}
        new: dict[Node, Node] = {}
        spare: dict[Buffer, None] = {}  # arguments that no later stage needs
        stores = []
        for node in in_order(calls, stop=self.ready.__contains__):
            if node.op == "argument" and (value := node.args[0]) in self.ready:
                new[node] = with_args(node, [self._argument(value, node.sides, passes)])
                if (key := (value, node.sides)) in self.arguments and key not in later:
                    spare[self.arguments[key]] = None
            elif node not in self.ready:
                new[node] = with_args(node, map(new.__getitem__, node.args))
        for node in (x for x in self.nodes if x.op == "result" and x.args[0] in calls):
            if node in self.in_kernels or (node, node.sides) in later:
                # A product writes straight into its buffer, so that cannot be an argument's.
                fitting = (x for x in spare if x.sides == node.sides)
                reused = None if node.args[0].attr == Product() else next(fitting, None)
                spare.pop(buffer := reused or self._scratch_for(node)[0], None)
                self.kept[node] = load(buffer)
                stores.append(Store(buffer, with_args(node, [new[node.args[0]]])))
        return MatrixStage(stores=tuple(stores))

    def _argument(self, value: Node, sides: Sides, passes: dict[Sides, list[Store]]) -> Node:
        """A skipped step gives the functions zeros, since a NaN might make them raise."""
        if value.op == "result" and value.sides == sides:
            return self.kept[value]
        if (value, sides) not in self.arguments:
            name = f"argument {len(self.arguments)}"
            buffer = Buffer(Role.SCRATCH, name, Extent.ELEMENT, value.dtype, sides)
            self.arguments[value, sides] = buffer
            passes[sides].append(Store(buffer, select(self.skip, 0, value) if self.skip else value))
        return load(self.arguments[value, sides])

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
        dtype = F64 if node.dtype.itemsize == 8 else F32
        return Buffer(Role.SCRATCH, name, node.extent, dtype, node.sides), 0

    def _new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def _finish(self, index: int) -> Stage:
        is_skippable = index in self.skippable and self.stages[index] and not self.reports
        skip = self.skip if is_skippable else None
        extent, sides = self.domains[index]
        stage = Stage(extent, tuple(self.stages[index]), skip, sides)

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
