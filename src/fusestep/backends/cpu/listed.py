"""The passes over the rows that a sparse gradient lists, which sum duplicates on their way."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

import torch

from fusestep.backends.cpu.ir import Function, Value, integers, mangled, vector
from fusestep.backends.cpu.jit import Target
from fusestep.backends.cpu.kernels import Job, Pass
from fusestep.backends.cpu.values import TYPES, literal
from fusestep.backends.table import FAN_IN, Column, Listed, tile_column
from fusestep.compiler.program import Program, Stage, Walk
from fusestep.language.graph import F32, F64, Buffer, Extent, Role

_AHEAD = 12  # entries, whose memory is asked for before it is needed
_CACHE_LINE = 64
_MOST_AHEAD = 8 * _CACHE_LINE  # of one row


class Room(IntEnum):
    """The words that say where threads keep the sums of a row."""

    TAKEN = 0  # by so many threads
    THREADS = 1
    ROW_BYTES = 2
    LEVELS = 3  # rows for each thread, after a row of zeros and one of negative zeros
    ADDRESS = 4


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


def source(program: Program, stages: Sequence[Stage], dtype: torch.dtype, target: Target) -> str:
    """`dtype` is that of the entries' values."""
    f = Function()
    passes = [_ListedPass(program, stage, target, f) for stage in stages]
    walk = _Walk(passes, dtype, target)
    for earlier in passes[:-1]:
        earlier.clear_spares()
    with passes[-1].chunks() as (chunk, entry):
        *_, (start, end) = [x.enter(chunk, entry) for x in passes]
        with f.when(f.less(start, end)):
            walk.write(entry, start, end)
    return str(f)


class _ListedPass(Pass):
    def update(self, row: Value, rows: Value, unit: Value, gradient: Value) -> None:
        """Several rows only if the pass treats all elements alike."""
        self._gradient, width = gradient, self.words[Column.WIDTH]
        if self.is_elementwise:
            self._segment(self.f.mul(row, width), self.f.mul(rows, width), row)
        else:
            self._row(row, unit)

    @property
    def is_elementwise(self) -> bool:
        has_rows = any(x.extent in (Extent.ROW, Extent.BLOCK) for x in self.stage.buffers)
        return not (
            has_rows or self.running or any(x.extent == Extent.ROW for x in self.stage.nodes)
        )

    def _start_of(self, buffer: Buffer, first: Value) -> Value:
        return self._gradient if buffer.role == Role.GRAD else self._address(buffer, first)

    def _copy_tail(self, buffer: Buffer, tail: Value, length: Value, inwards: bool) -> None:
        """Every narrow row is a tail, and a masked move is much quicker than a call."""
        if ("+avx512bw" if buffer.dtype.itemsize < 4 else "+avx2") not in self.target.features:
            super()._copy_tail(buffer, tail, length, inwards)
            return
        f, type = self.f, vector(TYPES[buffer.dtype], self.lanes)
        mask = _first_lanes(f, length, self.lanes)
        if inwards:
            f.store(_masked_load(f, type, tail, mask), self.spare[buffer])
        else:
            name = f"llvm.masked.store.{mangled(type)}.p0"
            f.call("void", name, f.load(type, self.spare[buffer]), tail, Value("i32", "1"), mask)


def _first_lanes(f: Function, length: Value, lanes: int) -> Value:
    return f.less(integers(range(lanes)), f.splat(f.convert("trunc", length, "i32"), lanes))


def _masked_load(f: Function, type: str, address: Value, mask: Value) -> Value:
    name, zeros = f"llvm.masked.load.{mangled(type)}.p0", Value(type, "zeroinitializer")
    return f.call(type, name, address, Value("i32", "1"), mask, zeros)


class _Walk:
    """A chunk's units are sorted entries, or rows if every row is updated.

    The chunk that has the first entry of an id does all of that row, so no two threads share it.
    """

    def __init__(self, passes: Sequence[_ListedPass], dtype: torch.dtype, target: Target) -> None:
        self.passes, self.program, self.dtype = passes, passes[0].program, dtype
        self.f = f = passes[0].f
        self.sum_dtype = F64 if dtype == F64 else F32
        self.lanes = target.lanes * F32.itemsize // self.sum_dtype.itemsize
        self.position, self.gradient, self.rows = map(f.variable, ("i64", "ptr", "i64"))
        self.one = f.variable(TYPES[self.sum_dtype])
        f.store(literal(1, self.sum_dtype), self.one)

        room = f.read(f.job, Job.ROOM, "ptr")
        thread = f.emit("i64", f"atomicrmw add {room}, i64 1 monotonic")
        f.return_if(f.binary("icmp uge", thread, f.read(room, Room.THREADS)))
        self.zeros, self.row_bytes = f.read(room, Room.ADDRESS, "ptr"), f.read(room, Room.ROW_BYTES)
        self.nothing = f.at(self.zeros, "i8", self.row_bytes)  # adding to it changes no bit
        own = f.add(f.mul(thread, f.read(room, Room.LEVELS)), 2)
        self.sums = f.at(self.zeros, "i8", f.mul(own, self.row_bytes))

    def write(self, entry: Value, start: Value, end: Value) -> None:
        f, addresses = self.f, (Listed.VALUES, Listed.WEIGHTS)
        self.words = self.passes[0].words
        self.listed = {
            x: f.read(entry, tile_column(self.program, x), "ptr" if x in addresses else "i64")
            for x in Listed
        }
        every_row = f.binary("icmp ne", self.listed[Listed.EVERY_ROW], 0)
        is_first = f.binary("or", every_row, f.binary("icmp eq", start, 0))
        self._seek(f.select(is_first, start, f.add(self._id_at(f.add(start, -1)), 1)))
        cursor = f.variable("i64")
        f.store(f.select(every_row, start, f.load("i64", self.position)), cursor)
        with f.as_long_as(lambda: f.less(f.load("i64", cursor), end)):
            unit, listed = f.load("i64", cursor), self._id_at(f.load("i64", self.position))
            row = f.select(every_row, unit, listed)
            f.store(self.zeros, self.gradient)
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
        found = f.read(self.words[Column.IDS], f.select(inside, position, 0))
        return f.select(inside, found, self.words[Column.ROWS])

    def _values_at(self, position: Value) -> Value:
        f = self.f
        offset = f.mul(f.read(self.words[Column.PLACES], position), self.words[Column.WIDTH])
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
        is_dense = f.binary("icmp ne", self.listed[Listed.IS_DENSE], 0)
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
        first, weights = f.load("i64", self.position), self.listed[Listed.WEIGHTS]
        f.store(Value("i1", "1"), goes_on)
        with f.as_long_as(lambda: f.load("i1", goes_on)):
            position, element = f.load("i64", self.position), TYPES[self.sum_dtype]
            self._prefetch(position)
            weight = f.select(f.is_set(weights), f.at(weights, element, position), self.one)
            has_more = Value("i1", "0")
            if self.program.walk == Walk.SUMMED_ROWS:
                has_more = f.binary("icmp eq", self._id_at(f.add(position, 1)), row)
            self._add_to_tree(first, position, has_more, f.load(element, weight))
            f.store(f.add(position, 1), self.position)
            f.store(has_more, goes_on)

    def _add_to_tree(self, first: Value, position: Value, has_more: Value, weight: Value) -> None:
        """Each level sums an aligned span of positions, and hands that on to the level above.

        So the rounding error of a long run grows with its logarithm.
        """
        f, span = self.f, self.f.variable("i64")

        def start_in(span: Value | int) -> Value:
            aligned = f.binary("and", position, f.binary("sub", 0, span))
            return f.select(f.less(aligned, first), first, aligned)

        def so_far(sum: Value, span: Value | int, term_start: Value) -> Value:
            return f.select(f.binary("icmp eq", start_in(span), term_start), self.nothing, sum)

        def hands_on() -> Value:
            size = f.load("i64", span)
            ends = f.binary("icmp eq", f.binary("and", f.add(position, 1), f.add(size, -1)), 0)
            return f.select(has_more, ends, f.less(first, start_in(size)))

        values = self._values_at(position)
        self._add(self.sums, so_far(self.sums, FAN_IN, position), values, self.dtype, weight)
        f.store(self.sums, self.gradient)
        f.store(FAN_IN, span)
        with f.as_long_as(hands_on):
            below, size = f.load("ptr", self.gradient), f.load("i64", span)
            above, wider = f.at(below, "i8", self.row_bytes), f.mul(size, FAN_IN)
            self._add(above, so_far(above, wider, start_in(size)), below, self.sum_dtype)
            f.store(above, self.gradient)
            f.store(wider, span)

    def _add(
        self,
        sum: Value,
        so_far: Value,
        term: Value,
        dtype: torch.dtype,
        weight: Value | None = None,
    ) -> None:
        """Only the term may end within a vector."""
        f, lanes, element = self.f, self.lanes, TYPES[self.sum_dtype]
        width, type = self.words[Column.WIDTH], vector(TYPES[dtype], lanes)
        whole, factor = f.binary("and", width, -lanes), weight and f.splat(weight, lanes)

        def add(column: Value, value: Value) -> None:
            if dtype == torch.bfloat16:
                bits = f.binary("shl", f.convert("zext", value, "i32"), 16)
                value = f.reinterpret(bits, element, lanes)
            elif dtype == torch.float16:
                value = f.convert("fpext", value, element)
            value = f.binary("fmul", value, factor) if factor else value
            before = f.load(value.type, f.at(so_far, element, column))
            f.store(f.binary("fadd", before, value), f.at(sum, element, column))

        with f.loop(0, whole, lanes) as column:
            add(column, f.load(type, f.at(term, TYPES[dtype], column)))
        with f.when(f.less(whole, width)):
            mask = _first_lanes(f, f.binary("sub", width, whole), lanes)
            add(whole, _masked_load(f, type, f.at(term, TYPES[dtype], whole), mask))

    def _prefetch(self, position: Value) -> None:
        f, width = self.f, self.words[Column.WIDTH]
        ahead = f.least(f.add(position, _AHEAD), f.add(self.listed[Listed.LENGTH], -1))
        row, bases = f.read(self.words[Column.IDS], ahead), {}
        for one in self.passes:
            bases |= {x: its for x, its in one.bases.items() if x.role in (Role.PARAM, Role.STATE)}
        starts = {self.dtype.itemsize: [self._values_at(ahead)]}
        for buffer, base in bases.items():
            if buffer.extent == Extent.ROW:
                f.prefetch(f.at(base, TYPES[buffer.dtype], row))
            elif buffer.extent == Extent.ELEMENT:
                start = f.at(base, TYPES[buffer.dtype], f.mul(row, width))
                starts.setdefault(buffer.dtype.itemsize, []).append(start)
        for itemsize, its in starts.items():
            size = f.least(f.mul(width, itemsize), _MOST_AHEAD)
            with f.loop(0, size, _CACHE_LINE) as byte:
                for start in its:
                    f.prefetch(f.at(start, "i8", byte))
