"""Takes short rows under a mask through the stack, where masked stores are slow or missing.

A batch of rows is computed in whole vectors. Only the listed rows are copied back, so no other is
ever written. Few rows are packed together first. Many are read where they lie, with all those
between them, since Zen 3's own prefetcher is quicker than ours and stops at gaps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fusestep.backends.cpu.ir import Value, integers, word
from fusestep.backends.cpu.kernels import Pass
from fusestep.backends.cpu.listed_pass import ListedPass, prefetch_elements
from fusestep.backends.cpu.masked import Masked
from fusestep.backends.cpu.values import TYPES
from fusestep.backends.table import Column
from fusestep.compiler.program import Store
from fusestep.language.graph import I32, Buffer, Node, Role

_BATCH = 256  # elements; memory would idle while more are copied
_AHEAD = 16  # rows
_CACHE_LINE = 16  # elements


class Chunk(NamedTuple):
    number: Value
    entry: Value  # its tensor's row of the table
    start: Value  # in the list of rows
    end: Value


def walk(only: ListedPass, grad: Masked, chunk: Chunk) -> None:
    f, ids = only.f, only.words[Column.IDS]
    rows = f.binary("sub", f.read(ids, f.add(chunk.end, -1)), f.read(ids, chunk.start))
    reached = f.mul(f.binary("sub", chunk.end, chunk.start), grad.width + _CACHE_LINE)
    is_dense = f.less(f.mul(rows, grad.width), f.mul(reached, 3))  # in a third of the cache lines
    with f.when(is_dense):
        _Streamed(only, grad, chunk).write()
    with f.when(f.binary("xor", is_dense, 1)):
        _Packed(only, grad, chunk).write()


class _Staged(Pass):
    def __init__(self, listed: ListedPass, grad: Masked, chunk: Chunk) -> None:
        super().__init__(listed.program, listed.stage, listed.target, listed.f)
        self.listed, self.grad, self.chunk, self.width = listed, grad, chunk, grad.width
        self.together = self.lanes // math.gcd(self.lanes, self.width)  # rows that fill vectors
        self.batch = max(_BATCH // self.width & -self.together, self.together)  # rows
        self.staging = {x: self._room(x.dtype) for x in self.elements}
        self.written = [x for x in self.elements if x in self.stage.writes]
        self.clear_spares()
        self.enter(chunk.number, chunk.entry, self.width)

    def _room(self, dtype: torch.dtype) -> Value:
        """Zeroed, since the lanes past a batch's last row are computed too."""
        length = self.batch * self.width
        room, size = self.f.variable(f"[{length} x {TYPES[dtype]}]"), word(length * dtype.itemsize)
        self.f.call("void", "llvm.memset.p0.i64", room, Value("i8", "0"), size, Value("i1", "0"))
        return room

    def _row_at(self, position: Value) -> Value:
        return self.f.read(self.words[Column.IDS], position)

    def _in_memory(self, buffer: Buffer, element: Value) -> Value:
        base = self.grad.values if buffer.role == Role.GRAD else self.bases[buffer]
        return self.f.at(base, TYPES[buffer.dtype], element)

    def _staged(self, buffer: Buffer, element: Value) -> Value:
        return self.f.at(self.staging[buffer], TYPES[buffer.dtype], element)

    def _copy(self, buffers: Sequence[Buffer], row: Value, place: Value, inwards: bool) -> None:
        """Between a row of the tensor and a place in the batch."""
        f, first, staged = self.f, self.f.mul(row, self.width), self.f.mul(place, self.width)
        for x in buffers:
            ends = [self._staged(x, staged), self._in_memory(x, first)][:: 1 if inwards else -1]
            size = word(self.width * x.dtype.itemsize)
            f.call("void", "llvm.memcpy.inline.p0.p0.i64", *ends, size, Value("i1", "0"))


class _Streamed(_Staged):
    def write(self) -> None:
        f, start, end = self.f, self.chunk.start, self.chunk.end
        lowest = f.binary("and", self._row_at(start), -self.together)
        limit, position = f.add(self._row_at(f.add(end, -1)), 1), f.variable("i64")
        f.store(start, position)
        with f.loop(lowest, limit, self.batch) as first:
            until = f.least(f.add(first, self.batch), limit)
            self._first = f.mul(first, self.width)
            self._segment(self._first, f.mul(f.binary("sub", until, first), self.width), first)

            def is_in_batch(i: Value) -> Value:
                return f.binary("and", f.less(i, end), f.less(self._row_at(i), until))

            with f.counting(f.load("i64", position), is_in_batch) as i:
                row = self._row_at(i)
                self._copy(self.written, row, f.binary("sub", row, first), inwards=False)
                f.store(f.add(i, 1), position)

    def _start_of(self, buffer: Buffer, first: Value) -> Value:
        return self._in_memory(buffer, first)

    def _store(self, stores: Sequence[Store], places: dict[Buffer, Value]) -> None:
        element = self.f.binary("sub", self.first_index, self._first)
        super()._store(stores, {x: self._staged(x, element) for x in self.written})

    def _copy_tail(self, buffer: Buffer, tail: Value, length: Value, inwards: bool) -> None:
        if inwards:  # its results are staged like any others
            super()._copy_tail(buffer, tail, length, inwards)


class _Packed(_Staged):
    def write(self) -> None:
        f, start, end, width = self.f, self.chunk.start, self.chunk.end, self.width
        read = [x for x in self.elements if x in self.stage.reads]
        self._origins = self._room(I32)  # each element's position in its tensor
        with f.loop(start, end, self.batch) as first:
            count = f.least(f.binary("sub", end, first), self.batch)
            with f.loop(0, count) as i:
                self._prefetch_row(f.least(f.add(f.add(first, i), _AHEAD), f.add(end, -1)))
                row = self._row_at(f.add(first, i))
                self._copy(read, row, i, inwards=True)
                if self.rises:
                    origin = f.splat(f.convert("trunc", f.mul(row, width), "i32"), width)
                    place = f.at(self._origins, "i32", f.mul(i, width))
                    f.store(f.add(origin, integers(range(width))), place)
            length = f.binary("and", f.add(f.mul(count, width), self.lanes - 1), -self.lanes)
            self._segment(word(0), length, word(0))
            with f.loop(0, count) as i:
                self._copy(self.written, self._row_at(f.add(first, i)), i, inwards=False)

    def _prefetch_row(self, position: Value) -> None:
        first = self.f.mul(self._row_at(position), self.width)
        values = self.f.at(self.grad.values, TYPES[self.grad.dtype], first)
        prefetch_elements([self.listed], first, word(self.width), values, self.grad.dtype)

    def _prefetch(self, places: dict[Buffer, Value]) -> None:
        """These are on the stack."""

    def _start_of(self, buffer: Buffer, first: Value) -> Value:
        return self.staging[buffer]

    def _value(self, node: Node, place: Callable[[Buffer, int], Value]) -> Value:
        if node.op != "ramp":
            return super()._value(node, place)
        f, order = self.f, self.values.positions
        origins = f.load(order.type, f.at(self._origins, "i32", self.first_index))
        origins = f.emit(order.type, f"shufflevector {origins}, {order.type} poison, {order}")
        start, slope = map(self.values.spread, node.args)
        return f.add(start, f.mul(slope, origins))
