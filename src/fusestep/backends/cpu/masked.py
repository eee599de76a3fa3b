"""Takes short rows under a mask as flat memory, in aligned vectors with some lanes in use.

Nothing predicts which vectors have a row. So those that do are queued without a branch, and the
queue says which memory to ask for ahead.

Without AVX-512 the walk suits Zen 3, whose masked stores are slow, and whose own prefetcher stops
at gaps. Vectors are blended and stored whole, and where rows are many, the dense loop takes all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fusestep.backends.cpu.ir import Value, integers, vector
from fusestep.backends.cpu.kernels import Pass
from fusestep.backends.cpu.listed_pass import Lanes, ListedPass, prefetch_vector
from fusestep.backends.cpu.values import TYPES
from fusestep.backends.table import Column
from fusestep.compiler.program import Store
from fusestep.language.graph import Buffer, Role

WIDEST_ROW = 64
ROWS_TOGETHER = 16  # they fill whole vectors, so threads that take such groups share none
_QUEUE = 256  # vectors; a power of two
_AHEAD = 512  # elements
_CACHE_LINE = 16  # elements


class Masked(NamedTuple):
    """A dense gradient under a mask."""

    bitmap: Value
    values: Value
    dtype: torch.dtype
    width: int


class Chunk(NamedTuple):
    number: Value
    entry: Value  # its tensor's row of the table
    start: Value  # of its rows
    end: Value
    listed: Value  # about how many of those the mask names


def walk(only: ListedPass, grad: Masked, chunk: Chunk) -> None:
    f, start, end = only.f, chunk.start, chunk.end
    if only.target.has_avx512:
        _Queue(only, grad).write(start, end)
        return
    elements = f.mul(f.binary("sub", end, start), grad.width)
    reached = f.mul(chunk.listed, grad.width + _CACHE_LINE)
    is_dense = f.less(elements, f.mul(reached, 2))  # in about half of the cache lines
    with f.when(is_dense):
        _BlendingPass(only, grad).write(chunk)
    with f.when(f.binary("xor", is_dense, 1)):
        _Queue(only, grad).write(start, end)


class _BlendingPass(Pass):
    """Computes every element, and gives those outside the mask their own bits back."""

    def __init__(self, listed: ListedPass, grad: Masked) -> None:
        super().__init__(listed.program, listed.stage, listed.target, listed.f)
        self._grad = grad
        # For each element from the start of a row on, the bit of its row.
        bits = integers(1 << i // grad.width for i in range(grad.width + self.lanes))
        self._row_bits = self.f.variable(bits.type)
        self.f.store(bits, self._row_bits)

    def write(self, chunk: Chunk) -> None:
        f, width, start, end = self.f, self._grad.width, chunk.start, chunk.end
        self.clear_spares()
        self.enter(chunk.number, chunk.entry, width)
        self._segment(f.mul(start, width), f.mul(f.binary("sub", end, start), width), start)

    def _start_of(self, buffer: Buffer, first: Value) -> Value:
        if buffer.role == Role.GRAD:
            return self.f.at(self._grad.values, TYPES[buffer.dtype], first)
        return self._address(buffer, first)

    def _store(self, stores: Sequence[Store], places: dict[Buffer, Value]) -> None:
        """Also vectors without a row: to choose their address would hold up the next loads."""
        f, in_use = self.f, self._lanes_in_use()
        for store in stores:
            new, place = self.values.stored(store.buffer, store.value), places[store.buffer]
            f.store_whole(f.select(in_use, new, f.load(new.type, place)), place)

    def _lanes_in_use(self) -> Value:
        f, grad = self.f, self._grad
        row, column = (f.binary(op, self.first_index, grad.width) for op in ("udiv", "urem"))
        word = f.load("i32", f.at(grad.bitmap, "i8", f.binary("lshr", row, 3)))
        bits = f.binary("lshr", word, f.convert("trunc", f.binary("and", row, 7), "i32"))
        own = f.load(vector("i32", self.lanes), f.at(self._row_bits, "i32", column))
        return f.binary("icmp eq", f.binary("and", f.splat(bits, self.lanes), own), own)


class _Queue:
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
        f, only = self.f, self.only
        item = f.load("i64", self._place(position))
        first = f.binary("lshr", item, self.lanes)
        in_use = f.reinterpret(f.convert("trunc", item, f"i{self.lanes}"), "i1", self.lanes)
        size = f.mul(only.words[Column.ROWS], self.grad.width)
        is_whole = f.less(f.add(first, self.lanes - 1), size)
        blends = Value("i1", "0") if only.target.has_avx512 else is_whole
        return Lanes(first, in_use, f.at(self.grad.values, TYPES[self.grad.dtype], first), blends)

    def _place(self, position: Value) -> Value:
        return self.f.at(self.queue, "i64", self.f.binary("and", position, _QUEUE - 1))
