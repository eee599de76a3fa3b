"""How tensors lie in memory. Kernels use raw addresses, so nothing here may be assumed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusestep.backends.launcher import Matrix

_GRADIENT = "the gradient of "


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


def _check_backed(
    tensors: Sequence[Tensor], spans: NDArray[np.int64], name: Callable[[int], str]
) -> NDArray[np.int64]:
    """Returns the addresses. A storage can be shrunk or freed under its tensors, as FSDP does."""
    storages = list(map(Tensor.untyped_storage, tensors))
    starts = np.array(list(map(Tensor.data_ptr, tensors)), np.int64)
    bases = np.array(list(map(torch.UntypedStorage.data_ptr, storages)), np.int64)
    sizes = np.array(list(map(torch.UntypedStorage.nbytes, storages)), np.int64)
    for i in np.flatnonzero((spans > 0) & (starts + spans > bases + sizes)).tolist():
        raise ValueError(f"{name(i)}: its storage has {sizes[i]} bytes, too few for its shape")
    return starts


def _repeats_elements(tensor: Tensor) -> bool:
    reach = 0
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += (size - 1) * step
    return False


def _share_elements(a: Tensor, b: Tensor) -> bool:
    """Exact, so that interleaved slices of one matrix pass. NumPy never reads the addresses."""
    first, second = [
        np.asarray(
            SimpleNamespace(
                __array_interface__={
                    "version": 3,
                    "data": (x.data_ptr(), True),
                    "shape": tuple(x.shape),
                    "strides": tuple(step * x.itemsize for step in x.stride()),
                    "typestr": f"|V{x.itemsize}",
                }
            )
        )
        for x in (a, b)
    ]
    return bool(np.may_share_memory(first, second, max_work=1 << 16))  # type: ignore[arg-type]


class Written:
    """All the memory that a step writes on one device, in which no two tensors may overlap."""

    def __init__(self, tensors: Sequence[tuple[Tensor, str, str]]) -> None:
        """Each tensor comes with the name of its parameter, and what it is to that parameter."""
        tensors = sorted((x for x in tensors if x[0].numel()), key=lambda x: x[0].data_ptr())
        for tensor, owner, what in tensors:
            if not tensor.is_contiguous() and _repeats_elements(tensor):
                raise ValueError(f"{what}{owner}: several of its elements share memory; clone() it")
        self._tensors, plain = tensors, [tensor for tensor, _, _ in tensors]
        spans = np.array(list(map(byte_span, plain)), np.int64)
        self._starts = _check_backed(plain, spans, lambda i: tensors[i][2] + tensors[i][1])
        self._ends = self._starts + spans
        self._reach = np.concatenate([[0], np.maximum.accumulate(self._ends)])
        for i in np.flatnonzero(self._starts < self._reach[:-1]):
            self._refuse_overlap(*self._tensors[i], among=int(i))

    def check_gradients(
        self, grads: Sequence[Tensor], spans: NDArray[np.int64], owners: Sequence[str]
    ) -> None:
        starts = _check_backed(grads, spans, lambda i: _GRADIENT + owners[i])
        before = np.searchsorted(self._starts, starts + spans)
        for i in np.flatnonzero((starts < self._reach[before]) & (spans > 0)).tolist():
            self._refuse_overlap(grads[i], owners[i], _GRADIENT, among=int(before[i]))

    def _refuse_overlap(self, tensor: Tensor, owner: str, what: str, among: int) -> None:
        for i in np.flatnonzero(self._ends[:among] > tensor.data_ptr()):
            other, other_owner, other_what = self._tensors[i]
            # A gradient may be its own parameter: each element is read before it is written.
            is_itself = what == _GRADIENT and owner == other_owner and _same_view(tensor, other)
            if not is_itself and _share_elements(tensor, other):
                raise ValueError(
                    f"{what}{owner} shares memory with {other_what}{other_owner}, so the result "
                    "would depend on the order of the writes; list it once, or clone() it"
                )


def _same_view(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.stride(), a.dtype) == (b.data_ptr(), b.stride(), b.dtype)
