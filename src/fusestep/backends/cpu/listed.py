"""The passes over the rows that a sparse gradient lists, which sum duplicates on their way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import llvmlite.binding as llvm
import torch

from fusestep.backends.cpu.ir import Function, Value, integers, mangled, vector, word
from fusestep.backends.cpu.jit import Target, optimized
from fusestep.backends.cpu.kernels import Pass
from fusestep.backends.cpu.sums import Sums
from fusestep.backends.cpu.values import TYPES, literal
from fusestep.backends.table import FAN_IN, Column, Listed, tile_column
from fusestep.compiler.program import Program, Stage, Walk
from fusestep.language.graph import Buffer, Extent, Role

_AHEAD = 16  # entries, whose memory is asked for before it is needed
_LEVEL = 2  # of the cache that they go to, which can wait for more lines at once than the first
_NARROW = 16  # columns, below which a vector takes several rows under a mask
_BATCH = 4096  # rows whose vectors are queued at a time
_CACHE_LINE = 64
_MOST_AHEAD = 8 * _CACHE_LINE  # of one row


class Traits(NamedTuple):
    """What a kernel takes for granted of its gradients."""

    dtype: torch.dtype  # of the values
    width: int | None = None  # it leaves tensors of any other width alone
    zeros: tuple[Listed, ...] = ()  # words that are zero for every tensor
    are_masks: bool = False


def passes_at(program: Program, index: int) -> Sequence[Stage]:
    """Those that run when this one is due.

    A pass that only reduces rows runs inside the next, row by row, so that each gradient is summed
    once. That takes a whole program: otherwise another part may come between the two.
    """
    stages = program.stages
    stored = {(x.buffer, x.slot) for stage in stages for x in stage.stores}
    loaded = {x.attr for stage in stages for x in stage.nodes if x.op == "load"}
    is_whole = all(buffer.role != Role.SCRATCH for buffer, _ in loaded - stored)

    def joins_next(i: int) -> bool:
        are_passes = is_whole and 0 <= i < len(stages) - 1 and stages[i + 1].is_pass
        return are_passes and len(stages[i].folds(Extent.ROW)) == len(stages[i].stores)

    first = index
    while joins_next(first - 1):
        first -= 1
    return () if joins_next(index) else stages[first : index + 1]


def source(program: Program, stages: Sequence[Stage], traits: Traits, target: Target) -> str:
    f = Function()
    passes = [_ListedPass(program, stage, target, f, traits) for stage in stages]
    walk = _Walk(passes, traits, target)
    for earlier in passes[:-1]:
        earlier.clear_spares()
    with passes[-1].chunks(traits.width) as (chunk, entry):
        *_, (start, end) = [x.enter(chunk, entry, traits.width) for x in passes]
        with f.when(f.less(start, end)):
            walk.write(entry, start, end)
    return str(f) if traits.width is None else _simplified(str(f), target)


def _simplified(source: str, target: Target) -> str:
    """A known width lets LLVM unroll a row's loops and drop its tail. No result changes."""
    machine = target.machine()
    module, options = optimized(source, machine), llvm.create_pipeline_tuning_options(2)
    options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return str(module)


class _ListedPass(Pass):
    def __init__(
        self, program: Program, stage: Stage, target: Target, f: Function, traits: Traits
    ) -> None:
        """Takes short vectors, unless that would change the order of a sum.

        A masked move waits for every cache line that it spans, even one in which it has no lane.
        """
        extents = {x.extent for x in stage.nodes} | {x.extent for x in stage.buffers}
        has_folds = any(x.fold for x in stage.stores)
        self.is_elementwise = not (has_folds or extents & {Extent.ROW, Extent.BLOCK})
        self.is_narrow = self.is_elementwise and 0 < (traits.width or 0) < _NARROW
        self._lanes_in_use: Value | None = None
        super().__init__(program, stage, target, f, target.lanes if self.is_elementwise else None)

    def update_lanes(self, first: Value, mask: Value, gradient: Value) -> None:
        """Some of the elements of one vector, which go the way of a tail."""
        self._gradient, self._lanes_in_use = gradient, mask
        self._segment(first, word(1), first)

    def update(self, row: Value, rows: Value, unit: Value, gradient: Value) -> None:
        """Several rows only if the pass treats all elements alike."""
        self._gradient, width = gradient, self.words[Column.WIDTH]
        if self.is_elementwise:
            self._segment(self.f.mul(row, width), self.f.mul(rows, width), row)
        else:
            self._row(row, unit)

    def _start_of(self, buffer: Buffer, first: Value) -> Value:
        return self._gradient if buffer.role == Role.GRAD else self._address(buffer, first)

    def _copy_tail(self, buffer: Buffer, tail: Value, length: Value, inwards: bool) -> None:
        """Every narrow row is a tail, and a masked move is much quicker than a call."""
        feature = "+avx512bw" if buffer.dtype.itemsize < 4 else "+avx2"
        if feature not in self.target.features and not self._lanes_in_use:
            super()._copy_tail(buffer, tail, length, inwards)
            return
        f, type = self.f, vector(TYPES[buffer.dtype], self.lanes)
        mask = self._lanes_in_use or f.first_lanes(length, self.lanes)
        if inwards:
            f.store(f.masked_load(type, tail, mask), self.spare[buffer])
        else:
            name = f"llvm.masked.store.{mangled(type)}.p0"
            f.call("void", name, f.load(type, self.spare[buffer]), tail, Value("i32", "1"), mask)


class _Walk:
    """A chunk's units are sorted entries, or rows if every row is updated.

    The chunk that has the first entry of an id does all of that row, so no two threads share it.
    """

    def __init__(self, passes: Sequence[_ListedPass], traits: Traits, target: Target) -> None:
        self.passes, self.program, self.traits = passes, passes[0].program, traits
        self.dtype = dtype = traits.dtype
        self.f = f = passes[0].f
        self.sums = Sums(f, dtype, target)
        self.sum_dtype = self.sums.dtype
        self.position, self.gradient, self.rows = map(f.variable, ("i64", "ptr", "i64"))
        self.one = f.variable(TYPES[self.sum_dtype])
        f.store(literal(1, self.sum_dtype), self.one)

    def write(self, entry: Value, start: Value, end: Value) -> None:
        f, addresses = self.f, (Listed.VALUES, Listed.WEIGHTS, Listed.BITMAP)
        self.words = self.passes[0].words
        self.listed = {
            x: f.read(entry, tile_column(self.program, x), "ptr" if x in addresses else "i64")
            for x in Listed
        }
        for zero in self.traits.zeros:
            self.listed[zero] = Value("ptr", "null") if zero in addresses else word(0)
        is_in_place = self.traits.are_masks and self.dtype == self.sum_dtype
        if is_in_place and len(self.passes) == 1 and self.passes[0].is_narrow:
            self._by_vectors(start, end)
        else:
            self._by_rows(start, end)

    def _by_vectors(self, start: Value, end: Value) -> None:
        """Takes narrow rows as flat memory. A queue spares the branches that nothing predicts."""
        f, (only,) = self.f, self.passes
        lanes, values = only.lanes, self.listed[Listed.VALUES]
        queue = f.variable(f"[{_BATCH * _NARROW // lanes} x i64]")
        rows = self._row_at(start), f.add(self._row_at(f.add(end, -1)), 1)
        with f.loop(f.binary("and", rows[0], -lanes), rows[1], _BATCH) as batch:
            count = self._enqueue(queue, batch, *rows)
            with f.loop(0, f.add(count, _AHEAD)) as lead:
                with f.when(f.less(lead, count)):
                    first = f.binary("lshr", f.read(queue, lead), lanes)
                    self._prefetch_elements(first, lanes, f.at(values, TYPES[self.dtype], first))
                with f.when(f.less(position := f.add(lead, -_AHEAD), count)):
                    first = f.binary("lshr", item := f.read(queue, position), lanes)
                    mask = f.reinterpret(f.convert("trunc", item, f"i{lanes}"), "i1", lanes)
                    only.update_lanes(first, mask, f.at(values, TYPES[self.dtype], first))

    def _enqueue(self, queue: Value, batch: Value, start: Value, end: Value) -> Value:
        """Counts the vectors that have some of these rows. Each gets its offset above its mask."""
        f, lanes, width = self.f, self.passes[0].lanes, self.traits.width or 1
        count, positions = f.variable("i64"), integers(range(lanes))
        f.store(0, count)
        with f.loop(batch, f.least(f.add(batch, _BATCH), end), lanes) as row:
            place = f.at(self.listed[Listed.BITMAP], "i8", f.binary("lshr", row, 3))
            bits = f.convert("zext", f.load(f"i{lanes}", place), "i64")
            before, until = (
                f.binary("shl", -1, f.least(f.binary("sub", x, f.least(row, x)), lanes))
                for x in (start, end)
            )
            bits = f.binary("and", bits, f.binary("xor", before, until))  # the chunk's own
            each = f.splat(f.convert("trunc", bits, "i32"), lanes)
            for offset in range(0, lanes * width, lanes):
                rows = f.binary("udiv", f.add(positions, offset), width)
                mask = f.convert("trunc", f.binary("lshr", each, rows), "i1")
                mask = f.convert("zext", f.reinterpret(mask, f"i{lanes}", 0), "i64")
                first, length = f.add(f.mul(row, width), offset), f.load("i64", count)
                f.store(f.add(f.binary("shl", first, lanes), mask), f.at(queue, "i64", length))
                f.store(f.add(length, f.least(mask, 1)), count)
        return f.load("i64", count)

    def _by_rows(self, start: Value, end: Value) -> None:
        f = self.f
        every_row = f.binary("icmp ne", self.listed[Listed.EVERY_ROW], 0)
        is_first = f.binary("or", every_row, f.binary("icmp eq", start, 0))
        self._seek(f.select(is_first, start, f.add(self._id_at(f.add(start, -1)), 1)))
        cursor = f.variable("i64")
        f.store(f.select(every_row, start, f.load("i64", self.position)), cursor)
        with f.as_long_as(lambda: f.less(f.load("i64", cursor), end)):
            unit, listed = f.load("i64", cursor), self._id_at(f.load("i64", self.position))
            row = f.select(every_row, unit, listed)
            f.store(self.sums.zeros, self.gradient)
            f.store(1, self.rows)
            with f.when(f.binary("icmp eq", listed, row)):
                self._take(row, f.binary("sub", end, unit))
            rows, position = f.load("i64", self.rows), f.load("i64", self.position)
            gradient = f.load("ptr", self.gradient)
            for one in self.passes:
                one.update(row, rows, unit, gradient)
            following = f.select(every_row, f.add(unit, rows), position)
            if self.program.walk == Walk.EACH_ENTRY:
                comes_again = f.binary("icmp eq", self._id_at(position), row)
                following = f.select(comes_again, unit, following)
            f.store(following, cursor)

    def _id_at(self, position: Value) -> Value:
        """Past the last entry, an id that is past the last row."""
        f = self.f
        inside = f.less(position, self.listed[Listed.LENGTH])
        found = self._row_at(f.select(inside, position, 0))
        return f.select(inside, found, self.words[Column.ROWS])

    def _row_at(self, position: Value) -> Value:
        key = self.f.read(self.words[Column.IDS], position)
        return self.f.binary("lshr", key, self.listed[Listed.NUMBER_BITS])

    def _number_at(self, position: Value) -> Value:
        """The entry's place before sorting. A mask has no such bits, and then it is the row."""
        f, bits = self.f, self.listed[Listed.NUMBER_BITS]
        mask = f.select(f.binary("icmp eq", bits, 0), -1, f.add(f.binary("shl", 1, bits), -1))
        return f.binary("and", f.read(self.words[Column.IDS], position), mask)

    def _values_at(self, position: Value) -> Value:
        f, number, places = self.f, self._number_at(position), self.words[Column.PLACES]
        place = f.variable("i64")
        f.store(number, place)
        with f.when(f.is_set(places)):
            f.store(f.read(places, number), place)
        offset = f.mul(f.load("i64", place), self.words[Column.WIDTH])
        return f.at(self.listed[Listed.VALUES], TYPES[self.dtype], offset)

    def _seek(self, id: Value) -> None:
        """Goes to the first entry whose id is at least this one."""
        f, low, high = self.f, self.position, self.f.variable("i64")
        f.store(0, low)
        f.store(self.listed[Listed.LENGTH], high)
        with f.as_long_as(lambda: f.less(f.load("i64", low), f.load("i64", high))):
            below, above = f.load("i64", low), f.load("i64", high)
            middle = f.binary("lshr", f.add(below, above), 1)
            is_before = f.less(self._id_at(middle), id)
            f.store(f.select(is_before, f.add(middle, 1), below), low)
            f.store(f.select(is_before, above, middle), high)

    def _take(self, row: Value, most: Value) -> None:
        """Finds the gradient of this row, and goes past its entries."""
        f = self.f
        if self.dtype != self.sum_dtype:
            self._sum(row)
            return
        is_dense = f.is_set(self.listed[Listed.BITMAP])
        with f.when(is_dense):
            self._take_in_place(row, most)
        with f.when(f.binary("xor", is_dense, 1)):
            self._sum(row)

    def _take_in_place(self, row: Value, most: Value) -> None:
        """Rows that follow each other in a dense gradient are updated as one."""
        f, first = self.f, self.f.load("i64", self.position)
        f.store(self._values_at(first), self.gradient)
        if not all(one.is_elementwise for one in self.passes):
            most = Value("i64", "1")

        def follows(i: Value) -> Value:
            is_next = f.binary("icmp eq", self._id_at(f.add(first, i)), f.add(row, i))
            return f.binary("and", f.less(i, most), is_next)

        with f.counting(0, follows) as i:
            self._prefetch(f.add(first, i))
            f.store(f.add(i, 1), self.rows)
        f.store(f.add(first, f.load("i64", self.rows)), self.position)

    def _sum(self, row: Value) -> None:
        f, goes_on = self.f, self.f.variable("i1")
        first, width = f.load("i64", self.position), self.words[Column.WIDTH]
        with f.repeating(goes_on):
            last = self._sum_within_span(row)
            has_more = self._names(row, f.add(last, 1), self.listed[Listed.LENGTH])
            f.store(self.sums.hand_on(first, last, has_more, width), self.gradient)
            f.store(has_more, goes_on)

    def _sum_within_span(self, row: Value) -> Value:
        """Returns the position of the last entry that it took."""
        f, element, weights = self.f, TYPES[self.sum_dtype], self.listed[Listed.WEIGHTS]
        end = f.add(f.binary("or", f.load("i64", self.position), FAN_IN - 1), 1)
        end, goes_on = f.least(end, self.listed[Listed.LENGTH]), f.variable("i1")
        self.sums.begin()
        with f.repeating(goes_on):
            position = f.load("i64", self.position)
            self._prefetch(position)
            own = f.at(weights, element, self._number_at(position))
            weight = f.load(element, f.select(f.is_set(weights), own, self.one))
            self.sums.add(self._values_at(position), weight, self.words[Column.WIDTH])
            f.store(f.add(position, 1), self.position)
            f.store(self._names(row, f.add(position, 1), end), goes_on)
        return f.add(f.load("i64", self.position), -1)

    def _names(self, row: Value, position: Value, end: Value) -> Value:
        """Whether the entry there belongs to the same sum. One key past the last can be read."""
        f = self.f
        if self.program.walk != Walk.SUMMED_ROWS:
            return Value("i1", "0")
        return f.binary(
            "and", f.less(position, end), f.binary("icmp eq", self._row_at(position), row)
        )

    def _prefetch(self, position: Value) -> None:
        f, width = self.f, self.words[Column.WIDTH]
        ahead = f.least(f.add(position, _AHEAD), f.add(self.listed[Listed.LENGTH], -1))
        row = self._row_at(ahead)
        for buffer, base in self._bases(Extent.ROW):
            f.prefetch(f.at(base, TYPES[buffer.dtype], row), _LEVEL)
        self._prefetch_elements(f.mul(row, width), width, self._values_at(ahead))

    def _prefetch_elements(self, first: Value, length: Value | int, values: Value) -> None:
        f, starts = self.f, {self.dtype.itemsize: [values]}
        for buffer, base in self._bases(Extent.ELEMENT):
            start = f.at(base, TYPES[buffer.dtype], first)
            starts.setdefault(buffer.dtype.itemsize, []).append(start)
        for itemsize, its in starts.items():
            size = f.least(f.mul(length, itemsize), _MOST_AHEAD)
            with f.loop(0, size, _CACHE_LINE) as byte:
                for start in its:
                    f.prefetch(f.at(start, "i8", byte), _LEVEL)
            with f.when(f.binary("icmp ne", f.binary("and", size, _CACHE_LINE - 1), 0)):
                for start in its:  # such a row may reach into one more line
                    f.prefetch(f.at(start, "i8", f.add(size, -1)), _LEVEL)

    def _bases(self, extent: Extent) -> list[tuple[Buffer, Value]]:
        bases = {x: base for one in self.passes for x, base in one.bases.items()}
        kept = (Role.PARAM, Role.STATE)
        return [(x, base) for x, base in bases.items() if x.role in kept and x.extent == extent]
