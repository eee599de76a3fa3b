"""Takes short rows under a mask as flat memory, in aligned vectors with some lanes in use.

Nothing predicts which vectors have a row. So those that do are queued without a branch, and the
queue says which memory to ask for ahead.
"""

from __future__ import annotations

import torch

from fusestep.backends.cpu.ir import Value, integers, word
from fusestep.backends.cpu.jit import Target
from fusestep.backends.cpu.listed_pass import ListedPass, prefetch_elements
from fusestep.backends.cpu.values import TYPES

_QUEUE = 256  # vectors; a power of two
_AHEAD = 32  # vectors


def widest_row(target: Target) -> int:
    """Without AVX-512, masked moves are slow, and pay only where a vector has several rows."""
    return 64 if target.has_avx512 else 15


class MaskedWalk:
    """An item of the queue is a vector's first element, above a bit for each lane."""

    def __init__(
        self, only: ListedPass, width: int, bitmap: Value, values: Value, dtype: torch.dtype
    ) -> None:
        self.only, self.f, self.lanes, self.width = only, only.f, only.lanes, width
        self.bitmap, self.values, self.dtype = bitmap, values, dtype
        self.queue, self.count = map(self.f.variable, (f"[{_QUEUE} x i64]", "i64"))

    def write(self, start: Value, end: Value) -> None:
        """For the rows of the mask within this range."""
        f, size = self.f, (_QUEUE - _AHEAD - 1) // self.width * self.lanes
        f.store(0, self.count)
        with f.loop(f.binary("and", start, -self.lanes), end, size) as batch:
            before, until = f.load("i64", self.count), f.least(f.add(batch, size), end)
            with f.loop(batch, until, self.lanes) as row:
                bits = self._bits_from(row, start, end)
                # A missed branch costs as much as queueing several vectors.
                with f.when(f.less(0, bits if self.width >= self.lanes else 1)):
                    self._enqueue(row, bits)
            after = f.load("i64", self.count)
            with f.loop(before, f.add(after, f.select(f.less(until, end), 0, _AHEAD))) as lead:
                with f.when(f.less(lead, after)):
                    first, _, gradient = self._item(lead)
                    prefetch_elements([self.only], first, word(self.lanes), gradient, self.dtype)
                with f.when(f.less(position := f.add(lead, -_AHEAD), after)):
                    self.only.update_lanes(*self._item(position))

    def _bits_from(self, row: Value, start: Value, end: Value) -> Value:
        """Those of as many rows as a vector has lanes, as far as they lie within the range."""
        f = self.f
        bits = f.load(f"i{self.lanes}", f.at(self.bitmap, "i8", f.binary("lshr", row, 3)))
        from_start, from_end = (
            f.binary("shl", -1, f.least(f.binary("sub", x, f.least(row, x)), self.lanes))
            for x in (start, end)
        )
        inside = f.binary("xor", from_start, from_end)
        return f.binary("and", f.convert("zext", bits, "i64"), inside)

    def _enqueue(self, row: Value, bits: Value) -> None:
        """A vector without a row is written too, but the next one takes its place."""
        f, lanes = self.f, self.lanes
        each = f.splat(f.convert("trunc", bits, "i32"), lanes)
        for offset in range(0, lanes * self.width, lanes):
            own = integers(1 << (offset + lane) // self.width for lane in range(lanes))
            in_use = f.binary("icmp ne", f.binary("and", each, own), 0)
            mask = f.convert("zext", f.reinterpret(in_use, f"i{lanes}", 0), "i64")
            first, count = f.add(f.mul(row, self.width), offset), f.load("i64", self.count)
            f.store(f.add(f.binary("shl", first, lanes), mask), self._place(count))
            f.store(f.add(count, f.least(mask, 1)), self.count)

    def _item(self, position: Value) -> tuple[Value, Value, Value]:
        """The first element, the lanes in use, and the gradient's address."""
        f, item = self.f, self.f.load("i64", self._place(position))
        first = f.binary("lshr", item, self.lanes)
        mask = f.reinterpret(f.convert("trunc", item, f"i{self.lanes}"), "i1", self.lanes)
        return first, mask, f.at(self.values, TYPES[self.dtype], first)

    def _place(self, position: Value) -> Value:
        return self.f.at(self.queue, "i64", self.f.binary("and", position, _QUEUE - 1))
