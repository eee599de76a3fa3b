"""Launches a program's Triton kernels, without ever waiting for the device."""

from __future__ import annotations

import functools
import itertools
import linecache
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fusestep.backends.gpu import kernels, library, sorting, sums
from fusestep.backends.gpu.launching import launch
from fusestep.backends.gpu.listed import ListedPass
from fusestep.backends.gpu.writer import type_of
from fusestep.backends.launcher import Call, Shapes, SparseEntries
from fusestep.backends.table import FAN_IN, Column, Sorted, TableLauncher, in_one_dtype, own_dtype
from fusestep.backends.tiling import LEAST_BAND, Sizes, Tiling, offsets_for, pieces
from fusestep.backends.transfer import is_capturing, keep_for_replays, on_device, upload
from fusestep.compiler.program import Program, Walk, cached_by_program
from fusestep.language.graph import BLOCK, F64, I64

_ENOUGH_PROGRAMS = 2048  # to fill a device
_LEAST_STRIP = 8  # blocks for each line, which keeps the partial results of rows small
_numbers = itertools.count()


@functools.lru_cache(16)  # beside those that programs hold
def jitted(source: str) -> Any:
    # Triton reads a function's source back through linecache.
    filename = f"<fusestep kernel {next(_numbers)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    scope = dict(vars(library))
    exec(compile(source, filename, "exec", dont_inherit=True), scope)
    weakref.finalize(scope["kernel"], linecache.cache.pop, filename, None)
    return triton.jit(scope["kernel"], do_not_specialize=["tensors"])


def _source(program: Program, index: int, values: torch.dtype | None) -> str:
    """`values` is the dtype of a sparse gradient's entries, if that is not the program's own."""
    listed = functools.partial(ListedPass, values=values or own_dtype(program))
    return kernels.source(
        program, program.stages[index], listed if program.walk.is_sparse else None
    )


@cached_by_program
def _stage_kernels(program: Program, values: torch.dtype | None = None) -> list[Any]:
    return [jitted(_source(program, i, values)) for i in range(len(program.stages))]


def check_device(device: torch.device) -> None:
    if device.type != ("cpu" if library.INTERPRETED else "cuda"):
        raise RuntimeError(
            "the gpu back end takes CUDA tensors, or CPU tensors with TRITON_INTERPRET=1; "
            f"got {device} with TRITON_INTERPRET={int(bool(library.INTERPRETED))}"
        )


class _Division:
    """Of a launch's work among the tensors. Batches of one size have the same at every step."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._counts = device, b""

    def divide(self, counts: Sizes) -> Tensor:
        """Returns the tensor that owns each piece."""
        if (wanted := counts.tobytes()) != self._counts:
            self._counts, bounds = b"", np.concatenate([[0], counts.cumsum()])
            self.bounds = on_device(bounds, self._device)
            numbers = torch.arange(bounds[-1], device=self._device)
            self.owners = torch.searchsorted(self.bounds[1:], numbers, right=True, out_int32=True)
            self._counts = wanted
        return self.owners


class GpuLauncher(TableLauncher):
    name = "gpu"
    tiled_walks = (Walk.TILES, Walk.ROWS)

    def __init__(
        self, program: Program, device: torch.device, shapes: Shapes, scratch: Tensor | None = None
    ) -> None:
        check_device(device)
        self._kernels: list[Any] = []
        self._chunks, self._spans = _Division(device), _Division(device)
        super().__init__(program, device, shapes, scratch)
        self._table = torch.empty(self.words.shape, dtype=I64, device=device)
        if not program.walk.is_sparse:
            self._use(_stage_kernels(program))

    def _use(self, stage_kernels: list[Any]) -> None:
        """A failure to compile or load must come before the first write."""
        if stage_kernels is not self._kernels:
            for index, kernel in enumerate(() if library.INTERPRETED else stage_kernels):
                self._stage(kernel, index, load_only=True)
            self._kernels = stage_kernels

    def _spans_of(self, rows: NDArray[np.int64], widths: NDArray[np.int64]) -> ArrayLike:
        return kernels.LINES * BLOCK if self.program.walk == Walk.FLAT else kernels.LINES

    def _tiling_of(self, matrices: Sizes, heights: Sizes, widths: Sizes) -> Tiling:
        """Few rows fill the device with strips, and a tile with several lines for each."""
        blocks, rows, fan = pieces(widths, BLOCK), np.full_like(widths, LEAST_BAND), widths * 0 + 1
        if kernels.can_fan_out(self.program):
            rows[:] = kernels.LINES
            most = np.minimum(kernels.LINES // np.maximum(heights, 1), blocks // _LEAST_STRIP)
            fan <<= np.log2(np.maximum(most, 1)).astype(np.int64)
        strips = pieces(np.full_like(widths, _ENOUGH_PROGRAMS), pieces(matrices * heights, rows))
        strip = np.maximum(pieces(blocks, strips * fan), _LEAST_STRIP) * fan * BLOCK
        return Tiling.of(matrices, heights, widths, rows, strip, fan)

    def _allocate(self) -> None:
        self._chunks.divide(self.chunk_counts)
        size = max(self._partial_count, 1)
        self._partials = torch.empty(size, dtype=F64, device=self.device)

    def _stage_calls(self, index: int) -> list[Call]:
        if self.changed:
            upload(self.words, self._table)
            self.changed = False
        return [functools.partial(self._stage, self._kernels[index], index, load_only=False)]

    def _stage(self, kernel: Any, index: int, load_only: bool) -> None:
        start = functools.partial(launch, load_only=load_only)
        stages, tensors, device = self.program.stages, len(self.shapes), self.device
        if not stages[index].is_pass:
            start(kernel, device, -(-tensors // library.TENSORS.value), self._table, tensors)
            return
        backwards, owners = self.program.runs_backwards(index), self._chunks.owners
        start(kernel, device, self.chunks, self._table, owners, self._partials, backwards)
        folds, slots = self._folds[index], self.scratch.shape[1]
        for i, store in enumerate(folds):
            partials = (self._partials, len(folds), i, self._chunks.bounds)
            results = (self.scratch, store.slot, slots, store.fold)
            start(library.fold_partials, device, tensors, *partials, *results)

    def attach_entries(self, gradients: Sequence[SparseEntries], every_row: bool) -> Sizes:
        gradients = in_one_dtype(gradients)
        found = sorting.sort(gradients, self.words[:, Column.ROWS])
        addresses, memory = self._sum_long_runs(gradients, found)
        units = self._list(gradients, found, every_row, addresses)
        self._memory_in_use = gradients, found, memory
        if is_capturing():  # nobody else holds the gradients of fused lookups
            keep_for_replays(gradients, self)
        self._use(_stage_kernels(self.program, gradients[0].values.dtype))
        return units

    def _sum_long_runs(
        self, gradients: Sequence[SparseEntries], found: Sorted
    ) -> tuple[Sizes, Tensor | None]:
        """Returns the address of each tensor's sums, or 0 if it needs none, and their memory."""
        has_runs = [not (x.is_mask or x.is_coalesced) and len(x.ids) > FAN_IN for x in gradients]
        spans, widths = pieces(found.lengths, FAN_IN) * has_runs, self.words[:, Column.WIDTH]
        if self.program.walk != Walk.SUMMED_ROWS or not spans.any():
            return spans * 0, None
        dtypes = gradients[0].values.dtype, gradients[0].sum_dtype
        offsets, size = offsets_for(2 * spans * widths)
        memory = torch.empty(size, dtype=dtypes[1], device=self.device)
        addresses = (memory.data_ptr() + memory.itemsize * offsets) * has_runs
        values = [x.values.data_ptr() for x in gradients]
        words = [spans.cumsum() - spans, found.lengths, widths, *found[1:4], values, addresses]
        tasks = on_device(np.array(words, np.int64).T.copy(), self.device)
        owners = self._spans.divide(spans)
        types, stride = [getattr(tl, type_of(x).removeprefix("tl.")) for x in dtypes], 0
        while stride < spans.max():
            launch(sums.sum_level, self.device, 2 * len(owners), tasks, owners, stride, *types)
            stride = max(stride * FAN_IN, 1)
        return addresses, memory

    @classmethod
    def code(cls, program: Program, index: int) -> str:
        return _source(program, index, None)
