"""The address table that compiled kernels read: one row of 64-bit words for each tensor."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fusestep.backends.launcher import Launcher, Listing, Shapes
from fusestep.compiler.program import Program, Walk
from fusestep.language.graph import Buffer, Extent

FAN_IN = 32  # duplicates are summed as a tree, which spreads a long run over many workers


class Column(IntEnum):
    """The first words of a row. The address of each of the program's buffers follows."""

    COUNT = 0  # units to walk: elements, rows, or listed ids
    SPAN = 1  # units in a chunk
    FIRST = 2  # the tensor's first chunk
    ROWS = 3
    WIDTH = 4
    IDS = 5
    SOURCES = 6  # for each id, the address of its gradient


def column_of(program: Program, buffer: Buffer) -> int:
    return len(Column) + program.buffers.index(buffer)


def row_length(program: Program) -> int:
    return len(Column) + len(program.buffers)


class TableLauncher(Launcher):
    takes_addresses = True

    def __init__(
        self, program: Program, device: torch.device, shapes: Shapes, scratch: Tensor | None = None
    ) -> None:
        self.words = np.zeros((len(shapes), row_length(program)), np.int64)
        self.changed = True
        self._folds = [stage.folds(Extent.TENSOR) for stage in program.stages]
        self._columns = {buffer: i for i, buffer in enumerate(program.buffers, len(Column))}
        super().__init__(program, device, shapes, scratch)
        rows, widths = np.asarray(shapes, np.int64).T
        self.words[:, Column.ROWS], self.words[:, Column.WIDTH] = rows, widths
        self.words[:, Column.SPAN] = self._spans_of(rows, widths)
        counts = {Walk.FLAT: rows * widths, Walk.ROWS: rows}  # listed rows come with each step
        self._divide(counts.get(program.walk, rows * 0))

    def _divide(self, counts: Sequence[int]) -> None:
        self.words[:, Column.COUNT] = counts
        # An empty tensor gets a chunk too, which leaves the neutral result of each reduction.
        self.chunk_counts = np.maximum(-(-np.asarray(counts) // self.words[:, Column.SPAN]), 1)
        self.words[:, Column.FIRST] = np.cumsum(self.chunk_counts) - self.chunk_counts
        self.chunks = int(self.chunk_counts.sum())
        self._partial_count = self.chunks * max(map(len, self._folds), default=0)
        self.changed = True
        self._allocate()

    def attach(self, buffer: Buffer, tensors: Sequence[Tensor]) -> None:
        self.attach_addresses([buffer], np.array([list(map(Tensor.data_ptr, tensors))]))

    def attach_at(self, buffer: Buffer, memory: Tensor, offsets: NDArray[np.int64]) -> None:
        self.attach_addresses([buffer], memory.data_ptr() + memory.itemsize * offsets[None])

    def attach_addresses(self, buffers: Sequence[Buffer], addresses: NDArray[np.int64]) -> None:
        self.changed = True
        for column, its in zip(map(self._columns.get, buffers), addresses, strict=True):
            if column:
                self.words[:, column] = its

    def attach_listings(self, listings: Sequence[Listing]) -> None:
        self.words[:, Column.IDS] = [listing.ids.data_ptr() for listing in listings]
        self.words[:, Column.SOURCES] = [listing.sources.data_ptr() for listing in listings]
        self._divide([len(listing.ids) for listing in listings])

    def gather(self, values: Tensor, ids: Tensor, order: Tensor, summed: bool) -> Listing:
        count, width = values.shape
        sources = (order * (width * values.itemsize)).add_(values.data_ptr())
        sums = values.new_empty(count + 1 if summed else 1, width)
        zero = sums[-1].zero_().data_ptr()
        stride = 1
        while summed and stride < count:
            self._sum_level(ids, sources, sums, stride)
            stride *= FAN_IN
        return Listing(ids, sources, zero, (values, sums))

    @abstractmethod
    def _spans_of(self, rows: NDArray[np.int64], widths: NDArray[np.int64]) -> ArrayLike:
        """The units in a chunk of each tensor. Walked flat, that is a whole number of blocks."""

    @abstractmethod
    def _allocate(self) -> None:
        """Makes the map from chunk to tensor, and room for each chunk's partial results."""

    @abstractmethod
    def _sum_level(self, ids: Tensor, sources: Tensor, sums: Tensor, stride: int) -> None:
        """One level of the tree, which works in spans of `stride * FAN_IN` positions.

        Within a span, the first position k of each id adds the later multiples of `stride` that
        have its id. If there are any, the sum goes to `sums[k]`, and `sources[k]` points there.
        """
