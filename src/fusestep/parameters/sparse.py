"""Gradients that name some rows only, and the entries that a launcher takes for them."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.backends.launcher import SparseEntries
from fusestep.compiler import settings
from fusestep.compiler.compiled import CompiledRule
from fusestep.host import torch_private
from fusestep.language.graph import F32, F64, Extent
from fusestep.parameters.memory import Form, check_backed
from fusestep.parameters.shards import Sharding, local


class Rows(NamedTuple):
    """A gradient that is no tensor: that of fused lookups, or a dense one under a mask.

    Its maker has checked the ids, so one that is not a row is meant to be left out.
    """

    entries: SparseEntries
    height: int  # of this rank's part of the tensor
    sharding: Sharding | None

    @classmethod
    def of(cls, param: Tensor, entries: SparseEntries) -> Rows:
        return cls(entries, local(param).shape[0], Sharding.of(param))

    @property
    def form(self) -> Form:
        values, is_masked = self.entries.values, self.entries.is_mask
        shape = (self.height, *values.shape[1:])
        return Form(Tensor, values.dtype, values.device, shape, sparse_dims=1, is_masked=is_masked)

    @property
    def is_sparse(self) -> bool:
        return True

    @property
    def device(self) -> torch.device:
        return self.entries.values.device


Gradient = Tensor | Rows


class Deferred:
    """A tensor in `.grad` whose value is made only when it is used. A step needs only its rows."""

    def resolved(self) -> Gradient:
        raise NotImplementedError


def resolved(grad: Any) -> Any:
    return grad.resolved() if isinstance(grad, Deferred) else grad


def form_of(grad: Any) -> Form:
    return grad.form if isinstance(grad, Rows) else Form.of(local(grad))


def sharding_of(grad: Any) -> Sharding | None:
    return grad.sharding if isinstance(grad, Rows) else Sharding.of(grad)


def has_remote_ids(grad: Gradient | None) -> bool:
    """Whether only a device can tell if one of its ids is out of range."""
    return isinstance(grad, Tensor) and grad.is_sparse and not settings.host_can_read(grad)


def row_dims(grad: Form, compiled: CompiledRule) -> int:
    """The leading dimensions that make a row's id. Row state and blocks need whole rows."""
    extents = compiled.program.extents()
    return 1 if extents & {Extent.ROW, Extent.BLOCK} else grad.sparse_dims or 1


def entries_of(
    grad: Gradient, dims: int, dtype: torch.dtype, device: torch.device
) -> tuple[SparseEntries, Tensor | None]:
    """The entries, and on a device that is not read, whether an id is out of range.

    `dims` make a row's id, and `dtype` is the one that the values are summed in.
    """
    entries, out_of_range = (grad.entries, None) if isinstance(grad, Rows) else _of_coo(grad, dims)
    ids, values, places, weights, *_ = entries
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    if values.dim() != 2:
        values = values.reshape(len(values), math.prod(values.shape[1:]))
    values = _plain(values, device, dtype if F64 in (dtype, values.dtype) else values.dtype)
    places = None if places is None else _plain(places, device, torch.int64)
    weights = None if weights is None else _plain(weights, device, F64 if dtype == F64 else F32)
    ids = _plain(ids, device, torch.bool if entries.is_mask else torch.int64)
    return SparseEntries(ids, values, places, weights, entries.is_coalesced), out_of_range


def copy_rows(target: Tensor, source: Tensor, entries: SparseEntries, dims: int) -> None:
    """Writes only the rows that are named, since another process may be writing the others."""
    if not target.numel():
        return
    ids, sizes = entries.ids, target.shape[:dims]
    if entries.is_mask:
        is_named, ids = ids, torch.arange(len(ids), device=ids.device)
    else:
        is_named = (ids >= 0) & (ids < sizes.numel())
    if settings.host_can_read(ids):
        ids = ids[is_named].unique()
    elif len(ids):  # leaving the others out would sync, so a named row is written in their place
        ids = torch.where(is_named, ids, (ids * is_named).max())
    index = tuple(ids // sizes[dim + 1 :].numel() % size for dim, size in enumerate(sizes))
    rows = source[index].to(target.device, target.dtype)
    # PyTorch writes to a conjugated or negated view through a copy of all of it.
    target, rows = (target.conj(), rows.conj()) if target.is_conj() else (target, rows)
    target, rows = (torch_private.negated(target), -rows) if target.is_neg() else (target, rows)
    target.index_put_(tuple(x.to(target.device) for x in index), rows)


def _plain(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Its memory is its value, which is not so for a negated view or a tensor of zeros."""
    needs_memory = torch_private.is_zero_tensor(tensor)
    if needs_memory or tensor.dtype != dtype or tensor.device != device:
        tensor = tensor.to(device, dtype, copy=needs_memory)
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()


def _of_coo(grad: Tensor, dims: int) -> tuple[SparseEntries, Tensor | None]:
    """As `entries_of`, with values as they are. Nothing has checked a hand-built gradient."""
    indices, values = torch_private.entries(grad.detach())
    for part in (indices, values):
        check_backed(part, "its sparse gradient")
    if indices.dim() != 2 or values.shape != (indices.shape[1], *grad.shape[indices.shape[0] :]):
        raise ValueError(
            f"its sparse gradient has ids of shape {tuple(indices.shape)}, which do not go with "
            f"values of shape {tuple(values.shape)}"
        )
    columns, sizes = indices.unbind(), grad.shape[: indices.shape[0]]
    out_of_range = _check_range(columns, sizes)
    if is_in_parts := dims < len(sizes):
        values = _in_whole_rows(values, _linear(columns[1:], sizes[1:]), math.prod(sizes[1:]))
    ids, is_coalesced = _linear(columns[:dims], sizes[:dims]), grad.is_coalesced()
    return SparseEntries(ids, values, is_coalesced=is_coalesced and not is_in_parts), out_of_range


def _check_range(columns: tuple[Tensor, ...], sizes: torch.Size) -> Tensor | None:
    if not columns[0].numel():
        return None
    pairs = zip(columns, sizes, strict=True)
    if not settings.host_can_read(columns[0]):
        # An id is in range if and only if its quotient is 0, which takes the fewest launches.
        flags = ((ids // size if size else torch.ones_like(ids)).any() for ids, size in pairs)
        return functools.reduce(torch.logical_or, flags)
    for dim, (ids, size) in enumerate(pairs):
        low, high = torch.aminmax(ids)
        if int(low) < 0 or int(high) >= size:
            raise ValueError(
                f"its sparse gradient names the id {int(low if low < 0 else high)}, "
                f"out of range for dimension {dim} of size {size}"
            )
    return None


def _linear(columns: tuple[Tensor, ...], sizes: torch.Size) -> Tensor:
    linear = columns[0]
    for ids, size in zip(columns[1:], sizes[1:], strict=True):
        linear = linear * size + ids
    return linear


def _in_whole_rows(values: Tensor, places: Tensor, per_row: int) -> Tensor:
    rows = values.new_zeros(len(values), per_row, *values.shape[1:])
    rows[torch.arange(len(values), device=values.device), places.clamp(0, per_row - 1)] = values
    return rows
