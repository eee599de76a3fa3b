"""Runs a program's kernels over the address table."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fusestep.backends.cpu import duplicates, jit, kernels
from fusestep.backends.cpu.kernels import Job
from fusestep.backends.cpu.shares import Shares
from fusestep.backends.launcher import Call, Shapes
from fusestep.backends.table import Column, TableLauncher
from fusestep.backends.tiling import LEAST_BAND, Sizes, Tiling
from fusestep.compiler.program import Program, Store, Walk
from fusestep.language.graph import Extent

_WORTH_A_THREAD = 1 << 15  # elements
_COST_OF_A_CHUNK = 256  # as so many more elements
_LONGEST_CHUNK = 1 << 18
_WIDEST_STRIP = 4096  # columns, whose running sums then stay in the nearest cache


@functools.lru_cache(256)
def _stage_kernels(program: Program, target: jit.Target) -> list[jit.Kernel]:
    if not target.converts_half and any(x.dtype == torch.float16 for x in program.buffers):
        raise RuntimeError('this processor cannot convert float16: use fusestep.backend("eager")')
    return [jit.kernel(kernels.source(program, x, target), target) for x in program.stages]


@functools.cache
def _sum_kernel(dtype: torch.dtype, target: jit.Target) -> jit.Kernel:
    return jit.kernel(duplicates.source(dtype), target)


class CpuLauncher(TableLauncher):
    name = "cpu"

    def __init__(
        self, program: Program, device: torch.device, shapes: Shapes, scratch: Tensor | None = None
    ) -> None:
        self._kernels = _stage_kernels(program, jit.host())
        self._jobs = np.zeros((len(program.stages), len(Job)), np.int64)
        self._jobs[:, Job.TENSORS] = len(shapes)
        self._jobs[:, Job.BACKWARDS] = list(map(program.runs_backwards, range(len(self._jobs))))
        self._job_addresses = [job.ctypes.data for job in self._jobs]
        super().__init__(program, device, shapes, scratch)

    def _spans_of(self, rows: NDArray[np.int64], widths: NDArray[np.int64]) -> ArrayLike:
        """Long chunks stream better, and short ones share out evenly. Threads play no part."""
        elements: ArrayLike = np.clip(
            rows * widths >> 4 & -_WORTH_A_THREAD, _WORTH_A_THREAD, _LONGEST_CHUNK
        )
        if self.program.walk == Walk.FLAT:
            return elements
        elements = _WORTH_A_THREAD if self.program.walk.is_sparse else elements
        return np.asarray(np.maximum(elements // np.maximum(widths, 1), 1))

    def _tiling_of(self, matrices: Sizes, heights: Sizes, widths: Sizes) -> Tiling:
        strips = np.full_like(widths, _WIDEST_STRIP)
        rows = np.asarray(self._spans_of(matrices * heights, np.minimum(widths, strips)))
        if any(stage.folds(Extent.COLUMN) for stage in self.program.stages):
            rows = np.maximum(rows, LEAST_BAND)
        return Tiling.of(matrices, heights, widths, rows, strips, np.ones_like(widths))

    def _allocate(self) -> None:
        self._owners = np.repeat(np.arange(len(self.shapes), dtype=np.int64), self.chunk_counts)
        self._partials = np.empty(self._partial_count)
        units = self.words[:, Column.ROWS if self.program.walk == Walk.TILES else Column.COUNT]
        elements = units if self.program.walk == Walk.FLAT else units * self.words[:, Column.WIDTH]
        self._threads = min(int(elements.sum()) // _WORTH_A_THREAD, self.chunks)
        costs = np.repeat(elements / self.chunk_counts + _COST_OF_A_CHUNK, self.chunk_counts)
        self._shares = Shares(costs, jit.threads_for(self._threads))
        self._jobs[:, Job.SHARES] = self._shares.address
        self._jobs[:, Job.TABLE] = self.words.ctypes.data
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

    def _stage_calls(self, index: int) -> list[Call]:
        kernel, job = self._kernels[index], self._job_addresses[index]
        if not self.program.stages[index].is_pass:
            return [kernel.call(job)]
        return [self._shares.reset, kernel.call(job, self._threads), *self._fold_calls[index]]

    def _sum_level(self, ids: Tensor, sources: Tensor, sums: Tensor, stride: int) -> None:
        chunks = -(-len(ids) // duplicates.POSITIONS)
        addresses = [tensor.data_ptr() for tensor in (ids, sources, sums)]
        shares = Shares(np.ones(chunks), jit.threads_for(chunks))
        job = np.array([shares.address, len(ids), sums.shape[1], stride, *addresses], np.int64)
        _sum_kernel(sums.dtype, jit.host()).call(job.ctypes.data, chunks)()

    @classmethod
    def code(cls, program: Program, index: int) -> str:
        return kernels.source(program, program.stages[index], jit.host())
