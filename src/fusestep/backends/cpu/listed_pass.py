"""What a pass does with one listed row, or with some lanes of one vector."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch

from fusestep.backends.cpu.ir import Function, Value, mangled, vector, word
from fusestep.backends.cpu.jit import Target
from fusestep.backends.cpu.kernels import Pass
from fusestep.backends.cpu.values import TYPES
from fusestep.backends.table import Column, Listed
from fusestep.compiler.program import Program, Stage
from fusestep.language.graph import Buffer, Extent, Role

_LEVEL = 2  # of the cache to prefetch into, which can wait for more lines at once than the first
_CACHE_LINE = 64
_MOST_AHEAD = 8 * _CACHE_LINE  # of one row


class Traits(NamedTuple):
    """What a kernel takes for granted of its gradients."""

    dtype: torch.dtype  # of the values
    width: int | None = None  # it leaves tensors of any other width alone
    zeros: tuple[Listed, ...] = ()  # words that are zero for every tensor
    are_masks: bool = False  # over dense gradients, whose other rows are left alone


class Lanes(NamedTuple):
    """Some of the elements of one vector."""

    first: Value
    in_use: Value
    gradient: Value  # its address


class ListedPass(Pass):
    def __init__(self, program: Program, stage: Stage, target: Target, f: Function) -> None:
        """Takes short vectors, unless that would change the order of a sum.

        A masked move waits for every cache line that it spans, even one in which it has no lane.
        """
        extents = {x.extent for x in stage.nodes} | {x.extent for x in stage.buffers}
        has_folds = any(x.fold for x in stage.stores)
        self.is_elementwise = not (has_folds or extents & {Extent.ROW, Extent.BLOCK})
        self._some: Lanes | None = None
        super().__init__(program, stage, target, f, target.lanes if self.is_elementwise else None)

    def update_lanes(self, some: Lanes) -> None:
        """They go the way of a tail."""
        self._gradient, self._some = some.gradient, some
        self._segment(some.first, word(1), some.first)

    def update(self, row: Value, rows: Value, unit: Value, gradient: Value) -> None:
        """Several rows only if the pass treats all elements alike."""
        self._gradient, width = gradient, self.words[Column.WIDTH]
        if self.is_elementwise:
            self._segment(self.f.mul(row, width), self.f.mul(rows, width), row)
        else:
            self._row(row, unit)

    def _start_of(self, buffer: Buffer, first: Value) -> Value:
        return self._gradient if buffer.role == Role.GRAD else self._address(buffer, first)

    def _prefetch(self, places: dict[Buffer, Value]) -> None:
        """The walk does that, since it knows which rows come next."""

    def _copy_tail(self, buffer: Buffer, tail: Value, length: Value, inwards: bool) -> None:
        """Every narrow row is a tail, and a masked move is much quicker than a call."""
        f, feature = self.f, "+avx512bw" if buffer.dtype.itemsize < 4 else "+avx2"
        if some := self._some:
            self._move_masked(buffer, tail, some.in_use, inwards)
        elif feature in self.target.features:
            self._move_masked(buffer, tail, f.first_lanes(length, self.lanes), inwards)
        else:
            super()._copy_tail(buffer, tail, length, inwards)

    def _move_masked(self, buffer: Buffer, tail: Value, mask: Value, inwards: bool) -> None:
        f, type = self.f, vector(TYPES[buffer.dtype], self.lanes)
        if inwards:
            f.store(f.masked_load(type, tail, mask), self.spare[buffer])
        else:
            name = f"llvm.masked.store.{mangled(type)}.p0"
            f.call("void", name, f.load(type, self.spare[buffer]), tail, Value("i32", "1"), mask)


def prefetch_row(passes: Sequence[ListedPass], row: Value) -> None:
    """The state that has one value for each row."""
    f = passes[0].f
    for buffer, base in _bases(passes, Extent.ROW):
        f.prefetch(f.at(base, TYPES[buffer.dtype], row), _LEVEL)


def prefetch_elements(
    passes: Sequence[ListedPass], first: Value, length: Value, values: Value, dtype: torch.dtype
) -> None:
    """Those of the parameter and its state, and as many of the gradient's `values`."""
    f = passes[0].f
    for itemsize, its in _starts(passes, first, values, dtype).items():
        size = f.least(f.mul(length, itemsize), _MOST_AHEAD)
        with f.loop(0, size, _CACHE_LINE) as byte:
            for start in its:
                f.prefetch(f.at(start, "i8", byte), _LEVEL)
        with f.when(f.binary("icmp ne", f.binary("and", size, _CACHE_LINE - 1), 0)):
            for start in its:  # such a row may reach into one more line
                f.prefetch(f.at(start, "i8", f.add(size, -1)), _LEVEL)


def prefetch_vector(only: ListedPass, some: Lanes, dtype: torch.dtype) -> None:
    for itemsize, its in _starts([only], some.first, some.gradient, dtype).items():
        for byte, start in product(range(0, only.lanes * itemsize, _CACHE_LINE), its):
            only.f.prefetch(only.f.at(start, "i8", byte), _LEVEL)


def _starts(
    passes: Sequence[ListedPass], first: Value, values: Value, dtype: torch.dtype
) -> dict[int, list[Value]]:
    """By the size of an element."""
    f, starts = passes[0].f, {dtype.itemsize: [values]}
    for buffer, base in _bases(passes, Extent.ELEMENT):
        starts.setdefault(buffer.dtype.itemsize, []).append(f.at(base, TYPES[buffer.dtype], first))
    return starts


def _bases(passes: Sequence[ListedPass], extent: Extent) -> list[tuple[Buffer, Value]]:
    bases = {x: base for one in passes for x, base in one.bases.items() if x.extent == extent}
    return [(x, base) for x, base in bases.items() if x.role in (Role.PARAM, Role.STATE)]
