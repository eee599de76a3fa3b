"""Takes short rows under a mask as flat memory, in aligned vectors with some lanes in use.

Nothing predicts which vectors have a row. So those that do are queued without a branch, and the
queue says which memory to ask for ahead.

Without AVX-512 the walk suits Zen 3, whose masked stores are slow, and whose own prefetcher stops
at gaps. Vectors are blended and stored whole, and where rows are many, the gaps are queued too.
"""

from __future__ import annotations

import torch

from fusestep.backends.cpu.ir import Value, integers, word
from fusestep.backends.cpu.listed_pass import Lanes, ListedPass, prefetch_vector
from fusestep.backends.cpu.values import TYPES

WIDEST_ROW = 64
_QUEUE = 256  # vectors; a power of two
_AHEAD = 512  # elements
_CACHE_LINE = 16  # elements


class MaskedWalk:
    """An item of the queue is a vector's first element, above a bit for each lane."""

    def __init__(
        self, only: ListedPass, width: int, bitmap: Value, values: Value, dtype: torch.dtype
    ) -> None:
        self.only, self.f, self.lanes, self.width = only, only.f, only.lanes, width
        self.bitmap, self.values, self.dtype = bitmap, values, dtype
        self.blends, self.is_wide = not only.target.has_avx512, width >= only.lanes
        self.queue, self.count = map(self.f.variable, (f"[{_QUEUE} x i64]", "i64"))

    def write(self, start: Value, end: Value, listed: Value) -> None:
        """For the rows of the mask within this range, which are so many."""
        f, ahead = self.f, _AHEAD // self.lanes
        size = (_QUEUE - ahead - 1) // self.width * self.lanes
        self.start, self.end = start, end
        self.with_gaps = self._is_dense(listed) if self.blends else word(0)
        f.store(0, self.count)
        with f.loop(f.binary("and", start, -self.lanes), end, size) as batch:
            before, until = f.load("i64", self.count), f.least(f.add(batch, size), end)
            with f.loop(batch, until, self.lanes) as row:
                bits = self._bits_from(row)
                # A missed branch costs as much as queueing several vectors.
                with f.when(f.less(0, f.add(bits, self.with_gaps) if self.is_wide else 1)):
                    self._enqueue(row, bits)
            after = f.load("i64", self.count)
            with f.loop(before, f.add(after, f.select(f.less(until, end), 0, ahead))) as lead:
                with f.when(f.less(lead, after)):
                    prefetch_vector(self.only, self._lanes_of(self._item(lead)), self.dtype)
                with f.when(f.less(position := f.add(lead, -ahead), after)):
                    item = self._item(position)
                    bits = f.binary("and", item, (1 << self.lanes) - 1)
                    with f.when(f.less(0, bits if self.is_wide and self.blends else 1)):
                        self.only.update_lanes(self._lanes_of(item))

    def _is_dense(self, listed: Value) -> Value:
        """1 if so many rows would reach into about half of the cache lines, or else 0."""
        f = self.f
        elements = f.mul(f.binary("sub", self.end, self.start), self.width)
        reached = f.mul(listed, self.width + _CACHE_LINE)
        return f.convert("zext", f.less(elements, f.mul(reached, 2)), "i64")

    def _bits_from(self, row: Value) -> Value:
        """Those of as many rows as a vector has lanes, as far as they lie within the range."""
        f = self.f
        bits = f.load(f"i{self.lanes}", f.at(self.bitmap, "i8", f.binary("lshr", row, 3)))
        from_start, from_end = (
            f.binary("shl", -1, f.least(f.binary("sub", x, f.least(row, x)), self.lanes))
            for x in (self.start, self.end)
        )
        inside = f.binary("xor", from_start, from_end)
        return f.binary("and", f.convert("zext", bits, "i64"), inside)

    def _enqueue(self, row: Value, bits: Value) -> None:
        """A vector that is not wanted is written too, but the next one takes its place."""
        f, lanes = self.f, self.lanes
        each = f.splat(f.convert("trunc", bits, "i32"), lanes)
        for offset in range(0, lanes * self.width, lanes):
            own = integers(1 << (offset + lane) // self.width for lane in range(lanes))
            in_use = f.binary("icmp ne", f.binary("and", each, own), 0)
            mask = f.convert("zext", f.reinterpret(in_use, f"i{lanes}", 0), "i64")
            first, count = f.add(f.mul(row, self.width), offset), f.load("i64", self.count)
            f.store(f.add(f.binary("shl", first, lanes), mask), self._place(count))
            f.store(f.add(count, f.least(f.add(mask, self.with_gaps), 1)), self.count)

    def _lanes_of(self, item: Value) -> Lanes:
        f = self.f
        first = f.binary("lshr", item, self.lanes)
        in_use = f.reinterpret(f.convert("trunc", item, f"i{self.lanes}"), "i1", self.lanes)
        low, high = (f.mul(x, self.width) for x in (self.start, self.end))
        inside = f.less(low, f.add(first, 1)), f.less(f.add(first, self.lanes - 1), high)
        blends = f.binary("and", *inside) if self.blends else Value("i1", "0")
        return Lanes(first, in_use, f.at(self.values, TYPES[self.dtype], first), blends)

    def _item(self, position: Value) -> Value:
        return self.f.load("i64", self._place(position))

    def _place(self, position: Value) -> Value:
        return self.f.at(self.queue, "i64", self.f.binary("and", position, _QUEUE - 1))
