"""The loops of the CPU kernels, around the arithmetic of a stage."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

from fusestep.backends.cpu.ir import Function, Value, vector
from fusestep.backends.cpu.values import IN_C_LIBRARY, TYPES, Values, literal
from fusestep.backends.table import Column, column_of, row_length
from fusestep.compiler.elementary import expanded
from fusestep.compiler.program import Program, Stage, Store, Walk
from fusestep.language.graph import BLOCK, F64, Buffer, Extent, Node, Role

_ROWS_AHEAD = 6  # of a sparse gradient, whose memory is asked for before it is needed
_BYTES_AHEAD = 1024
_CACHE_LINE = 64


class Job(IntEnum):
    """The words of a stage's job. A scalar stage's chunks are its tensors."""

    NEXT = 0
    CHUNKS = 1
    TABLE = 2
    OWNERS = 3  # for each chunk, its tensor
    PARTIALS = 4  # for each chunk, the result of each fold
    BACKWARDS = 5


def source(program: Program, stage: Stage, lanes: int) -> str:
    if not stage.is_pass:
        return _scalar_stage(program, expanded(stage, IN_C_LIBRARY))
    return _Pass(program, stage, lanes).source()


def _scalar_stage(program: Program, stage: Stage) -> str:
    f = Function()
    values, table = Values(f, lanes=0), f.read(f.job, Job.TABLE, "ptr")
    with f.loop(0, f.read(f.job, Job.CHUNKS)) as tensor:
        entry = f.at(table, "i64", f.mul(tensor, row_length(program)))
        bases = {x: f.read(entry, column_of(program, x), "ptr") for x in stage.buffers}
        for node in stage.nodes:
            if node.op == "load":
                buffer, slot = node.attr
                values[node] = values.load(buffer, f.at(bases[buffer], "double", slot))
            else:
                values[node] = values.compute(node)
        for store in stage.stores:
            values.store(store.buffer, store.value, f.at(bases[store.buffer], "double", store.slot))
    return str(f)


class _Pass:
    """Each node is computed in the outermost loop that its extent allows."""

    def __init__(self, program: Program, stage: Stage, lanes: int) -> None:
        self.elements = [x for x in stage.buffers if x.extent == Extent.ELEMENT]
        self.blocks = [x for x in stage.buffers if x.extent == Extent.BLOCK]
        paired = all(TYPES[x.dtype] == "i16" for x in self.elements)
        self.program, self.stage = program, expanded(stage, ["short_nan"] if paired else [])
        stage = self.stage
        # Several registers at a time hide the latency of roots and divisions.
        self.lanes = lanes = BLOCK if self.blocks or paired else 2 * lanes
        self.f = Function()
        self.values = Values(self.f, lanes, paired)
        self.spare = {x: self.f.variable(vector(TYPES[x.dtype], lanes)) for x in self.elements}
        self.running = {x: self.f.variable(vector("double", lanes)) for x in stage.stores if x.fold}

    def source(self) -> str:
        f = self.f
        for buffer, spare in self.spare.items():
            f.store(Value(vector(TYPES[buffer.dtype], self.lanes), "zeroinitializer"), spare)
        # Read once: the line that holds the job changes hands at every claim.
        table, owners, partials = (
            f.read(f.job, x, "ptr") for x in (Job.TABLE, Job.OWNERS, Job.PARTIALS)
        )
        last = f.add(f.read(f.job, Job.CHUNKS), -1)
        backwards = f.binary("icmp ne", f.read(f.job, Job.BACKWARDS), 0)
        with f.claimed_chunks() as claimed:
            chunk = f.select(backwards, f.binary("sub", last, claimed), claimed)
            entry = f.at(table, "i64", f.mul(f.read(owners, chunk), row_length(self.program)))
            self._chunk(chunk, entry)
            folds = self.stage.folds(Extent.TENSOR)
            for i, store in enumerate(folds):
                place = f.add(f.mul(chunk, len(folds)), i)
                f.store(self._folded(store), f.at(partials, "double", place))
        return str(f)

    def _chunk(self, chunk: Value, entry: Value) -> None:
        f, stage = self.f, self.stage
        self.words = {
            x: f.read(entry, x, "ptr" if x in (Column.IDS, Column.SOURCES) else "i64")
            for x in Column
        }
        self.bases = {x: f.read(entry, column_of(self.program, x), "ptr") for x in stage.buffers}
        span = self.words[Column.SPAN]
        start = f.mul(f.binary("sub", chunk, self.words[Column.FIRST]), span)
        end = f.least(f.add(start, span), self.words[Column.COUNT])
        self._compute((Extent.SHARED, Extent.TENSOR), self._address)
        if stage.skip:
            end = f.select(self.values[stage.skip], start, end)
        self._restart(Extent.TENSOR)
        if self.program.walk == Walk.FLAT:
            self._segment(start, f.binary("sub", end, start), f.binary("udiv", start, BLOCK))
            return
        with f.loop(start, end) as position:
            if self.program.walk.is_sparse:
                self._listed_row(position)
            else:
                self._row(position, position)

    def _listed_row(self, position: Value) -> None:
        """The first position of an id does all the work of that row, so no two threads share it."""
        f, ids, count = self.f, self.words[Column.IDS], self.words[Column.COUNT]
        row = f.read(ids, position)
        is_first = f.binary("xor", f.has_id(ids, f.add(position, -1), count, row), 1)
        with f.when(f.binary("and", is_first, f.less(row, self.words[Column.ROWS]))):
            self._prefetch(f.least(f.add(position, _ROWS_AHEAD), f.add(count, -1)))
            if self.program.walk == Walk.SUMMED_ROWS:
                self._row(row, position)
                return
            with f.counting(position, lambda entry: f.has_id(ids, entry, count, row)) as entry:
                self._row(row, entry)

    def _prefetch(self, position: Value) -> None:
        f, width = self.f, self.words[Column.WIDTH]
        first = f.mul(f.read(self.words[Column.IDS], position), width)
        for buffer in self.elements:
            start = self._start_of(buffer, first, position)
            size = f.least(f.mul(width, buffer.dtype.itemsize), 8 * _CACHE_LINE)
            with f.loop(0, size, _CACHE_LINE) as byte:
                f.prefetch(f.at(start, "i8", byte))

    def _row(self, row: Value, position: Value) -> None:
        f, width = self.f, self.words[Column.WIDTH]

        def address(buffer: Buffer, slot: int) -> Value:
            return self._address(buffer, position if buffer.role == Role.SCRATCH else row)

        self._compute((Extent.ROW,), address)
        self._restart(Extent.ROW)
        blocks_per_row = f.binary("udiv", f.add(width, BLOCK - 1), BLOCK)
        self._segment(f.mul(row, width), width, f.mul(row, blocks_per_row), position)
        for store in self.stage.plain_stores(Extent.ROW):
            self.values.store(store.buffer, store.value, address(store.buffer, 0))
        for store in self.stage.folds(Extent.ROW):
            f.store(self._folded(store), address(store.buffer, 0))

    def _segment(
        self, first: Value, length: Value, first_block: Value, position: Value | None = None
    ) -> None:
        """Whole vectors in place, then the tail in a copy, through the very same instructions.

        Masked loads would need a second body, and AVX2 has none for 8 and 16 bits.
        """
        f, lanes = self.f, self.lanes
        whole, rest = f.binary("and", length, -lanes), f.binary("and", length, lanes - 1)
        starts = {x: self._start_of(x, first, position) for x in self.elements}

        def copy_tail(buffer: Buffer, inwards: bool) -> None:
            ends = [self.spare[buffer], f.at(starts[buffer], TYPES[buffer.dtype], whole)]
            size, plain = f.mul(rest, buffer.dtype.itemsize), Value("i1", "0")
            f.call("void", "llvm.memcpy.p0.p0.i64", *ends[:: 1 if inwards else -1], size, plain)

        with f.loop(0, f.add(f.least(rest, 1), 1)) as round:
            is_tail = f.binary("icmp ne", round, 0)
            with f.when(is_tail):
                for buffer in self.elements:
                    copy_tail(buffer, inwards=True)
            bases = {x: f.select(is_tail, self.spare[x], starts[x]) for x in self.elements}
            done = f.select(is_tail, whole, 0)
            valid = f.splat(f.convert("trunc", f.select(is_tail, rest, lanes), "i32"), lanes)
            self.mask = f.binary("icmp slt", self.values.positions, valid)
            before = self._set_aside()
            with f.loop(0, f.select(is_tail, lanes, whole), lanes) as i:
                column = f.add(done, i)
                block = f.add(first_block, f.binary("udiv", column, BLOCK))
                places = {x: f.at(bases[x], TYPES[x.dtype], i) for x in self.elements}
                places |= {x: self._address(x, block) for x in self.blocks}
                self.first_index = f.add(first, column)
                # Between roots and divisions, the processor does not look far enough ahead.
                for buffer in () if self.program.walk.is_sparse else self.elements:
                    f.prefetch(f.at(places[buffer], "i8", _BYTES_AHEAD))
                self._vector(places)
            self._take_back(before)
            with f.when(is_tail):
                for buffer in self.elements:
                    if buffer in self.stage.writes:
                        copy_tail(buffer, inwards=False)

    def _set_aside(self) -> dict[Store, Value]:
        """Each round folds on its own, so that the tail's mask stays out of the loop."""
        before = {store: self._running(store) for store in self.running}
        self._restart(Extent.TENSOR)
        self._restart(Extent.ROW)
        return before

    def _take_back(self, before: dict[Store, Value]) -> None:
        for store, running in self.running.items():
            assert store.fold
            valid = self.f.select(self.mask, self._running(store), self._neutral(store))
            self.f.store(self.values.combine(store.fold, before[store], valid), running)

    def _vector(self, places: dict[Buffer, Value]) -> None:
        f, values = self.f, self.values
        self._compute((Extent.BLOCK, Extent.ELEMENT), lambda buffer, _: places[buffer])
        for store, running in self.running.items():
            assert store.fold
            f.store(values.accumulate(store.fold, self._running(store), store.value), running)
        for store in self.stage.plain_stores(Extent.BLOCK, Extent.ELEMENT):
            values.store(store.buffer, store.value, places[store.buffer])

    def _compute(self, extents: tuple[Extent, ...], place: Callable[[Buffer, int], Value]) -> None:
        for node in self.stage.nodes:
            if node.extent in extents:
                self.values[node] = self._value(node, place)

    def _value(self, node: Node, place: Callable[[Buffer, int], Value]) -> Value:
        f = self.f
        if node.op == "load":
            return self.values.load(node.attr[0], place(*node.attr))
        if node.op == "index":
            first = f.splat(f.convert("trunc", self.first_index, "i32"), self.lanes)
            return f.add(first, self.values.positions)
        if node.op == "block_max":
            sizes = self.values.spread(node.args[0])
            sizes = f.select(self.mask, sizes, Value(sizes.type, "zeroinitializer"))
            return self.values.fold_lanes(node.op, sizes)
        return self.values.compute(node)

    def _address(self, buffer: Buffer, offset: Value | int) -> Value:
        return self.f.at(self.bases[buffer], TYPES[buffer.dtype], offset)

    def _start_of(self, buffer: Buffer, first: Value, position: Value | None) -> Value:
        if position and buffer.role == Role.GRAD and self.program.walk.is_sparse:
            return self.f.read(self.words[Column.SOURCES], position, "ptr")
        return self._address(buffer, first)

    def _neutral(self, store: Store) -> Value:
        return self.f.splat(literal(store.neutral, F64), self.lanes)

    def _restart(self, extent: Extent) -> None:
        for store in self.stage.folds(extent):
            self.f.store(self._neutral(store), self.running[store])

    def _folded(self, store: Store) -> Value:
        assert store.fold
        return self.values.fold_lanes(store.fold, self._running(store))

    def _running(self, store: Store) -> Value:
        return self.f.load(vector("double", self.lanes), self.running[store])
