"""The passes over the rows that a sparse gradient lists, which sum duplicates on their way."""

from __future__ import annotations

from collections.abc import Sequence

from fusestep.backends.cpu import masked, staged
from fusestep.backends.cpu.ir import Function, Value, word
from fusestep.backends.cpu.jit import Target, simplified
from fusestep.backends.cpu.listed_pass import ListedPass, Traits, prefetch_elements, prefetch_row
from fusestep.backends.cpu.sums import Sums
from fusestep.backends.cpu.values import TYPES, literal
from fusestep.backends.table import FAN_IN, Column, Listed, tile_column
from fusestep.compiler.program import Program, Stage, Walk
from fusestep.language.graph import Extent, Role

_AHEAD = 16  # entries, whose memory is asked for before it is needed
_WIDE = 128  # elements, from which half as many rows are enough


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
    passes = [ListedPass(program, stage, target, f) for stage in stages]
    walk = _Walk(passes, traits, target)
    for earlier in passes[:-1]:
        earlier.clear_spares()
    with passes[-1].chunks(traits.width) as (chunk, entry):
        *_, (start, end) = [x.enter(chunk, entry, traits.width) for x in passes]
        with f.when(f.less(start, end)):
            walk.write(chunk, entry, start, end)
    # A known width lets LLVM unroll a row's loops and drop its tail. No result changes.
    return str(f) if traits.width is None else simplified(str(f), target)


class _Walk:
    """A chunk's units are sorted entries, or rows if every row is updated.

    The chunk that has the first entry of an id does all of that row, so no two threads share it.
    """

    def __init__(self, passes: Sequence[ListedPass], traits: Traits, target: Target) -> None:
        self.passes, self.program, self.traits = passes, passes[0].program, traits
        self.dtype = dtype = traits.dtype
        self.f = f = passes[0].f
        self.sums = Sums(f, dtype, target)
        self.sum_dtype = self.sums.dtype
        self.position, self.gradient, self.rows = map(f.variable, ("i64", "ptr", "i64"))
        self.one = f.variable(TYPES[self.sum_dtype])
        f.store(literal(1, self.sum_dtype), self.one)

    def write(self, chunk: Value, entry: Value, start: Value, end: Value) -> None:
        f, addresses = self.f, (Listed.VALUES, Listed.WEIGHTS, Listed.BITMAP)
        self.words = self.passes[0].words
        self.listed = {
            x: f.read(entry, tile_column(self.program, x), "ptr" if x in addresses else "i64")
            for x in Listed
        }
        for zero in self.traits.zeros:
            self.listed[zero] = Value("ptr", "null") if zero in addresses else word(0)
        (only, *others), width = self.passes, self.traits.width or 0
        is_in_place = self.traits.are_masks and self.dtype == self.sum_dtype
        is_flat = only.is_elementwise and not others and 0 < width <= masked.WIDEST_ROW
        grad = masked.Masked(
            self.listed[Listed.BITMAP], self.listed[Listed.VALUES], self.dtype, width
        )
        if not (is_in_place and is_flat):
            self._by_rows(start, end)
        elif only.target.has_avx512:
            masked.Queue(only, grad).write(*self._groups_of_rows(start, end))
        else:
            staged.walk(only, grad, staged.Chunk(chunk, entry, start, end))

    def _groups_of_rows(self, start: Value, end: Value) -> tuple[Value, Value]:
        """From that of the first entry to that of the last, unless the next chunk begins in it."""
        f, size, rows = self.f, masked.ROWS_TOGETHER, self.words[Column.ROWS]
        first, last, following = (
            f.binary("and", self._id_at(x), -size) for x in (start, f.add(end, -1), end)
        )
        limit = f.select(f.less(end, self.listed[Listed.LENGTH]), following, rows)
        return first, f.least(f.add(last, size), limit)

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
        f, position = self.f, self.f.load("i64", self.position)
        if self.dtype != self.sum_dtype:
            self._sum(row)
            return
        is_dense = f.is_set(self.listed[Listed.BITMAP])
        with f.when(is_dense):
            self._take_in_place(row, most)
        with f.when(f.binary("xor", is_dense, 1)):
            comes_again = self._names(row, f.add(position, 1), self.listed[Listed.LENGTH])
            needs_sum = f.binary("or", comes_again, f.is_set(self.listed[Listed.WEIGHTS]))
            with f.when(needs_sum):
                self._sum(row)
            with f.when(f.binary("xor", needs_sum, 1)):  # as it is for most rows
                self._prefetch(position)
                f.store(self._values_at(position), self.gradient)
                f.store(f.add(position, 1), self.position)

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
        entries = _AHEAD // 2 if (self.traits.width or 0) >= _WIDE else _AHEAD
        ahead = f.least(f.add(position, entries), f.add(self.listed[Listed.LENGTH], -1))
        row = self._row_at(ahead)
        prefetch_row(self.passes, row)
        prefetch_elements(self.passes, f.mul(row, width), width, self._values_at(ahead), self.dtype)
