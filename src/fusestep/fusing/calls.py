"""Writes down PyTorch's calls on large tensors. Each method gives None for one that it cannot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.fusing.operations import DTYPES, Fixed, Kind, Scalar, conversion, operation
from fusestep.fusing.record import Cell, Order, Record, Value, order_of
from fusestep.fusing.reductions import Asked
from fusestep.host import modes, torch_private
from fusestep.language.graph import F64, Extent
from fusestep.parameters.shards import Sharding, is_sharded, local

PLAIN = frozenset([Tensor, torch.nn.Parameter])
_NUMBERS = frozenset([float, int, np.float64, np.float32, np.int64])
_CHEAP_POWERS = frozenset([0, 1, 2, 3, 0.5, -0.5, -1, -2])
_NARROWEST_ROW = 16
_FITS_ANY_FLOAT = 65504


class Calls:
    def __init__(self, record: Record, devices: set[torch.device], least: int) -> None:
        """It leaves alone tensors on other devices, and those with fewer elements than `least`."""
        self.record, self.least, self._devices = record, least, devices
        self.plain_bytes = 0  # about what the recorded calls would have moved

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
        tensors = [x for x in (target, *arguments) if isinstance(x, Tensor)]
        if not PLAIN.issuperset(map(type, tensors)):
            return self._apply_to_shards(tensors, name, arguments, keywords, target, dtype)
        shape = _shape_of(tensors, target, self.least)
        if shape is None or not _is_unobserved(tensors):
            return None
        for _ in range(3):  # finding an argument may run the work that has another
            runs = self.record.runs
            result = self._try(name, arguments, keywords, target, dtype, shape, tensors[0].device)
            if result is not None or self.record.runs == runs:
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
        device: torch.device,
    ) -> Any:
        record, runs = self.record, self.record.runs
        kinds, values, cells, broadcast = list[Kind](), list[Any](), list[Cell](), list[Tensor]()
        largest = 0.0
        for x in arguments:
            kind: Any = type(x)
            value = x
            if kind in _NUMBERS:
                kind, value = (int, int(x)) if kind in (int, np.int64) else (float, float(x))
                largest = max(largest, abs(value) if abs(value) < math.inf else 0)
                if name == "pow" and kinds and x in _CHEAP_POWERS:
                    kind, value = Fixed(value), None
            elif kind not in PLAIN:
                if not (x is None or kind in (bool, str)):
                    return None
                kind, value = Fixed(x), None
            elif x.shape == shape:
                if (cell := record.cell_of(x)) is None:
                    return None
                kind, value = cell.dtype, cell.value
                cells.append(cell)
            elif x.layout != torch.strided or x.dim() > len(shape) or x.is_complex():
                return None
            else:
                record.run(cell.component for cell in record.meeting(x) if cell.is_pending)
                kind = Scalar(x.dtype, min(x.dim(), 1)) if x.numel() == 1 else x.dtype
                broadcast.append(x)
            kinds.append(kind)
            values.append(value)
        written = None if target is None else record.cell_of(target)
        if written:
            cells.append(written)
        if record.runs != runs or (target is not None and not written):
            return None

        if name == "convert":
            found = conversion(kinds[0], dtype) if dtype in DTYPES else None
        else:
            found = operation(name, tuple(kinds), keywords, torch.get_default_dtype())
        if not found or (written and not torch.can_cast(found.dtype, written.dtype)):
            return None
        if largest > _FITS_ANY_FLOAT and not _fits(
            largest, [found.dtype, *(x.dtype for x in cells)]
        ):
            return None  # which PyTorch may refuse
        components: list[Any] = [cell.component for cell in cells]
        order = components[0].order if cells else Order(device, shape.numel(), None)
        if order.device not in self._devices or any(x.order != order for x in components):
            return None
        rows = 0
        if broadcast and (rows := _take_broadcast(values, shape, order)) < 0:
            return None
        component = record.joined(components or [record.new_component(order)], rows)
        if component is None:
            return None
        component.tensors += len(broadcast) if rows or order.device.type != "cpu" else 0
        self.plain_bytes += 4 * order.numel * (len(cells) + 1)
        value = Value(found, values)
        if not written:
            return record.stand_in(component, value, found.dtype, shape)
        is_alike = found.dtype == written.dtype
        written.value = (
            value if is_alike else Value(conversion(found.dtype, written.dtype), [value])
        )
        torch_private.increment_versions([target])
        return target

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
        is_fit = (
            type(like) in PLAIN and type(number) in (int, float) and abs(number) <= _FITS_ANY_FLOAT
        )
        if not (is_fit and dtype in DTYPES and like.numel() >= self.least and _is_unobserved([])):
            return None
        cell = self.record.known(like)
        order = cell.component.order if cell and cell.component else order_of(like)
        if order is None or order.device not in self._devices:
            return None
        value = Value(conversion(float, dtype), [float(number)])
        return self.record.stand_in(self.record.new_component(order), value, dtype, like.shape)

    def reduce(self, tensor: Any, asked: Asked) -> Tensor | None:
        """At once, so that its result is an ordinary small tensor."""
        if type(tensor) not in PLAIN or tensor.numel() < self.least or not _is_unobserved([tensor]):
            return None
        placed, dtype = asked.placed(tensor.shape), asked.result_dtype(tensor.dtype)
        cell = self.record.cell_of(tensor) if placed and dtype else None
        if not (placed and dtype and cell and cell.component):
            return None
        (reduction, rows, shape), order = placed, cell.component.order
        is_awkward = rows and (order.permuted or order.numel // rows < _NARROWEST_ROW)
        if is_awkward or order.device not in self._devices or not cell.is_pending:
            return None
        result = self.record.reduced(cell, reduction, rows)
        self.plain_bytes += 4 * order.numel * (result is not None)
        return None if result is None else result.view(shape).to(dtype, copy=True)


def sharding_of(tensor: Any) -> Sharding | None:
    """That of a DTensor whose shards are its elements, in a plain tensor."""
    if not (is_sharded(tensor) and type(tensor).__name__ == "DTensor" and tensor.is_contiguous()):
        return None
    is_whole = all(x.is_replicate() or hasattr(x, "dim") for x in tensor.placements)
    return Sharding.of(tensor) if is_whole and type(local(tensor)) is Tensor else None


def _fits(number: float, dtypes: Sequence[torch.dtype]) -> bool:
    return all(number <= torch.finfo(x).max for x in dtypes if x.is_floating_point)


def _is_unobserved(tensors: Sequence[Tensor]) -> bool:
    """Whether autograd and autocast have no part in a call."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return False
    return not (torch.is_inference_mode_enabled() or modes.is_autocasting())


def _shape_of(tensors: Sequence[Tensor], target: Any, least: int) -> torch.Size | None:
    """That of the result, if it is large."""
    if target is not None:
        return target.shape if target.numel() >= least else None
    largest = tensors[0] if len(tensors) == 1 else max(tensors, key=Tensor.numel, default=None)
    if len(tensors) == 2 and tensors[0].dim() == tensors[1].dim() == 2:
        a, b = (x.shape for x in tensors)
        if a[1] == b[0] == 1 or a[0] == b[1] == 1:  # an outer product
            shape = torch.Size([a[0] * b[0], a[1] * b[1]])
            return shape if shape.numel() >= least else None
    return largest.shape if largest is not None and largest.numel() >= least else None


def _take_broadcast(values: list[Any], shape: torch.Size, order: Order) -> int:
    """Replaces the small tensors among the values by copies, since they may change before use.

    Returns the number of rows that they divide the shape into: 0 for any, and -1 if there is none.
    """
    rows = 0
    for i, x in enumerate(values):
        if not isinstance(x, Tensor):
            continue
        if x.device != order.device and not (x.is_cpu and x.dim() == 0):
            return -1
        if x.numel() == 1 and x.is_cpu:
            values[i] = x.item()
            continue
        if x.numel() == 1:
            values[i] = Value.held_in(x.detach().to(F64, copy=True).view(1), Extent.TENSOR)
            continue
        extent, its_rows = _placed(x.shape, shape)
        is_fit = its_rows and rows in (0, its_rows) and x.dtype in DTYPES and not order.permuted
        if not is_fit or order.numel // its_rows < _NARROWEST_ROW:
            return -1
        # Kernels take the values of rows and columns as floats of full width.
        wide = x.detach().to(
            torch.promote_types(x.dtype, torch.float32),
            copy=True,
            memory_format=torch.contiguous_format,
        )
        values[i], rows = Value.held_in(wide.view(-1), extent), its_rows
        values[i] = (
            Value(conversion(wide.dtype, x.dtype), [values[i]])
            if wide.dtype != x.dtype
            else values[i]
        )
    return rows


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
