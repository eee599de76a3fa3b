"""How tensors lie in memory. Kernels use raw addresses, so nothing here may be assumed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusestep.host import torch_private

OPAQUE = "mps"  # the device whose `data_ptr()` is that of a small handle, plus the offset


class Form(NamedTuple):
    """All that a kernel assumes of a tensor, but for its address."""

    type: type
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()
    is_lazy: bool = False  # a conjugated, negated or zero view, whose memory is not its value
    sparse_dims: int | None = None
    is_masked: bool = False  # a dense gradient, of which only some rows count

    @classmethod
    def of(cls, x: Any) -> Form:
        if not isinstance(x, Tensor):
            return cls(type(x), torch.bool, torch.device("meta"), ())
        if x.layout != torch.strided:
            dims = x.sparse_dim() if x.is_sparse else 0
            return cls(type(x), x.dtype, x.device, x.shape, sparse_dims=dims)
        is_lazy = x.is_conj() or x.is_neg() or torch_private.is_zero_tensor(x)
        return cls(type(x), x.dtype, x.device, x.shape, x.stride(), is_lazy)

    @property
    def is_plain(self) -> bool:
        """False for a subclass that redefines operations, so that its memory means nothing."""
        kind: Any = self.type
        return kind is Tensor or (
            kind.__torch_function__ is torch.nn.Parameter.__torch_function__
            and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
        )

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if all(self.shape) else 0

    @property
    def repeats_elements(self) -> bool:
        reach = 0
        for step, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and step <= reach:
                return all(self.shape)
            reach += (size - 1) * step
        return False

    def lies_like(self, other: Form) -> bool:
        """Whether a kernel that was built for the other can take this one as it is."""
        if self.is_lazy or self[1:4] != other[1:4]:
            return False
        steps = zip(self.shape, self.strides, other.strides, strict=True)
        return not all(self.shape) or all(size < 2 or a == b for size, a, b in steps)


def dense_strides(shape: Sequence[int], like: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides without gaps, in the order of these strides or else in the logical order."""
    dims = list(reversed(range(len(shape))))
    strides, step = [1] * len(shape), 1
    for dim in dims if like is None else sorted(dims, key=like.__getitem__):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


def is_backed(tensor: Tensor) -> bool:
    """A storage can be shrunk or freed under its tensors, as FSDP and offloading do."""
    form = Form.of(tensor)
    if (
        not form.is_plain
        or form.sparse_dims is not None
        or not form.span
        or torch_private.is_zero_tensor(tensor)
    ):
        return True
    end = tensor.storage_offset() * tensor.itemsize + form.span
    return bool(end <= tensor.untyped_storage().nbytes())


def is_in_shared_memory(tensor: Tensor) -> bool:
    """Other processes may be using it. `is_shared` says so of every CUDA tensor."""
    return type(tensor) is Tensor and tensor.is_cpu and not tensor.is_sparse and tensor.is_shared()


def check_backed(tensor: Tensor, name: str) -> None:
    if not is_backed(tensor):
        has = tensor.untyped_storage().nbytes()
        raise ValueError(f"{name}: its storage has {has} bytes, too few for its shape")


def address_of(tensor: Tensor) -> int:
    """For finding overlap. Tensors of different storages seldom get near numbers."""
    if not Form.of(tensor).is_plain or tensor.device.type != OPAQUE:
        return tensor.data_ptr() if Form.of(tensor).is_plain else 0
    buffer = tensor.untyped_storage().data_ptr() % 4_194_301  # a prime below 2**22
    return (1 << 62 | buffer << 40) + int(tensor.storage_offset()) * tensor.itemsize


def share_elements(a: Tensor, b: Tensor) -> bool:
    """NumPy's exact test, which never reads the memory."""

    def as_array(x: Tensor) -> NDArray[np.void]:
        interface = {
            "version": 3,
            "data": (address_of(x), True),
            "shape": tuple(x.shape),
            "strides": tuple(step * x.itemsize for step in x.stride()),
            "typestr": f"|V{x.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    if a.device.type == OPAQUE and a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr():
        return False
    return a.device == b.device and np.may_share_memory(as_array(a), as_array(b), 1 << 16)  # type: ignore[arg-type]
