"""Turns a sparse gradient into the sorted list of rows that a pass walks."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fusestep import torch_private
from fusestep.backends.launcher import Launcher, Listing
from fusestep.compiler import settings
from fusestep.compiler.compilation import CompiledRule
from fusestep.compiler.program import Walk
from fusestep.language.graph import Extent
from fusestep.runtime.memory import Form, check_backed


def row_dims(grad: Form, compiled: CompiledRule) -> int:
    """The leading dimensions that make a row's id. Row state and blocks need whole rows."""
    extents = compiled.program.extents
    return 1 if extents & {Extent.ROW, Extent.BLOCK} else grad.sparse_dims or 1


def list_rows(
    grad: Tensor, compiled: CompiledRule, launcher: Launcher
) -> tuple[Listing, Tensor | None]:
    """The listing, and on a device that is not read, whether an id is out of range."""
    parts = torch_private.entries(grad.detach())
    for part in parts:
        check_backed(part, "its sparse gradient")
    # A tensor of zeros may have no memory, and nothing has checked a hand-built gradient.
    indices, values = (
        part.to(launcher.device, copy=torch_private.is_zero_tensor(part)) for part in parts
    )
    if indices.dim() != 2 or values.shape != (indices.shape[1], *grad.shape[len(indices) :]):
        raise ValueError(
            f"its sparse gradient has ids of shape {tuple(indices.shape)}, which do not go with "
            f"values of shape {tuple(values.shape)}"
        )
    sizes, dims = grad.shape[: len(indices)], row_dims(Form.of(grad), compiled)
    out_of_range = _check_range(indices, sizes)
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    values = values.resolve_neg().to(compiled.grad.dtype)
    values = values.reshape(len(values), math.prod(values.shape[1:]))
    if dims < len(sizes):
        values = _in_whole_rows(values, _linear(indices[1:], sizes[1:]), math.prod(sizes[1:]))
    rows, summed = math.prod(sizes[:dims]), compiled.program.walk == Walk.SUMMED_ROWS
    ids = _linear(indices[:dims], sizes[:dims])
    ids, order = (ids.int() if rows < 2**31 else ids).sort(stable=True)  # half the bits to sort
    listing = launcher.gather(values.contiguous(), ids.long(), order, summed)
    if not compiled.lazy and rows:
        listing = _with_all_rows(listing, rows, summed)
    return listing, out_of_range


def _check_range(indices: Tensor, sizes: torch.Size) -> Tensor | None:
    if not indices.numel():
        return None
    ends = [(*torch.aminmax(ids), size) for ids, size in zip(indices, sizes, strict=True)]
    if not settings.host_can_read(indices):
        return torch.stack([(low < 0) | (high >= size) for low, high, size in ends]).any()
    for dim, (low, high, size) in enumerate(ends):
        if low < 0 or high >= size:
            raise ValueError(
                f"its sparse gradient names the id {int(low if low < 0 else high)}, "
                f"out of range for dimension {dim} of size {size}"
            )
    return None


def _linear(indices: Tensor, sizes: torch.Size) -> Tensor:
    linear = indices[0]
    for ids, size in zip(indices[1:], sizes[1:], strict=True):
        linear = linear * size + ids
    return linear


def _in_whole_rows(values: Tensor, places: Tensor, per_row: int) -> Tensor:
    rows = values.new_zeros(len(values), per_row, values.shape[1])
    rows[torch.arange(len(values), device=values.device), places.clamp(0, per_row - 1)] = values
    return rows.flatten(1)


def _with_all_rows(listing: Listing, rows: int, summed: bool) -> Listing:
    """Adds the rows that are not named, each with the one row of zeros as its gradient."""
    ids, sources = listing.ids.clamp(0, rows - 1), listing.sources
    every = torch.arange(rows, device=ids.device)
    zeros = torch.full_like(every, listing.zero)
    if summed:
        first = torch.searchsorted(ids, ids)
        return listing._replace(ids=every, sources=zeros.scatter_(0, ids, sources[first]))
    # A named row's place goes to an id that is no row, which keeps every size known to the host.
    ids, order = torch.cat([every.scatter_(0, ids, rows), ids]).sort(stable=True)
    return listing._replace(ids=ids, sources=torch.cat([zeros, sources])[order])
