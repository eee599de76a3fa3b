"""How tensors lie in memory. Kernels use raw addresses, so nothing here may be assumed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusestep.backends.launcher import Matrix

GRADIENT = "the gradient of "


def as_matrix(shape: Sequence[int], is_complex: bool, row_dims: int = 1) -> Matrix:
    return Matrix(math.prod(shape[:row_dims]), math.prod(shape[row_dims:]) * (1 + is_complex))


def subclass_among(tensors: Iterable[Tensor]) -> type | None:
    """A subclass that redefines operations, so that its memory may not be its value."""
    for tensor in tensors:
        kind = type(tensor)
        if kind is not Tensor and (
            kind.__torch_function__ is not torch.nn.Parameter.__torch_function__
            or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        ):
            return kind
    return None


def dense_strides(tensor: Tensor, logical_order: bool) -> tuple[int, ...]:
    """Strides without gaps: the tensor's own where they will do."""
    if tensor.is_contiguous():
        return tensor.stride()
    order = torch.contiguous_format if logical_order else torch.preserve_format
    return torch.empty_like(tensor, device="meta", memory_format=order).stride()


def lies_like(tensor: Tensor, strides: Sequence[int]) -> bool:
    if tensor.is_conj() or tensor.is_neg():
        return False
    own = tensor.stride()
    return own == strides or all(
        size < 2 or a == b for size, a, b in zip(tensor.shape, own, strides, strict=True)
    )


def byte_span(tensor: Tensor) -> int:
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def check_backed(tensor: Tensor, name: str) -> None:
    """A storage can be shrunk or freed under its tensors, as FSDP and offloading do."""
    span, has = byte_span(tensor), tensor.untyped_storage().nbytes()
    if span and tensor.storage_offset() * tensor.itemsize + span > has:
        raise ValueError(f"{name}: its storage has {has} bytes, too few for its shape")


def _repeats_elements(tensor: Tensor) -> bool:
    reach = 0
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += (size - 1) * step
    return False


class _Region(NamedTuple):
    """Where a tensor's elements are, and whose they are."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    owner: str
    what: str

    @classmethod
    def of(cls, tensor: Tensor, owner: str, what: str) -> _Region:
        return cls(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize, owner, what)

    def as_array(self) -> NDArray[np.void]:
        """For NumPy's exact test of overlap, which never reads the memory."""
        interface = {
            "version": 3,
            "data": (self.address, True),
            "shape": tuple(self.shape),
            "strides": tuple(step * self.itemsize for step in self.strides),
            "typestr": f"|V{self.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


class Written:
    """All the memory that a step writes on one device, in which no two tensors may overlap."""

    def __init__(self, tensors: Iterable[tuple[Tensor, str, str]]) -> None:
        """Each tensor comes with the name of its parameter, and what it is to that parameter."""
        spans = []
        for tensor, owner, what in tensors:
            check_backed(tensor, what + owner)
            if not tensor.is_contiguous() and _repeats_elements(tensor):
                raise ValueError(f"{what}{owner}: several of its elements share memory; clone() it")
            if tensor.numel():
                spans.append((_Region.of(tensor, owner, what), byte_span(tensor)))
        spans.sort(key=lambda pair: pair[0].address)
        self._regions = [region for region, _ in spans]
        self._starts = np.array([region.address for region, _ in spans], np.int64)
        self._ends = self._starts + np.array([span for _, span in spans], np.int64)
        self._reach = np.concatenate([[0], np.maximum.accumulate(self._ends)])
        for i in np.flatnonzero(self._starts < self._reach[:-1]).tolist():
            self._refuse_overlap(self._regions[i], among=i)

    def check_gradients(
        self,
        grads: Sequence[Tensor],
        starts: NDArray[np.int64],
        ends: NDArray[np.int64],
        owners: Sequence[str],
    ) -> None:
        before = self._starts.searchsorted(ends)
        for i in (starts < self._reach[before]).nonzero()[0].tolist():
            self._refuse_overlap(_Region.of(grads[i], owners[i], GRADIENT), among=before[i])

    def _refuse_overlap(self, region: _Region, among: int) -> None:
        for i in np.flatnonzero(self._ends[:among] > region.address):
            other = self._regions[i]
            # A gradient may be its own parameter: each element is read before it is written.
            if other._replace(what=GRADIENT) == region:
                continue
            if np.may_share_memory(region.as_array(), other.as_array(), max_work=1 << 16):  # type: ignore[arg-type]
                raise ValueError(
                    f"{region.what}{region.owner} shares memory with {other.what}{other.owner}, so "
                    "the result would depend on the order of writes; list it once, or clone() it"
                )
