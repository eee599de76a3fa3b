"""Launches a program's Triton kernels, without ever waiting for the device."""

from __future__ import annotations

import functools
import hashlib
import linecache
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fusestep.backends.gpu import kernels, library
from fusestep.backends.launcher import Call, Listing, Shapes
from fusestep.backends.table import FAN_IN, TableLauncher
from fusestep.backends.tiling import LEAST_BAND, Sizes, Tiling, pieces
from fusestep.backends.transfer import on_device, upload
from fusestep.compiler.program import Program, Walk
from fusestep.language.graph import BLOCK, F64, I32, I64

# Without flushing, or fusing more than the graph asks for, a rule rounds alike under any options.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}
if torch.version.hip is None:
    OPTIONS["enable_reflect_ftz"] = False

_ENOUGH_PROGRAMS = 2048  # to fill a device
_LEAST_STRIP = 8  # blocks for each line, which keeps the partial results of rows small


@functools.cache
def jitted(source: str) -> Any:
    # Triton reads a function's source back through linecache.
    filename = f"<fusestep {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    scope = dict(vars(library))
    exec(compile(source, filename, "exec", dont_inherit=True), scope)
    return triton.jit(scope["kernel"], do_not_specialize=["tensors"])


@functools.lru_cache(256)
def _stage_kernels(program: Program) -> list[Any]:
    return [jitted(kernels.source(program, stage)) for stage in program.stages]


def check_device(device: torch.device) -> None:
    if device.type != ("cpu" if library.INTERPRETED else "cuda"):
        raise RuntimeError(
            "the gpu back end takes CUDA tensors, or CPU tensors with TRITON_INTERPRET=1; "
            f"got {device} with TRITON_INTERPRET={int(bool(library.INTERPRETED))}"
        )


class GpuLauncher(TableLauncher):
    name = "gpu"
    tiled_walks = (Walk.TILES, Walk.ROWS)

    def __init__(
        self, program: Program, device: torch.device, shapes: Shapes, scratch: Tensor | None = None
    ) -> None:
        check_device(device)
        self._kernels = _stage_kernels(program)
        super().__init__(program, device, shapes, scratch)
        self._table = torch.empty(self.words.shape, dtype=I64, device=device)
        if not library.INTERPRETED:  # a failure to compile or load must come before the first write
            for index in range(len(program.stages)):
                self._stage(index, load_only=True)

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
        self._bounds = on_device(np.concatenate([[0], self.chunk_counts.cumsum()]), self.device)
        chunks = torch.arange(self.chunks, device=self.device)
        self._owners = torch.searchsorted(self._bounds[1:], chunks, right=True).to(I32)
        size = max(self._partial_count, 1)
        self._partials = torch.empty(size, dtype=F64, device=self.device)

    def _stage_calls(self, index: int) -> list[Call]:
        if self.changed:
            upload(self.words, self._table)
            self.changed = False
        return [functools.partial(self._stage, index, load_only=False)]

    def _stage(self, index: int, load_only: bool) -> None:
        launch = functools.partial(self._launch, load_only=load_only)
        stages, kernel, tensors = self.program.stages, self._kernels[index], len(self.shapes)
        if not stages[index].is_pass:
            launch(kernel, -(-tensors // library.TENSORS.value), self._table, tensors)
            return
        backwards = self.program.runs_backwards(index)
        launch(kernel, self.chunks, self._table, self._owners, self._partials, backwards)
        folds, slots = self._folds[index], self.scratch.shape[1]
        for i, store in enumerate(folds):
            partials = (self._partials, len(folds), i, self._bounds)
            launch(
                library.fold_partials,
                tensors,
                *partials,
                self.scratch,
                store.slot,
                slots,
                store.fold,
            )

    def gather(self, values: Tensor, ids: Tensor, order: Tensor, summed: bool) -> Listing:
        """The kernels take it for granted that listed rows are aligned if their width allows."""
        aligned = values.clone() if values.data_ptr() % 16 else values
        return super().gather(aligned, ids, order, summed)

    def _sum_level(self, ids: Tensor, sources: Tensor, sums: Tensor, stride: int) -> None:
        sizes = (len(ids), sums.shape[1], stride, FAN_IN, kernels.LINES)
        self._launch(library.sum_level, -(-len(ids) // kernels.LINES), ids, sources, sums, *sizes)

    def _launch(self, kernel: Any, programs: int, *args: Any, load_only: bool = False) -> None:
        if library.INTERPRETED:
            with np.errstate(all="ignore"):
                kernel[(programs,)](*args)
            return
        with torch.cuda.device(self.device):
            compiled = kernel.run(*args, grid=(programs,), warmup=load_only, **OPTIONS)
            if load_only:
                compiled[programs, 1, 1]  # loads it, which a warm-up leaves to the first launch

    @classmethod
    def code(cls, program: Program, index: int) -> str:
        return kernels.source(program, program.stages[index])
