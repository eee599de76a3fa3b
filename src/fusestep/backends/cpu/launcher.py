"""Runs a program's kernels over the address table."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fusestep.backends.cpu import jit, kernels, listed, sorting
from fusestep.backends.cpu.kernels import Job
from fusestep.backends.cpu.listed_pass import Traits
from fusestep.backends.cpu.shares import Shares
from fusestep.backends.cpu.sums import Room
from fusestep.backends.launcher import Call, Shapes, SparseEntries
from fusestep.backends.table import (
    FAN_IN,
    Column,
    Listed,
    TableLauncher,
    in_one_dtype,
    own_dtype,
    tile_column,
)
from fusestep.backends.tiling import LEAST_BAND, Sizes, Tiling
from fusestep.compiler.program import Program, Store, Walk, cached_by_program
from fusestep.host import pool
from fusestep.host.recycling import Recycler
from fusestep.language.graph import Extent

_WORTH_A_THREAD = 1 << 15  # elements
_COST_OF_A_CHUNK = 256  # as so many more elements
_LONGEST_CHUNK = 1 << 18
_WORTH_COMPILING = 1 << 14  # listed rows in a step
_MOST_WIDTHS = 8
_ROW_PADDING = 32  # elements: whole vectors, and no cache line for two threads
_WIDEST_STRIP = 4096  # columns, whose running sums then stay in the nearest cache


def _source(program: Program, index: int, traits: Traits | None, target: jit.Target) -> str:
    """Empty for a pass that runs inside the next."""
    if not (program.walk.is_sparse and program.stages[index].is_pass):
        return kernels.source(program, program.stages[index], target)
    passes = listed.passes_at(program, index)
    traits = traits or Traits(own_dtype(program))
    return listed.source(program, passes, traits, target) if passes else ""


@cached_by_program
def _stage_kernels(
    program: Program, target: jit.Target, traits: Traits | None = None
) -> list[jit.Kernel | None]:
    if not target.converts_half and any(x.dtype == torch.float16 for x in program.buffers):
        raise RuntimeError('this processor cannot convert float16: use fusestep.backend("eager")')
    sources = (_source(program, i, traits, target) for i in range(len(program.stages)))
    return [jit.kernel(source, target) if source else None for source in sources]


def _chunk_sizes(elements: Sizes) -> Sizes:
    """Long chunks stream better, and short ones share out evenly. Threads play no part."""
    return np.asarray(np.clip(elements >> 4 & -_WORTH_A_THREAD, _WORTH_A_THREAD, _LONGEST_CHUNK))


def _row_spans(rows: Sizes | int, widths: Sizes) -> Sizes:
    return np.asarray(np.maximum(_chunk_sizes(rows * widths) // np.maximum(widths, 1), 1))


def _listed_spans(widths: Sizes, masked_rows: Sizes | int = 0) -> Sizes:
    """A listed row costs a cache line, however narrow it is. Only those of a mask can stream."""
    return _row_spans(masked_rows, np.maximum(widths, 16))


class CpuLauncher(TableLauncher):
    name = "cpu"

    def __init__(
        self, program: Program, device: torch.device, shapes: Shapes, scratch: Tensor | None = None
    ) -> None:
        # A kernel for each stage. Sparse steps choose theirs later, with a list for each width.
        self._kernels = [] if program.walk.is_sparse else [_stage_kernels(program, jit.host())]
        self._room, self._keys = np.zeros(len(Room), np.int64), Recycler()
        self._jobs = np.zeros((len(program.stages), len(Job)), np.int64)
        self._jobs[:, Job.TENSORS] = len(shapes)
        self._jobs[:, Job.BACKWARDS] = list(map(program.runs_backwards, range(len(self._jobs))))
        self._jobs[:, Job.ROOM] = self._room.ctypes.data
        self._calls: dict[tuple[int, int], list[Call]] = {}  # of a stage, for so many threads
        self._job_addresses = [job.ctypes.data for job in self._jobs]
        super().__init__(program, device, shapes, scratch)
        self._jobs[:, Job.TABLE] = self.words.ctypes.data

    def _spans_of(self, rows: NDArray[np.int64], widths: NDArray[np.int64]) -> ArrayLike:
        if self.program.walk == Walk.FLAT:
            return _chunk_sizes(rows * widths)
        if self.program.walk.is_sparse:
            return _listed_spans(widths)
        return _row_spans(rows, widths)

    def _tiling_of(self, matrices: Sizes, heights: Sizes, widths: Sizes) -> Tiling:
        strips = np.full_like(widths, _WIDEST_STRIP)
        rows = np.asarray(self._spans_of(matrices * heights, np.minimum(widths, strips)))
        if any(stage.folds(Extent.COLUMN) for stage in self.program.stages):
            rows = np.maximum(rows, LEAST_BAND)
        return Tiling.of(matrices, heights, widths, rows, strips, np.ones_like(widths))

    def _allocate(self) -> None:
        self._calls = {}
        self._owners = np.repeat(np.arange(len(self.shapes), dtype=np.int64), self.chunk_counts)
        self._partials = np.empty(self._partial_count)
        units = self.words[:, Column.ROWS if self.program.walk == Walk.TILES else Column.COUNT]
        elements = units if self.program.walk == Walk.FLAT else units * self.words[:, Column.WIDTH]
        self._threads = min(int(elements.sum()) // _WORTH_A_THREAD, self.chunks)
        costs = np.repeat(elements / self.chunk_counts + _COST_OF_A_CHUNK, self.chunk_counts)
        self._shares = Shares(costs, pool.threads_for(self._threads))
        self._jobs[:, Job.SHARES] = self._shares.address
        self._jobs[:, Job.OWNERS] = self._owners.ctypes.data
        self._jobs[:, Job.PARTIALS] = self._partials.ctypes.data
        self._fold_calls = [self._folding(folds) if folds else [] for folds in self._folds]

    def _folding(self, folds: Sequence[Store]) -> list[Call]:
        """Combines each tensor's chunks, always in the same order."""
        scratch, firsts = self.scratch.numpy(), self.words[:, Column.FIRST]
        return [
            functools.partial(
                (np.add if store.fold == "sum" else np.maximum).reduceat,
                self._partials[i : self.chunks * len(folds) : len(folds)],
                firsts,
                out=scratch[:, store.slot],
            )
            for i, store in enumerate(folds)
        ]

    def calls(self, index: int) -> list[Call]:
        key = index, pool.team()
        if key not in self._calls:
            self._calls[key] = super().calls(index)
        return self._calls[key]

    def _stage_calls(self, index: int) -> list[Call]:
        kernel, job = self._kernels[0][index], self._job_addresses[index]
        if not kernel:
            return []
        if not self.program.stages[index].is_pass:
            return [kernel.call(job)]
        if not self.program.walk.is_sparse:
            return [self._shares.reset, kernel.call(job, self._threads), *self._fold_calls[index]]
        vacate, calls = functools.partial(operator.setitem, self._room, Room.TAKEN, 0), []
        for kernel in filter(None, (its[index] for its in self._kernels)):
            calls += [vacate, self._shares.reset, kernel.call(job, self._threads)]
        return calls + self._fold_calls[index]

    def attach_entries(self, gradients: Sequence[SparseEntries], every_row: bool) -> Sizes:
        target = jit.host()
        gradients = in_one_dtype(gradients, takes_half=target.converts_half)
        found = sorting.sort(gradients, self.words[:, Column.ROWS], self._keys)
        if gradients[0].is_mask:
            self.words[:, Column.SPAN] = _listed_spans(self.words[:, Column.WIDTH], found.lengths)
        units = self._list(gradients, found, every_row)
        traits = self._traits(gradients, int(units.sum()))
        self._kernels = [_stage_kernels(self.program, target, its) for its in traits]
        room = self._make_room(int(found.lengths.max()), gradients[0].sum_dtype)
        self._memory_in_use = gradients, found, room
        return units

    def _traits(self, gradients: Sequence[SparseEntries], units: int) -> list[Traits]:
        """Much work gets a kernel for each width, which is quicker but takes longer to compile."""
        dtype = gradients[0].values.dtype
        widths = sorted(set(self.words[:, Column.WIDTH].tolist()))
        if units < _WORTH_COMPILING or len(widths) > _MOST_WIDTHS:
            return [Traits(dtype)]
        words = self.words[:, tile_column(self.program, 0) :].T
        switches = (Listed.WEIGHTS, Listed.EVERY_ROW, Listed.BITMAP, Listed.NUMBER_BITS)
        zeros = tuple(x for x in switches if not words[x].any())
        are_masks = bool(words[Listed.BITMAP].all()) and Listed.EVERY_ROW in zeros
        return [Traits(dtype, width, zeros, are_masks) for width in widths]

    def _make_room(self, longest: int, dtype: torch.dtype) -> Tensor:
        threads, levels = pool.threads_for(self._threads), 1
        while FAN_IN**levels < longest:
            levels += 1
        width = (int(self.words[:, Column.WIDTH].max()) + _ROW_PADDING) & -_ROW_PADDING
        sums = torch.zeros(2 + threads * levels, width, dtype=dtype, device="cpu")
        sums[1] = -0.0
        self._room[:] = 0, threads, width * dtype.itemsize, levels, sums.data_ptr()
        return sums

    @classmethod
    def code(cls, program: Program, index: int) -> str:
        return _source(program, index, None, jit.host()) or "; runs inside the next pass"
