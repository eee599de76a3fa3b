"""Writes down PyTorch's calls on large tensors. Each method gives None for one that it cannot."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.fusing.operations import DTYPES, Fixed, Kind, Scalar, conversion, operation
from fusestep.fusing.record import Cell, Order, Record
from fusestep.fusing.reductions import Asked
from fusestep.fusing.values import Value
from fusestep.host import modes, torch_private
from fusestep.language.graph import BOOL, F32, F64, Extent
from fusestep.parameters.memory import dense_strides
from fusestep.parameters.shards import Sharding, is_sharded, local

PLAIN = frozenset([Tensor, torch.nn.Parameter])
_NUMBERS: dict[type, type] = {float: float, np.float64: float, np.float32: float}
_NUMBERS |= {int: int, np.int64: int}
_CHEAP_POWERS = frozenset([0, 1, 2, 3, 0.5, -0.5, -1, -2])
_NARROWEST_ROW = 16
_FITS_ANY_FLOAT = 65504
_AGAIN = object()  # finding an argument has run the work that had another


class Calls:
    def __init__(self, record: Record, least: int) -> None:
        """It leaves alone the tensors with fewer elements than `least`."""
        self.record, self.least = record, least
        self.count = self.plain_bytes = 0  # of the recorded calls, and what they would have moved

    def apply(
        self,
        name: str,
        arguments: Sequence[Any],
        keywords: tuple[str, ...] = (),
        target: Any = None,
        dtype: torch.dtype | None = None,
    ) -> Any:
        """An element-wise call, whose result goes to the target if there is one.

        "convert" gives its one argument the `dtype` and the shape of the target.
        """
        if type(target) in PLAIN and target.numel() < self.least:
            return None
        tensors = [x for x in (target, *arguments) if isinstance(x, Tensor)]
        if not PLAIN.issuperset(map(type, tensors)):
            return self._apply_to_shards(tensors, name, arguments, keywords, target, dtype)
        shape = broadcast(tuple([x.shape for x in tensors]))
        if shape is None or shape.numel() < self.least or not _is_unobserved(tensors):
            return None
        if target is not None and target.shape != shape:
            return None
        for _ in range(3):
            result = self._try(name, arguments, keywords, target, dtype, shape, tensors)
            if result is not _AGAIN:
                return result
        return None

    def _try(
        self,
        name: str,
        arguments: Sequence[Any],
        keywords: tuple[str, ...],
        target: Any,
        dtype: torch.dtype | None,
        shape: torch.Size,
        tensors: list[Tensor],
    ) -> Any:
        record = self.record
        if (read := self._read(name, arguments, shape)) is None:
            return None
        kinds, values, cells = read
        if written := target is not None and record.cell_of(target):
            cells.append(written)
        elif target is not None:
            return None
        components: list[Any] = [cell.component for cell in cells]
        if None in components:
            return _AGAIN

        order = components[0].order if cells else record.order_for(tensors[0].device, shape)
        if order is None or any(x.order != order for x in components):
            return None
        if name == "convert":
            found = conversion(kinds[0], dtype) if dtype in DTYPES else None
        else:
            default = torch.get_default_dtype()
            found = operation(name, tuple(kinds), keywords, default, order.device.type)
        if not found or (written and not torch.can_cast(found.dtype, written.dtype)):
            return None
        if not _numbers_fit(values, found.dtype, cells):
            return None
        rows = _take_small(values, shape, order) if len(cells) < len(tensors) else 0
        if rows is None:
            return None
        component = record.joined(components or [record.new_component(order)], rows)
        if component is None:
            return _AGAIN
        if rows or order.device.type != "cpu":  # where the small ones are operands too
            component.tensors += len(tensors) - len(cells)

        self.count += 1  # Writing to new memory costs about twice as much.
        self.plain_bytes += found.dtype.itemsize * order.numel * (len(cells) + 2 * (not written))
        value = Value(found, values)
        if not written:
            like = next((x for x in tensors if x.shape == shape), None)
            strides = dense_strides(shape) if like is None else like.stride()
            return record.stand_in(component, value, found.dtype, shape, strides)
        if found.dtype != written.dtype:
            value = Value(conversion(found.dtype, written.dtype), [value])
        written.value = value
        torch_private.increment_versions([target])
        return target

    def _read(
        self, name: str, arguments: Sequence[Any], shape: torch.Size
    ) -> tuple[list[Kind], list[Any], list[Cell]] | None:
        """Each argument's kind and value, and the cells of those that have the result's shape."""
        record = self.record
        kinds: list[Kind] = []
        values: list[Any] = []
        cells: list[Cell] = []
        for x in arguments:
            kind: Any = type(x)
            if kind in _NUMBERS:
                kind = _NUMBERS[kind]
                is_cheap = name == "pow" and kinds and kinds[0] != BOOL and x in _CHEAP_POWERS
                kind, x = (Fixed(kind(x)), None) if is_cheap else (kind, kind(x))
            elif x is None or kind in (bool, str):
                kind, x = Fixed(x), None
            elif kind not in PLAIN:
                return None
            elif x.shape == shape:
                if (cell := record.cell_of(x)) is None:
                    return None
                kind, x = cell.dtype, cell.value
                cells.append(cell)
            elif x.layout != torch.strided or x.is_complex():
                return None
            else:
                record.run([cell.component for cell in record.meeting(x) if cell.is_pending])
                kind = Scalar(x.dtype, min(x.dim(), 1)) if x.numel() == 1 else x.dtype
            kinds.append(kind)
            values.append(x)
        return kinds, values, cells

    def _apply_to_shards(
        self,
        tensors: list[Any],
        name: str,
        arguments: Sequence[Any],
        keywords: tuple[str, ...],
        target: Any,
        dtype: torch.dtype | None,
    ) -> Any:
        """Element-wise work on DTensors that are placed alike needs nothing of other ranks."""
        first, *rest = (x for x in tensors if type(x) not in PLAIN or x.dim())
        sharding = sharding_of(first)
        if not sharding or any(sharding_of(x) != sharding or x.shape != first.shape for x in rest):
            return None
        if not _is_unobserved(tensors) or (target is not None and target is not first):
            return None
        shard = None if target is None else local(target)
        result = self.apply(name, list(map(local, arguments)), keywords, shard, dtype)
        if result is None or target is None:
            return None if result is None else sharding.wrap(result, first.shape)
        torch_private.increment_versions([target])
        return target

    def filled(self, like: Tensor, number: Any, dtype: torch.dtype) -> Tensor | None:
        """As `full_like`."""
        is_fit = type(number) in (int, float) and abs(number) <= _FITS_ANY_FLOAT and dtype in DTYPES
        if not is_fit or like.numel() < self.least or not (order := self.record.order_of(like)):
            return None
        self.count += 1
        self.plain_bytes += 2 * dtype.itemsize * order.numel
        value = Value(conversion(float, dtype), [float(number)])
        component = self.record.new_component(order)
        return self.record.stand_in(component, value, dtype, like.shape, like.stride())

    def reduce(self, tensor: Tensor, asked: Asked) -> Tensor | None:
        """At once, so that its result is an ordinary small tensor."""
        placed, dtype = asked.placed(tensor.shape), asked.result_dtype(tensor.dtype)
        if not (placed and dtype and _is_unobserved([tensor])):
            return None
        if not ((cell := self.record.cell_of(tensor)) and cell.component):
            return None
        (reduction, rows, shape), order = placed, cell.component.order
        if rows and (order.permuted or order.numel // rows < _NARROWEST_ROW):
            return None
        is_slow_in_pytorch = reduction.name == "norm" and order.device.type == "cpu"
        if not (cell.is_pending or is_slow_in_pytorch):
            return None
        if (result := self.record.reduced(cell, reduction, rows)) is None:
            return None
        self.plain_bytes += tensor.nbytes * (3 if is_slow_in_pytorch else 1)
        return result.view(shape).to(dtype, copy=True)


def sharding_of(tensor: Any) -> Sharding | None:
    """That of a DTensor whose shards are its elements, in a plain tensor."""
    if not (is_sharded(tensor) and type(tensor).__name__ == "DTensor" and tensor.is_contiguous()):
        return None
    is_whole = all(x.is_replicate() or hasattr(x, "dim") for x in tensor.placements)
    return Sharding.of(tensor) if is_whole and type(local(tensor)) is Tensor else None


@functools.lru_cache(4096)
def broadcast(shapes: tuple[torch.Size, ...]) -> torch.Size | None:
    try:
        return torch.Size(np.broadcast_shapes(*shapes))
    except ValueError:
        return None


def _numbers_fit(values: Sequence[Any], dtype: torch.dtype, cells: Sequence[Cell]) -> bool:
    """PyTorch may refuse one that would overflow."""
    for x in values:
        if type(x) in (int, float) and _FITS_ANY_FLOAT < abs(x) < math.inf:
            dtypes = (its for its in (dtype, *(cell.dtype for cell in cells)) if its != BOOL)
            if any(abs(x) > torch.finfo(its).max for its in dtypes):
                return False
    return True


def _is_unobserved(tensors: Sequence[Tensor]) -> bool:
    """Whether autograd and autocast have no part in a call."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return False
    return not (modes.is_autocasting() and any(x.itemsize == 2 for x in tensors))


def _take_small(values: list[Any], shape: torch.Size, order: Order) -> int | None:
    """Replaces the tensors among the values by copies, since they may change before their use.

    Returns the number of rows that they divide the shape into, which is 0 if any will do.
    """
    rows = 0
    for i, x in enumerate(values):
        if not isinstance(x, Tensor):
            continue
        if x.device != order.device and not (x.is_cpu and x.dim() == 0):
            return None
        if x.numel() == 1:
            values[i] = x.item() if x.is_cpu else _copy(x, F64, Extent.TENSOR)
            continue
        extent, its_rows = _placed(x.shape, shape)
        if not (its_rows and rows in (0, its_rows) and x.dtype in DTYPES and x.is_contiguous()):
            return None
        if order.permuted or order.numel // its_rows < _NARROWEST_ROW:
            return None
        # Kernels take the values of rows and columns as floats of full width.
        rows, wide = its_rows, torch.promote_types(x.dtype, F32)
        value = _copy(x, wide, extent)
        values[i] = value if wide == x.dtype else Value(conversion(wide, x.dtype), [value])
    return rows


def _copy(tensor: Tensor, dtype: torch.dtype, extent: Extent) -> Value:
    return Value.held_in(tensor.detach().to(dtype, copy=True).view(-1), extent)


def _placed(small: Sequence[int], shape: Sequence[int]) -> tuple[Extent, int]:
    """Whether it has a value for each row or each column, and the number of rows, or else 0."""
    padded = (*[1] * (len(shape) - len(small)), *small)
    for split in range(1, len(shape)):
        rows, ones = tuple(shape[:split]), (1,) * len(shape)
        if padded == rows + ones[split:]:
            return Extent.ROW, math.prod(rows)
        if padded == ones[:split] + tuple(shape[split:]):
            return Extent.COLUMN, math.prod(rows)
    return Extent.ROW, 0
