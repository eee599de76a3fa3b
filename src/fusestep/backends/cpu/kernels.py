"""The loops of the CPU kernels, around the arithmetic of a stage."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from typing import NamedTuple

from fusestep.backends.cpu.blocks import BlockBatch
from fusestep.backends.cpu.ir import Function, Value, vector, word
from fusestep.backends.cpu.jit import Target
from fusestep.backends.cpu.phases import MOST_PHASES, Phase, phases_of
from fusestep.backends.cpu.shares import claimed_chunks
from fusestep.backends.cpu.values import IN_C_LIBRARY, TYPES, Values, literal
from fusestep.backends.table import Column, column_of, row_length, tile_column
from fusestep.backends.tiling import Tile
from fusestep.compiler.elementary import FUNCTIONS, expanded, function_calls
from fusestep.compiler.program import ALONG_ROWS, Program, Stage, Store, Walk
from fusestep.language.graph import BLOCK, F64, Buffer, Extent, Node, Role

_BYTES_AHEAD = 256  # further ahead slowed the heavy rules
_BYTES_AHEAD_TO_REDUCE = 1024  # such a pass has few streams, and so goes through each quickly
_TENSORS_AHEAD = 8  # each has its scalars in an allocation of their own
_LONG_BATCH, _SHORT_BATCH = 16, 4  # blocks: a short row pays for all the lanes of a batch
_MOST_IN_PLACE = 24  # elementary functions: LLVM takes 20 ms for each that is spelled out


class Job(IntEnum):
    """The words of a stage's job."""

    SHARES = 0
    TENSORS = 1
    TABLE = 2
    OWNERS = 3  # for each chunk, its tensor
    PARTIALS = 4  # for each chunk, the result of each fold
    BACKWARDS = 5
    ROOM = 6  # for the sums of listed rows


class _Strip(NamedTuple):
    """The columns of a tile."""

    first: Value
    length: Value
    results: Value  # where its partial results for the rows start


def source(program: Program, stage: Stage, target: Target) -> str:
    if not stage.is_pass:
        return _scalar_stage(program, _expanded(stage, IN_C_LIBRARY))
    return Pass(program, stage, target, Function()).source()


def _expanded(stage: Stage, native: Iterable[str]) -> Stage:
    return expanded(
        stage, [*native, *(FUNCTIONS if function_calls(stage) > _MOST_IN_PLACE else ())]
    )


def _scalar_stage(program: Program, stage: Stage) -> str:
    f = Function()
    values, table = Values(f, lanes=0), f.read(f.job, Job.TABLE, "ptr")
    tensors = f.read(f.job, Job.TENSORS)

    def bases_of(tensor: Value) -> dict[Buffer, Value]:
        entry = f.at(table, "i64", f.mul(tensor, row_length(program)))
        return {x: f.read(entry, column_of(program, stage, x), "ptr") for x in stage.buffers}

    with f.loop(0, tensors) as tensor:
        for base in bases_of(f.least(f.add(tensor, _TENSORS_AHEAD), f.add(tensors, -1))).values():
            f.prefetch(base)
        bases = bases_of(tensor)
        for node in stage.nodes:
            if node.op == "load":
                buffer, slot = node.attr
                values[node] = values.load(node, f.at(bases[buffer], "double", slot))
            else:
                values[node] = values.compute(node)
        for store in stage.stores:
            values.store(store.buffer, store.value, f.at(bases[store.buffer], "double", store.slot))
    return str(f)


class Pass:
    """Each node is computed in the outermost loop that its extent allows."""

    def __init__(
        self, program: Program, stage: Stage, target: Target, f: Function, lanes: int | None = None
    ) -> None:
        self.elements = [x for x in stage.buffers if x.extent in ALONG_ROWS]
        self.blocks = [x for x in stage.buffers if x.extent == Extent.BLOCK]
        short = ("i8", "i16") if self.blocks else ("i16",)  # a block's codes are worked on as int16
        paired = all(TYPES[x.dtype] in short for x in self.elements)
        # Two registers at a time hide some latency, and more would spill.
        self.lanes = lanes = BLOCK if self.blocks else lanes or 2 * target.lanes
        can = {"block_max_below": True, "low_product": True, "short_nan": paired}
        can["gate"] = target.has_avx2 and lanes in (16, 4 * target.lanes)
        self.program, self.stage = program, _expanded(stage, [op for op in can if can[op]])
        self.phases = phases_of(self.stage)
        self.f, self.target = f, target
        self._only_reduces = all(store.fold for store in stage.stores)
        self.values = Values(f, lanes, paired)
        self.spare = {x: f.variable(vector(TYPES[x.dtype], lanes)) for x in self.elements}
        folds = (x for x in self.stage.stores if x.fold and x.buffer.extent != Extent.COLUMN)
        self.running = {x: f.variable(vector("double", lanes)) for x in folds}
        self.columns: dict[Buffer, Value] = {}  # where the tile's columns start in these buffers
        self._batch = _LONG_BATCH if program.walk in (Walk.FLAT, Walk.TILES) else _SHORT_BATCH
        turns = self._batch if self.blocks else MOST_PHASES
        self.rings = {
            node: f.variable(f"[{turns * (self._lanes_of(node) or 1)} x {TYPES[node.dtype]}]")
            for node in dict.fromkeys(x for phase in self.phases for x in phase.takes)
        }

    def source(self) -> str:
        f = self.f
        with self.chunks() as (chunk, entry):
            start, end = self.enter(chunk, entry)
            if self.program.walk == Walk.FLAT:
                self._segment(start, f.binary("sub", end, start), f.binary("udiv", start, BLOCK))
            elif self.program.walk == Walk.TILES:
                with f.when(f.less(start, end)):
                    self._tile(entry, start)
            else:
                with f.loop(start, end) as row:
                    self._row(row, row)
        return str(f)

    def clear_spares(self) -> None:
        for buffer, spare in self.spare.items():
            self.f.store(Value(vector(TYPES[buffer.dtype], self.lanes), "zeroinitializer"), spare)

    @contextmanager
    def chunks(self, width: int | None = None) -> Iterator[tuple[Value, Value]]:
        """Writes a thread's loop over chunks. Yields each, with its tensor's row of the table.

        With a width, it passes over the chunks of tensors that have another.
        """
        f = self.f
        self.clear_spares()
        shares, table, owners, partials = (
            f.read(f.job, x, "ptr") for x in (Job.SHARES, Job.TABLE, Job.OWNERS, Job.PARTIALS)
        )
        backwards = f.binary("icmp ne", f.read(f.job, Job.BACKWARDS), 0)
        with claimed_chunks(f, shares, backwards) as chunk, ExitStack() as stack:
            entry = f.at(table, "i64", f.mul(f.read(owners, chunk), row_length(self.program)))
            if width is not None:
                stack.enter_context(f.when(f.binary("icmp eq", f.read(entry, Column.WIDTH), width)))
            yield chunk, entry
            folds = self.stage.folds(Extent.TENSOR)
            for i, store in enumerate(folds):
                place = f.add(f.mul(chunk, len(folds)), i)
                f.store(self._folded(store), f.at(partials, "double", place))

    def enter(self, chunk: Value, entry: Value, width: int | None = None) -> tuple[Value, Value]:
        """Computes what is the same for a whole chunk. Returns the range of its units."""
        f, stage = self.f, self.stage
        self.words = {
            x: f.read(entry, x, "ptr" if x in (Column.IDS, Column.PLACES) else "i64")
            for x in Column
        }
        if width is not None:
            self.words[Column.WIDTH] = word(width)
        self.bases = {
            x: f.read(entry, column_of(self.program, stage, x), "ptr") for x in stage.buffers
        }
        span = self.words[Column.SPAN]
        start = f.mul(f.binary("sub", chunk, self.words[Column.FIRST]), span)
        end = f.least(f.add(start, span), self.words[Column.COUNT])
        self._compute((Extent.SHARED, Extent.TENSOR), self._address)
        ramps = [x for x in stage.nodes if x.op == "ramp"]
        self.rises = {x: f.mul(self.values.spread(x.args[1]), self.values.positions) for x in ramps}
        if stage.skip:
            end = f.select(self.values[stage.skip], start, end)
        self._restart(Extent.TENSOR)
        return start, end

    def _tile(self, entry: Value, number: Value) -> None:
        f, width = self.f, self.words[Column.WIDTH]
        words = {x: f.read(entry, tile_column(self.program, x)) for x in Tile}

        def piece(number: Value, size: Tile, whole: Value) -> tuple[Value, Value]:
            start = f.mul(number, words[size])
            return start, f.least(f.add(start, words[size]), whole)

        strip, number = (f.binary(op, number, words[Tile.STRIPS]) for op in ("urem", "udiv"))
        band, group = (f.binary(op, number, words[Tile.BANDS]) for op in ("urem", "udiv"))
        left, right = piece(strip, Tile.STRIP, width)
        columns = _Strip(left, f.binary("sub", right, left), f.mul(strip, self.words[Column.ROWS]))
        rows = piece(band, Tile.BAND, words[Tile.HEIGHT])
        results = f.mul(band, f.mul(words[Tile.MATRICES], width))
        with f.loop(*piece(group, Tile.GROUP, words[Tile.MATRICES])) as matrix:
            self._compute((Extent.MATRIX,), lambda buffer, _: self._address(buffer, matrix))
            first = f.add(f.mul(matrix, width), left)
            for buffer in (x for x in self.elements if x.extent == Extent.COLUMN):
                place = f.add(first, results) if buffer in self.stage.writes else first
                self.columns[buffer] = self._address(buffer, place)
            for store in self.stage.folds(Extent.COLUMN):
                with f.loop(0, columns.length) as i:
                    place = f.at(self.columns[store.buffer], "double", i)
                    f.store(literal(store.neutral, F64), place)
            above = f.mul(matrix, words[Tile.HEIGHT])
            with f.loop(f.add(above, rows[0]), f.add(above, rows[1])) as row:
                self._row(row, row, columns)

    def _row(self, row: Value, position: Value, strip: _Strip | None = None) -> None:
        f, width = self.f, self.words[Column.WIDTH]

        def address(buffer: Buffer, slot: int) -> Value:
            return self._address(buffer, position if buffer.role == Role.SCRATCH else row)

        self._compute((Extent.ROW,), address)
        self._restart(Extent.ROW)
        blocks_per_row = f.binary("udiv", f.add(width, BLOCK - 1), BLOCK)
        first, block = f.mul(row, width), f.mul(row, blocks_per_row)
        if strip:
            first, width = f.add(first, strip.first), strip.length
            block = f.add(block, f.binary("udiv", strip.first, BLOCK))
            position = f.add(strip.results, row)
        self._segment(first, width, block)
        for store in self.stage.plain_stores(Extent.ROW):
            self.values.store(store.buffer, store.value, address(store.buffer, 0))
        for store in self.stage.folds(Extent.ROW):
            f.store(self._folded(store), address(store.buffer, 0))

    def _segment(self, first: Value, length: Value, first_block: Value) -> None:
        """Whole vectors in place, then the tail in a copy, through the very same instructions.

        Masked loads would need a second body, and AVX2 has none for 8 and 16 bits.
        """
        f, lanes = self.f, self.lanes
        whole, rest = f.binary("and", length, -lanes), f.binary("and", length, lanes - 1)
        starts = {x: self._start_of(x, first) for x in self.elements}

        def copy_tail(buffer: Buffer, inwards: bool) -> None:
            self._copy_tail(buffer, f.at(starts[buffer], TYPES[buffer.dtype], whole), rest, inwards)

        with f.loop(0, f.add(f.least(rest, 1), 1)) as round:
            is_tail = f.binary("icmp ne", round, 0)
            with f.when(is_tail):
                for buffer in self.elements:
                    copy_tail(buffer, inwards=True)
            bases = {x: f.select(is_tail, self.spare[x], starts[x]) for x in self.elements}
            done = f.select(is_tail, whole, 0)
            in_use = f.select(is_tail, rest, lanes)
            valid = f.splat(f.convert("trunc", in_use, "i32"), lanes)
            self.mask = f.binary("icmp slt", self.values.positions, valid)
            before = self._set_aside()
            count = f.select(is_tail, lanes, whole)
            block = f.add(first_block, f.binary("udiv", done, BLOCK))
            vectors = self._batched(count, block, in_use) if self.blocks else self._staggered(count)
            for phase, i in vectors:
                column = f.add(done, i)
                places = {x: f.at(bases[x], TYPES[x.dtype], i) for x in self.elements}
                self.first_index = f.add(first, column)
                self._vector(phase, places, i)
            self._take_back(before)
            with f.when(is_tail):
                for buffer in self.elements:
                    if buffer in self.stage.writes:
                        copy_tail(buffer, inwards=False)

    def _copy_tail(self, buffer: Buffer, tail: Value, length: Value, inwards: bool) -> None:
        ends = [self.spare[buffer], tail][:: 1 if inwards else -1]
        size, plain = self.f.mul(length, buffer.dtype.itemsize), Value("i1", "0")
        self.f.call("void", "llvm.memcpy.p0.p0.i64", *ends, size, plain)

    def _staggered(self, length: Value) -> Iterator[tuple[Phase, Value]]:
        """Writes a loop in which each phase runs one vector behind the one before."""
        f, lanes = self.f, self.lanes
        with f.loop(0, f.add(length, (len(self.phases) - 1) * lanes), lanes) as lead:
            for lag, phase in enumerate(self.phases):
                i = f.add(lead, -lag * lanes)
                with f.when(f.less(i, length)):
                    yield phase, i

    def _batched(
        self, length: Value, first_block: Value, in_use: Value
    ) -> Iterator[tuple[Phase, Value]]:
        """Writes a loop in which each phase goes through a batch of blocks before the next does."""
        f, batch = self.f, BlockBatch(self._batch, self.values, self.rings)
        with f.loop(0, length, self._batch * BLOCK) as start:
            count = f.least(f.binary("udiv", f.binary("sub", length, start), BLOCK), self._batch)
            block = f.add(first_block, f.binary("udiv", start, BLOCK))
            for phase in self.phases:
                if phase.extent == Extent.BLOCK:
                    places = {x: self._address(x, block) for x in self.blocks}
                    batch.write(phase, places, count, in_use)
                    continue
                with f.loop(0, count) as self._block:
                    yield phase, f.add(start, f.mul(self._block, BLOCK))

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

    def _vector(self, phase: Phase, places: dict[Buffer, Value], i: Value) -> None:
        f, values = self.f, self.values

        def in_ring(node: Node) -> Value:
            place = turn if node.extent == Extent.ELEMENT else self._block
            return f.at(self.rings[node], TYPES[node.dtype], place)

        if phase is next(x for x in self.phases if x.extent == Extent.ELEMENT):
            self._prefetch(places)
        if self.blocks:
            turn = f.mul(self._block, BLOCK)
        else:
            turn = f.binary("and", i, MOST_PHASES * self.lanes - 1)
        for node in phase.takes:
            values[node] = f.load(vector(TYPES[node.dtype], self._lanes_of(node)), in_ring(node))
        for node in phase.nodes:
            values[node] = self._value(node, lambda buffer, _: places[buffer])
            if node in self.rings:
                f.store(values[node], in_ring(node))
        self._store(phase.stores, places)

    def _prefetch(self, places: dict[Buffer, Value]) -> None:
        """Amid arithmetic, the processor looks too little ahead."""
        ahead = _BYTES_AHEAD_TO_REDUCE if self._only_reduces else _BYTES_AHEAD
        for buffer in self.elements:
            if buffer not in self.columns:
                self.f.prefetch(self.f.at(places[buffer], "i8", ahead))

    def _store(self, stores: Sequence[Store], places: dict[Buffer, Value]) -> None:
        f, values = self.f, self.values
        for store in stores:
            if store.fold:
                place = self.running.get(store) or places[store.buffer]  # a column's is in memory
                running = f.load(vector("double", self.lanes), place)
                f.store(values.accumulate(store.fold, running, store.value), place)
            else:
                values.store(store.buffer, store.value, places[store.buffer])

    def _compute(self, extents: tuple[Extent, ...], place: Callable[[Buffer, int], Value]) -> None:
        for node in self.stage.nodes:
            if node.extent in extents:
                self.values[node] = self._value(node, place)

    def _value(self, node: Node, place: Callable[[Buffer, int], Value]) -> Value:
        f = self.f
        if node.op == "load":
            return self.values.load(node, place(*node.attr))
        if node.op == "ramp":
            start, slope = (self.values[arg] for arg in node.args)
            first = f.add(start, f.mul(slope, f.convert("trunc", self.first_index, "i32")))
            return f.add(f.splat(first, self.lanes), self.rises[node])
        return self.values.compute(node)

    def _lanes_of(self, node: Node) -> int:
        return self.lanes if node.extent == Extent.ELEMENT else 0

    def _address(self, buffer: Buffer, offset: Value | int) -> Value:
        return self.f.at(self.bases[buffer], TYPES[buffer.dtype], offset)

    def _start_of(self, buffer: Buffer, first: Value) -> Value:
        return self.columns.get(buffer) or self._address(buffer, first)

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
