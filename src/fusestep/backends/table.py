"""The address table that compiled kernels read: one row of 64-bit words for each tensor."""

from __future__ import annotations

import operator
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fusestep.backends.launcher import Call, Launcher, Shapes, SparseEntries
from fusestep.backends.tiling import Sizes, Tile, Tiling, offsets_for
from fusestep.compiler.program import Program, Stage, Store, Walk
from fusestep.language.graph import F32, F64, Buffer, Extent, Role, load

FAN_IN = 32  # duplicates are summed as a tree, which keeps a long run accurate


class Column(IntEnum):
    """The first words of a row. The address of each of the program's buffers follows."""

    COUNT = 0  # units to walk: elements, rows, tiles or listed ids
    SPAN = 1  # units in a chunk
    FIRST = 2  # the tensor's first chunk
    ROWS = 3
    WIDTH = 4
    IDS = 5
    PLACES = 6  # for each id, its row of values


class Listed(IntEnum):
    """The last words of a row, where the gradient is sparse."""

    LENGTH = 0  # of the sorted entries
    VALUES = 1
    WEIGHTS = 2  # for each id, or 0 if there are none
    EVERY_ROW = 3  # whether the units to walk are all rows, and not the entries
    BITMAP = 4  # of a mask, whose rows have the values with their own numbers; or 0
    SUMS = 5  # of long runs of one id, where a back end makes them before the pass; or 0
    NUMBER_BITS = 6  # below each id, where a back end sorts each entry's number along with it


class Sorted(NamedTuple):
    """For each tensor: its number of entries, and the addresses of their columns."""

    lengths: Sizes
    ids: Sizes
    places: Sizes
    weights: Sizes  # 0 where there are none
    memory: object
    number_bits: Sizes | int = 0  # with these, places and weights stay in their order, by number
    bitmaps: Sizes | int = 0


def _folds_in_partials(program: Program) -> list[Store]:
    """The reductions of which each tile finds a partial. Where those go has a word of its own."""
    stages = program.stages if program.walk == Walk.TILES else ()
    return [x for stage in stages for x in stage.folds(Extent.ROW) + stage.folds(Extent.COLUMN)]


def column_of(program: Program, stage: Stage, buffer: Buffer) -> int:
    in_partials = [store.buffer for store in _folds_in_partials(program)]
    if buffer in in_partials and buffer in stage.writes:
        return tile_column(program, len(Tile) + in_partials.index(buffer))
    return len(Column) + program.buffers.index(buffer)


def tile_column(program: Program, word: int) -> int:
    return len(Column) + len(program.buffers) + word


def row_length(program: Program) -> int:
    words = len(Tile) + len(_folds_in_partials(program)) if program.walk == Walk.TILES else 0
    return tile_column(program, len(Listed) if program.walk.is_sparse else words)


def own_dtype(program: Program) -> torch.dtype:
    """In which a sparse gradient is summed."""
    return next((x.dtype for x in program.buffers if x.role == Role.GRAD), F32)


def in_one_dtype(
    gradients: Sequence[SparseEntries], takes_half: bool = True
) -> Sequence[SparseEntries]:
    """A kernel widens narrow values as it reads them, but only those of one dtype."""
    dtypes = {x.values.dtype for x in gradients}
    if len(dtypes) == 1 and (takes_half or torch.float16 not in dtypes):
        return gradients
    return [x._replace(values=x.values.to(x.sum_dtype)) for x in gradients]


_PARTIALS = Buffer(Role.SCRATCH, "partials", Extent.ELEMENT, F64)
_WHOLE = Buffer(Role.SCRATCH, "whole", Extent.COLUMN, F64)


@cache
def _combining(fold: str) -> Program:
    """Partial results are the rows of a matrix, so they combine as its columns are reduced."""
    return Program(
        (Stage(Extent.ELEMENT, (Store(_WHOLE, load(_PARTIALS), fold=fold),)),), Walk.TILES
    )


class _Partials(NamedTuple):
    """Of one reduction over rows or columns. A tensor with a single part needs no combining."""

    stage: int
    column: int
    tensors: Sizes  # those with several partials
    addresses: Sizes  # of their partials
    combiner: Launcher | None


class TableLauncher(Launcher):
    takes_addresses = True

    def __init__(
        self, program: Program, device: torch.device, shapes: Shapes, scratch: Tensor | None = None
    ) -> None:
        self.words = np.zeros((len(shapes), row_length(program)), np.int64)
        self.changed = True
        self._memory_in_use: object = None  # that the words point into, during a sparse step
        self._folds = [stage.folds(Extent.TENSOR) for stage in program.stages]
        self._columns = {buffer: i for i, buffer in enumerate(program.buffers, len(Column))}
        self._of_tiles: dict[Buffer, _Partials] = {}
        super().__init__(program, device, shapes, scratch)
        rows, widths, matrices = np.asarray(shapes, np.int64).T
        self.words[:, Column.ROWS], self.words[:, Column.WIDTH] = rows, widths
        if program.walk == Walk.TILES:
            self._tile(self._tiling_of(matrices, rows // np.maximum(matrices, 1), widths))
            return
        self.words[:, Column.SPAN] = self._spans_of(rows, widths)
        counts = {Walk.FLAT: rows * widths, Walk.ROWS: rows}  # listed rows come with each step
        self._divide(counts.get(program.walk, rows * 0))

    def _tile(self, tiling: Tiling) -> None:
        program, first = self.program, tile_column(self.program, 0)
        self.words[:, first : first + len(Tile)] = np.stack(tiling, 1)
        self.words[:, Column.SPAN] = 1
        self._divide(tiling.chunks)
        sides = {
            Extent.ROW: (tiling.strips * tiling.fan, self.words[:, Column.ROWS]),
            Extent.COLUMN: (tiling.bands, tiling.matrices * self.words[:, Column.WIDTH]),
        }
        places = {
            x: offsets_for(partials * length * (partials > 1))
            for x, (partials, length) in sides.items()
        }
        # Parts are combined within their stage, so all stages use the same memory for them.
        sizes = [sum(len(x.folds(y)) * places[y][1] for y in sides) for x in program.stages]
        self._memory = torch.empty(max(sizes, default=0), dtype=F64, device=self.device)
        for index, stage in enumerate(program.stages):
            start = 0
            for store in stage.folds(Extent.ROW) + stage.folds(Extent.COLUMN):
                partials, length = sides[store.buffer.extent]
                offsets, size = places[store.buffer.extent]
                tensors, combiner = np.flatnonzero(partials > 1), None
                addresses = self._memory.data_ptr() + F64.itemsize * (start + offsets[tensors])
                if len(tensors):
                    shapes = np.stack([partials, length, np.ones_like(partials)], 1)[tensors]
                    combiner = type(self)(_combining(store.fold), self.device, shapes)
                    combiner._attach(_PARTIALS, addresses)
                column = column_of(program, stage, store.buffer)
                self._of_tiles[store.buffer] = _Partials(
                    index, column, tensors, addresses, combiner
                )
                start += size

    def _divide(self, counts: Sequence[int] | Sizes) -> None:
        self.words[:, Column.COUNT] = counts
        # An empty tensor gets a chunk too, which leaves the neutral result of each reduction.
        self.chunk_counts = np.maximum(-(-np.asarray(counts) // self.words[:, Column.SPAN]), 1)
        self.words[:, Column.FIRST] = np.cumsum(self.chunk_counts) - self.chunk_counts
        self.chunks = int(self.chunk_counts.sum())
        self._partial_count = self.chunks * max(map(len, self._folds), default=0)
        self.changed = True
        self._allocate()

    def attach(self, buffer: Buffer, tensors: Sequence[Tensor]) -> None:
        self._attach(buffer, np.array(list(map(Tensor.data_ptr, tensors))))

    def attach_at(self, buffer: Buffer, memory: Tensor, offsets: NDArray[np.int64]) -> None:
        self._attach(buffer, memory.data_ptr() + memory.itemsize * offsets)

    def _attach(self, buffer: Buffer, addresses: NDArray[np.int64]) -> None:
        for call in self.address_calls({buffer: addresses}):
            call()

    def address_calls(self, addresses: Mapping[Buffer, Sizes]) -> list[Call]:
        calls: list[Call] = [partial(setattr, self, "changed", True)]
        by_column, put = self.words.T, operator.setitem
        for buffer, its in addresses.items():
            if column := self._columns.get(buffer):
                calls.append(partial(put, by_column[column], ..., its))
            if partials := self._of_tiles.get(buffer):
                words = by_column[partials.column]
                calls.append(partial(put, words, ..., its))
                calls.append(partial(put, words, partials.tensors, partials.addresses))
                if partials.combiner:
                    wholes = np.empty_like(partials.addresses)
                    calls.append(partial(its.take, partials.tensors, out=wholes))
                    calls += partials.combiner.address_calls({_WHOLE: wholes})
        return calls

    def calls(self, index: int) -> list[Call]:
        calls = self._stage_calls(index)
        for partials in self._of_tiles.values():
            if partials.stage == index and partials.combiner:
                calls += partials.combiner.calls(0)
        return calls

    def _list(
        self,
        gradients: Sequence[SparseEntries],
        found: Sorted,
        every_row: bool,
        sums: ArrayLike = 0,
    ) -> Sizes:
        """Returns the number of units in each tensor."""
        self.words[:, Column.IDS], self.words[:, Column.PLACES] = found.ids, found.places
        listed = self.words[:, tile_column(self.program, 0) :].T
        listed[Listed.LENGTH], listed[Listed.WEIGHTS] = found.lengths, found.weights
        listed[Listed.NUMBER_BITS], listed[Listed.BITMAP] = found.number_bits, found.bitmaps
        listed[Listed.VALUES] = [x.values.data_ptr() for x in gradients]
        listed[Listed.EVERY_ROW], listed[Listed.SUMS] = every_row, sums
        self._divide(units := self.words[:, Column.ROWS] if every_row else found.lengths)
        return units

    def release(self) -> None:
        self._memory_in_use = None

    @abstractmethod
    def _spans_of(self, rows: NDArray[np.int64], widths: NDArray[np.int64]) -> ArrayLike:
        """The units in a chunk of each tensor. Walked flat, that is a whole number of blocks."""

    @abstractmethod
    def _tiling_of(self, matrices: Sizes, heights: Sizes, widths: Sizes) -> Tiling:
        """It depends on the shapes alone, and so do the results."""

    @abstractmethod
    def _stage_calls(self, index: int) -> list[Call]:
        """What runs a stage's kernel, and combines its chunks' results for each tensor."""

    @abstractmethod
    def _allocate(self) -> None:
        """Makes the map from chunk to tensor, and room for each chunk's partial results."""
