"""What a parameter and its group decide: the shape that the rule sees, and every state's spec."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.backends.launcher import Matrix
from fusestep.compiler.cache import compile_rule
from fusestep.compiler.compiled import CacheKey, CompiledRule
from fusestep.compiler.missed_decay import CATCH_UP, ROW_SUMS
from fusestep.compiler.modes import AVERAGE
from fusestep.compiler.program import ALONG_ROWS, Walk
from fusestep.compiler.settings import Settings
from fusestep.language.graph import BLOCK, Buffer, Extent, Sides
from fusestep.language.shapes import AXES, Axes, axes_of_dims
from fusestep.language.trace import stack_shape
from fusestep.parameters.memory import Form, dense_strides
from fusestep.parameters.shards import Sharding, local

# Smaller or narrower tensors are not coded in int8: their ranges would outweigh the saving.
MIN_BLOCKED_NUMEL = 4096
MIN_BLOCKED_WIDTH = BLOCK // 2


class Spec(NamedTuple):
    """One tensor of a parameter's state."""

    shape: tuple[int, ...]  # of the whole
    sharding: Sharding | None
    form: Form  # of this rank's part


@dataclass(frozen=True, eq=False)
class Layout:
    """Holds no tensor, so equal parameters of a group share one."""

    shape: tuple[int, ...]  # of the whole
    sharding: Sharding | None
    form: Form  # of this rank's part, with the strides in which kernels take it
    key: CacheKey
    compiled: CompiledRule  # for a dense gradient; any other gives the same formats and states

    @property
    def device(self) -> torch.device:
        """Where its step runs and its scalars live. MPS has no float64, and meta no kernels."""
        is_elsewhere = self.form.device.type in ("mps", "meta")
        return torch.device("cpu") if is_elsewhere else self.form.device

    @cached_property
    def specs(self) -> dict[Buffer, Spec]:
        windows = {state.format.buffer: state.window for state in self.compiled.states}
        return {x: self.spec(x, windows.get(x)) for x in self.compiled.state_buffers}

    @cached_property
    def state_forms(self) -> tuple[Form, ...]:
        return tuple(spec.form for spec in self.specs.values())

    def with_sides(self, sides: Sides) -> Layout:
        """That of a matrix for each of the parameter's, which is sharded along the same axes."""
        if not sides:
            return self
        shape = (*(self.shape[:-2] if self.compiled.stacked else ()), *sides)
        last = {Axes.ROWS: len(shape) - 2, Axes.COLUMNS: len(shape) - 1}
        dims = {dim: last.get(axis, dim) for dim, axis in enumerate(self._axes)}
        sharding = self.sharding and self.sharding.reduced(dims)
        own = sharding.shard_of(torch.empty(shape, device="meta")).shape if sharding else shape
        form = self.form._replace(shape=tuple(own), strides=dense_strides(own))
        return replace(self, shape=shape, sharding=sharding, form=form)

    def spec(self, buffer: Buffer, window: int | None = None) -> Spec:
        if buffer.sides:
            return self._matrix_spec(buffer)
        # A state has the shape that its marker says, even where kernels take it for elements.
        marked = (x.marker.extent for x in self.compiled.states if x.name == buffer.name)
        buffer = buffer._replace(extent=next(marked, buffer.extent))
        form, sharding, dtype, extent = self.form, self.sharding, buffer.dtype, buffer.extent
        if extent <= Extent.TENSOR:
            shape: tuple[int, ...] = () if window is None else (window,)
            return Spec(shape, None, Form(Tensor, dtype, self.device, shape, dense_strides(shape)))
        if form.dtype.is_complex and extent in ALONG_ROWS:
            dtype = dtype.to_complex()
        shape = self._shape_of(buffer, form.shape)
        strides = (
            (*form.strides, 1)[: len(shape)] if extent == Extent.ELEMENT else dense_strides(shape)
        )
        if sharding and extent != Extent.ELEMENT:
            kept = self._dims_of(Extent.ROW if extent == Extent.BLOCK else extent)
            places = kept if self._keeps_dims(buffer) else range(len(kept))
            sharding = sharding.reduced(dict(zip(kept, places, strict=True)))
        its = Form(Tensor, dtype, form.device, shape, strides)
        return Spec(self._shape_of(buffer, self.shape), sharding, its)

    def _matrix_spec(self, buffer: Buffer) -> Spec:
        own = self.with_sides(buffer.sides)
        is_vector = any(x.is_vector for x in self.compiled.states if x.name == buffer.name)
        if is_vector and own.sharding and len(own.shape) - 1 in dict(own.sharding.splits).values():
            raise ValueError(
                f"state {buffer.name!r} is a vector, and has no columns to shard as its "
                "parameter's are: give its shape a second side of 1"
            )
        whole, shape = (x[: len(x) - is_vector] for x in (own.shape, own.form.shape))
        form = Form(Tensor, buffer.dtype, self.form.device, shape, dense_strides(shape))
        return Spec(whole, own.sharding, form)

    def _shape_of(self, buffer: Buffer, shape: Sequence[int]) -> tuple[int, ...]:
        """That of a state which grows with the parameter, beside this shape of the parameter."""
        if buffer.extent == Extent.ELEMENT:
            # Loaders that compare shapes but not dtypes then refuse to take codes for numbers.
            return (*shape, 1) if buffer.dtype == torch.int8 else tuple(shape)
        if buffer.extent == Extent.BLOCK:
            rows = tuple(shape[: len(self._dims_of(Extent.ROW))]) if len(shape) > 1 else ()
            return (*rows, -(-math.prod(shape[len(rows) :]) // BLOCK))
        kept = self._dims_of(buffer.extent)
        if not self._keeps_dims(buffer):
            return tuple(shape[dim] for dim in kept)
        if buffer.extent == Extent.ROW and not self.compiled.stacked:
            return math.prod(shape[:1]), 1
        return tuple(size if dim in kept else 1 for dim, size in enumerate(shape))

    def _keeps_dims(self, buffer: Buffer) -> bool:
        return all(x.marker.keepdim for x in self.compiled.states if x.name == buffer.name)

    @property
    def _axes(self) -> list[Axes]:
        return axes_of_dims(len(self.shape), self.compiled.stacked)

    def _dims_of(self, extent: Extent) -> list[int]:
        """The parameter's dimensions along which values of this extent vary."""
        return [dim for dim, axis in enumerate(self._axes) if axis in AXES[extent]]

    @property
    def groups(self) -> tuple[tuple[Axes, Any], ...]:
        """The process groups that it is spread over, each with the axis that it splits."""
        return (
            tuple((self._axes[dim], x) for dim, x in self.sharding.groups) if self.sharding else ()
        )

    @property
    def cuts_blocks(self) -> bool:
        """Whether its shards would divide the blocks of int8 state, which lie within rows."""
        rows = len(self._dims_of(Extent.ROW)) if len(self.shape) > 1 else 0
        return any(dim >= rows for _, dim in self.sharding.splits) if self.sharding else False

    def matrix(self, row_dims: int | None = None) -> Matrix:
        """This rank's part, as kernels walk it. A sparse gradient has its own idea of a row."""
        if row_dims is not None:
            return as_matrix(self.form.shape, self.form.dtype.is_complex, row_dims)
        matrices, height, width = self._sides(self.form.shape)
        return Matrix(matrices * height, width, matrices)

    def _sides(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """The numbers of matrices, of their rows, and of real numbers in a row."""
        matrices, rows, columns = stack_shape(shape, self.compiled.stacked)
        return matrices, rows, columns * (1 + self.form.dtype.is_complex)

    @cached_property
    def facts(self) -> tuple[int, ...]:
        """In the order of `Fact`. The ordinal and the rank are left to the plan."""
        matrices, height, width = self._sides(self.shape)
        offset = self.sharding.offset(self.shape) if self.sharding else 0
        return matrices * height * width, width, 0, offset, height, matrices, *self._place(), 0

    def _place(self) -> tuple[int, int, int]:
        """Where the shard starts in the whole, the length of its runs, and the gap after each."""
        if not (self.sharding and self.compiled.draws and math.prod(self.form.shape)):
            return 0, 1, 0
        box, shape = self.sharding.box(self.shape) or [], self.shape
        cut = [dim for dim, its in enumerate(box) if dim and len(its) < shape[dim]]
        if not box or cut[1:]:
            raise ValueError(
                f"random numbers need shards that are blocks, cut along the first dimension and at "
                f"most one other, and it is placed as {self.sharding}"
            )
        strides = [x * (1 + self.form.dtype.is_complex) for x in dense_strides(shape)]
        start, dim = sum(x.start * y for x, y in zip(box, strides, strict=True)), max([0, *cut])
        return start, len(box[dim]) * strides[dim], (shape[dim] - len(box[dim])) * strides[dim]


def as_matrix(shape: Sequence[int], is_complex: bool, row_dims: int = 1) -> Matrix:
    return Matrix(math.prod(shape[:row_dims]), math.prod(shape[row_dims:]) * (1 + is_complex))


def layout_of(
    param: Tensor,
    settings: Settings,
    entry: Mapping[str, Any],
    sparse: bool | None = None,
    keeps_wide: bool = True,
    method: str = "update",
) -> Layout:
    """`entry` is the state so far, and `sparse` the kind of gradient at hand, if one is.

    They matter only to the order of elements in memory, and to state that int8 cannot code: that is
    bfloat16, but with `keeps_wide` it stays float32 where the first release has made it so.
    """
    form, sharding, dtype = Form.of(local(param)), Sharding.of(param), param.dtype.to_real()
    splits, shape = sharding.splits if sharding else [], tuple(param.shape)
    key = CacheKey(
        dtype,
        dtype,
        param.is_complex(),
        ndim=len(shape),
        shape=shape,
        device=form.device,
        has_gaps=any(dim for _, dim in splits),
    )
    if AVERAGE in entry and settings["ema_decay"] is None:
        key = replace(key, has_average=True)
    if ROW_SUMS in entry and settings["lazy"] != CATCH_UP:
        key = replace(key, owes_decay=True)
    if param.shape[-2:] == (1, 1) and not param.is_complex():
        key = replace(key, unit_matrices=all(dim < param.dim() - 2 for _, dim in splits))
    if settings["state_dtype"] == torch.int8:
        key = _with_int8(key, param, settings, entry, sparse)
        if key.compact_dtype != torch.int8 and not keeps_wide:
            key = replace(key, compact_dtype=torch.bfloat16)
    compiled = compile_rule(settings, key)
    keeps_order = not (compiled.needs_logical_order or sparse or sharding)
    strides = dense_strides(form.shape, like=form.strides if keeps_order else None)
    form = Form(Tensor, form.dtype, form.device, form.shape, strides)
    if method != "update":
        compiled = compile_rule(settings, key := replace(key, method=method))
    return Layout(shape, sharding, form, key, compiled)


def _with_int8(
    key: CacheKey, param: Tensor, settings: Settings, entry: Mapping[str, Any], sparse: bool | None
) -> CacheKey:
    """Blocks lie within rows, so that sparse steps and sharding by rows never cut one."""
    key = replace(key, compact_dtype=torch.bfloat16)
    uncoded, sharding = compile_rule(settings, key), Sharding.of(param)
    codable = (x for x in uncoded.states if x.marker.coded and not x.marker.weights)
    narrow = (entry.get(x.name) for x in codable if x.format.is_narrow)
    kept = next((x.dtype for x in narrow if isinstance(x, Tensor) and x.is_floating_point()), None)
    row_dims = param.dim() - 1 if uncoded.stacked else 1
    splits = [dim for _, dim in sharding.splits] if sharding else []
    width = math.prod(param.shape[row_dims:])
    if param.dim() > 1:
        fits = width >= MIN_BLOCKED_WIDTH and all(dim < row_dims for dim in splits)
    else:  # its rows are single elements; uncoded state shows that its gradients were sparse
        is_sparse = kept is not None if sparse is None else sparse
        fits = not (splits or is_sparse) and uncoded.program.walk == Walk.FLAT
    if fits and param.numel() >= MIN_BLOCKED_NUMEL:
        ragged = param.dim() > 1 and width % BLOCK > 0
        return replace(key, compact_dtype=torch.int8, ragged=ragged)
    return key if kept in (None, torch.bfloat16) else replace(key, compact_dtype=key.compute_dtype)
