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
from fusestep.compiler.compilation import CacheKey, CompiledRule, compile_rule
from fusestep.compiler.program import Walk
from fusestep.compiler.settings import Settings
from fusestep.language.graph import BLOCK, Buffer, Extent
from fusestep.runtime.memory import Form, dense_strides
from fusestep.runtime.shards import Sharding, local

# Smaller or narrower tensors are not coded in int8: their scales would outweigh the saving.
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
        """Where its step runs and its scalars live. MPS has no float64."""
        return torch.device("cpu") if self.form.device.type == "mps" else self.form.device

    @cached_property
    def specs(self) -> dict[Buffer, Spec]:
        windows = {state.format.buffer: state.window for state in self.compiled.states}
        return {x: self.spec(x, windows.get(x)) for x in self.compiled.state_buffers}

    @cached_property
    def state_forms(self) -> tuple[Form, ...]:
        return tuple(spec.form for spec in self.specs.values())

    def spec(self, buffer: Buffer, window: int | None = None) -> Spec:
        """That of a state in any dtype, not only in the one that it has here."""
        form, sharding, dtype = self.form, self.sharding, buffer.dtype
        shape = _shape_of(buffer, form.shape, window)
        if buffer.extent == Extent.ELEMENT:
            dtype = dtype.to_complex() if form.dtype.is_complex else dtype
            its = Form(Tensor, dtype, form.device, shape, (*form.strides, 1)[: len(shape)])
        else:
            is_scalar = buffer.extent <= Extent.TENSOR
            sharding = None if is_scalar or sharding is None else sharding.by_rows()
            device = self.device if is_scalar else form.device
            its = Form(Tensor, dtype, device, shape, dense_strides(shape))
        return Spec(_shape_of(buffer, self.shape, window), sharding, its)

    def matrix(self, row_dims: int = 1) -> Matrix:
        """This rank's part, as kernels walk it."""
        return as_matrix(self.form.shape, self.form.dtype.is_complex, row_dims)

    @cached_property
    def facts(self) -> tuple[int, ...]:
        """In the order of `Fact`. The ordinal is left to the plan."""
        rows, width = as_matrix(self.shape, self.form.dtype.is_complex)
        return rows * width, width, 0, self.sharding.offset(self.shape) if self.sharding else 0


def as_matrix(shape: Sequence[int], is_complex: bool, row_dims: int = 1) -> Matrix:
    return Matrix(math.prod(shape[:row_dims]), math.prod(shape[row_dims:]) * (1 + is_complex))


def layout_of(
    param: Tensor,
    settings: Settings,
    entry: Mapping[str, Any],
    sparse: bool | None = None,
    keeps_wide: bool = True,
) -> Layout:
    """`entry` is the state so far, and `sparse` the kind of gradient at hand, if one is.

    They matter only to the order of elements in memory, and to state that int8 cannot code: that is
    bfloat16, but with `keeps_wide` it stays float32 where the first release has made it so.
    """
    form, sharding, dtype = Form.of(local(param)), Sharding.of(param), param.dtype.to_real()
    key = CacheKey(dtype, dtype, param.is_complex())
    if settings["state_dtype"] == torch.int8:
        key = _with_int8(key, param, settings, entry, sparse)
        if key.compact_dtype != torch.int8 and not keeps_wide:
            key = replace(key, compact_dtype=torch.bfloat16)
    compiled = compile_rule(settings, key)
    keeps_order = not (compiled.needs_logical_order or sparse or sharding)
    strides = dense_strides(form.shape, like=form.strides if keeps_order else None)
    form = Form(Tensor, form.dtype, form.device, form.shape, strides)
    return Layout(tuple(param.shape), sharding, form, key, compiled)


def _with_int8(
    key: CacheKey, param: Tensor, settings: Settings, entry: Mapping[str, Any], sparse: bool | None
) -> CacheKey:
    """Blocks lie within rows, so that sparse steps and sharding by rows never cut one."""
    key = replace(key, compact_dtype=torch.bfloat16)
    uncoded, sharding = compile_rule(settings, key), Sharding.of(param)
    narrow = (entry.get(x.name) for x in uncoded.states if x.format.is_narrow)
    kept = next((x.dtype for x in narrow if isinstance(x, Tensor) and x.is_floating_point()), None)
    splits, width = (
        [dim for _, dim in sharding.splits] if sharding else [],
        math.prod(param.shape[1:]),
    )
    if param.dim() > 1:
        fits = width >= MIN_BLOCKED_WIDTH and not any(splits)
    else:  # its rows are single elements; uncoded state shows that its gradients were sparse
        is_sparse = kept is not None if sparse is None else sparse
        fits = not (splits or is_sparse) and uncoded.program.walk == Walk.FLAT
    if fits and param.numel() >= MIN_BLOCKED_NUMEL:
        ragged = param.dim() > 1 and width % BLOCK > 0
        return replace(key, compact_dtype=torch.int8, ragged=ragged)
    return key if kept in (None, torch.bfloat16) else replace(key, compact_dtype=key.compute_dtype)


def _shape_of(buffer: Buffer, shape: Sequence[int], window: int | None) -> tuple[int, ...]:
    """A state's shape, beside a parameter of this shape."""
    if buffer.extent <= Extent.TENSOR:
        return () if window is None else (window,)
    if buffer.extent == Extent.ROW:
        return (math.prod(shape[:1]), 1)
    if buffer.extent == Extent.BLOCK:
        rows = tuple(shape[:1]) if len(shape) > 1 else ()
        return (*rows, -(-math.prod(shape[len(rows) :]) // BLOCK))
    # Loaders that compare shapes but not dtypes then refuse to take codes for numbers.
    return (*shape, 1) if buffer.dtype == torch.int8 else tuple(shape)
