"""Takes short rows under a mask as flat memory, in aligned vectors with some lanes in use.

Nothing predicts which vectors have a row. So those that do are queued without a branch, and the
queue says which memory to ask for ahead. This needs the quick masked moves of AVX-512.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from fusestep.backends.cpu.ir import Value, integers
from fusestep.backends.cpu.listed_pass import Lanes, ListedPass, prefetch_vector
from fusestep.backends.cpu.values import TYPES

WIDEST_ROW = 64
ROWS_TOGETHER = 16  # they fill whole vectors, so threads that take such groups share none
_QUEUE = 256  # vectors; a power of two
_AHEAD = 512  # elements


class Masked(NamedTuple):
    """A dense gradient under a mask."""

    bitmap: Value
    values: Value
    dtype: torch.dtype
    width: int


class Queue:
    """An item is a vector's first element, above a bit for each lane."""

    def __init__(self, only: ListedPass, grad: Masked) -> None:
        self.only, self.f, self.lanes, self.grad = only, only.f, only.lanes, grad
        self.queue, self.count = map(self.f.variable, (f"[{_QUEUE} x i64]", "i64"))

    def write(self, start: Value, end: Value) -> None:
        f, lanes, ahead = self.f, self.lanes, _AHEAD // self.lanes
        size = (_QUEUE - ahead - 1) // self.grad.width * lanes
        f.store(0, self.count)
        with f.loop(start, end, size) as batch:
            before, until = f.load("i64", self.count), f.least(f.add(batch, size), end)
            with f.loop(batch, until, lanes) as row:
                byte = f.at(self.grad.bitmap, "i8", f.binary("lshr", row, 3))
                bits = f.convert("zext", f.load(f"i{lanes}", byte), "i64")
                # A missed branch costs as much as queueing several vectors.
                with f.when(f.less(0, bits if self.grad.width >= lanes else 1)):
                    self._enqueue(row, bits)
            after = f.load("i64", self.count)
            with f.loop(before, f.add(after, f.select(f.less(until, end), 0, ahead))) as lead:
                with f.when(f.less(lead, after)):
                    prefetch_vector(self.only, self._lanes_at(lead), self.grad.dtype)
                with f.when(f.less(position := f.add(lead, -ahead), after)):
                    self.only.update_lanes(self._lanes_at(position))

    def _enqueue(self, row: Value, bits: Value) -> None:
        """A vector that is not wanted is written too, but the next one takes its place."""
        f, lanes, width = self.f, self.lanes, self.grad.width
        each = f.splat(f.convert("trunc", bits, "i32"), lanes)
        for offset in range(0, lanes * width, lanes):
            own = integers(1 << (offset + lane) // width for lane in range(lanes))
            in_use = f.binary("icmp ne", f.binary("and", each, own), 0)
            mask = f.convert("zext", f.reinterpret(in_use, f"i{lanes}", 0), "i64")
            first, count = f.add(f.mul(row, width), offset), f.load("i64", self.count)
            f.store(f.add(f.binary("shl", first, lanes), mask), self._place(count))
            f.store(f.add(count, f.least(mask, 1)), self.count)

    def _lanes_at(self, position: Value) -> Lanes:
        f = self.f
        item = f.load("i64", self._place(position))
        first = f.binary("lshr", item, self.lanes)
        in_use = f.reinterpret(f.convert("trunc", item, f"i{self.lanes}"), "i1", self.lanes)
        return Lanes(first, in_use, f.at(self.grad.values, TYPES[self.grad.dtype], first))

    def _place(self, position: Value) -> Value:
        return self.f.at(self.queue, "i64", self.f.binary("and", position, _QUEUE - 1))
