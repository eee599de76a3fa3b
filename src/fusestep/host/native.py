"""PyTorch's native library, as compiled code reaches it: its threads and its tensor objects."""

from __future__ import annotations

import ctypes
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.host.torch_private import increment_versions


def openmp_parallel() -> Any | None:
    """`GOMP_parallel` as PyTorch's own library finds it: the pool of `set_num_threads`."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def c_function(name: str) -> int | None:
    """The address of a function as PyTorch's own library finds it, if it does."""
    function = getattr(ctypes.CDLL(torch._C.__file__), name, None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


def c_getter(name: str) -> int | None:
    """The function of the stable C interface that reads a property of a tensor."""
    return c_function(f"aoti_torch_get_{name}")


def c_property(tensor: Tensor, name: str) -> int:
    """The 32-bit code that the C interface has for the tensor's dtype, layout or device."""
    handle, answer = ctypes.c_void_p(tensor._cdata), ctypes.c_int32()
    getter = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
    getter(c_getter(name) or 0)(ctypes.addressof(handle), ctypes.addressof(answer))
    return answer.value


class ObjectLayout(NamedTuple):
    """Where things are, in 64-bit words. All but the first two are within the C++ tensor."""

    type: int
    handle: int  # points to the C++ tensor; its address is what the C interface takes
    storage: int
    keys: int  # the dispatch keys
    lazy_keys: int  # the bits of those that mark a negated, conjugated or zero view
    counter: int  # points to the version counter, or is zero for an inference tensor
    version: int  # of 32 bits, within that


@torch.inference_mode(False)
def object_layout() -> ObjectLayout | None:
    """Found by looking at tensors whose answers are known. None if one is not found."""

    def words(address: int, count: int = 26, word: Any = ctypes.c_uint64) -> list[int]:
        return list((word * count).from_address(address))

    def keys(tensor: Tensor) -> int:
        return torch._C._dispatch_keys(tensor).raw_repr()

    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        tensor = torch.empty(1, dtype=torch.complex64, device="cpu")
        same_counter, own_counter = tensor.detach(), tensor.data
        zero = torch._efficientzerotensor(1, dtype=tensor.dtype, device="cpu")
        lazy = (keys(tensor._neg_view()) | keys(tensor.conj()) | keys(zero)) & ~keys(tensor)
    outer, inner = words(id(tensor), sys.getsizeof(object()) // 8 + 2), words(tensor._cdata)
    triples = zip(inner, words(same_counter._cdata), words(own_counter._cdata), strict=True)
    places = [
        [i for i, x in enumerate(outer) if x == id(Tensor)],
        [i for i, x in enumerate(outer) if x == tensor._cdata],
        [i for i, x in enumerate(inner) if x == tensor.untyped_storage()._cdata][:1],
        [i for i, x in enumerate(inner) if x == keys(tensor)][:1],
        [lazy],
        [i for i, (a, b, c) in enumerate(triples) if a == b != c and min(a, c) >> 16 and not a % 8][
            :1
        ],
    ]
    if any(len(found) != 1 for found in places):
        return None
    increment_versions([tensor] * 77)
    counter = words(inner[places[-1][0]], 6, ctypes.c_uint32)
    if counter.count(77) != 1:
        return None
    return ObjectLayout._make([*(found[0] for found in places), counter.index(77)])
