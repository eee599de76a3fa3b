"""Finds the few words of a tensor's objects that no C function gives.

They are found by looking at tensors whose answers are known. The operating system does that
reading, so a wrong guess is an error and never a crash.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep.host.torch_private import increment_versions

_WORD = 8
_MOST_WORDS = 32  # of a C++ tensor
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ObjectLayout(NamedTuple):
    """Where things are, in 64-bit words. Nothing is ever written there."""

    type: int  # of any Python object
    handle: int  # of a tensor's: points to the C++ tensor, which has the others
    storage: int
    counter: int  # points to the version counter, or is zero if there is none
    keys: int  # the dispatch keys
    lazy_keys: int  # the bits of those that mark a negated, conjugated or zero view

    def handle_of(self, tensor: Tensor) -> int:
        """What PyTorch's C interface takes."""
        return id(tensor) + _WORD * self.handle


@functools.cache
def object_layout() -> ObjectLayout | None:
    """None unless every word holds the known answer in every example."""
    try:
        with (
            torch.inference_mode(False),
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
        ):
            return _layout()
    except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):
        return None


def peek(address: int, size: int = _WORD) -> int | None:
    """The number at an address, or None if nothing can be read there."""
    reader, writer = os.pipe()
    try:
        count = os.write(writer, (ctypes.c_char * size).from_address(address))
        return int.from_bytes(os.read(reader, size), "little") if count == size else None
    except (OSError, OverflowError):
        return None
    finally:
        os.close(reader)
        os.close(writer)


def _layout() -> ObjectLayout:
    plain, other = (torch.empty(2, dtype=torch.complex64, device="cpu") for _ in range(2))
    increment_versions([plain] * 77 + [other] * 45)
    zero = torch._efficientzerotensor(1, dtype=plain.dtype, device="cpu")
    with torch.inference_mode():
        uncounted, refilled = (torch.empty(1, dtype=plain.dtype, device="cpu") for _ in range(2))
    refilled.data = other  # no inference tensor any more, but still without a counter
    counted = [plain, other, plain._neg_view(), other.conj(), torch.nn.Parameter(other)]
    tensors = [*counted, uncounted, refilled]
    if not all(_behind_own_handle(x) == x._cdata for x in counted):
        raise LookupError("a handle is no pointer to the address of a C++ tensor")

    def outer(size: int, answer: Callable[[Tensor], int]) -> int:
        return _place(tensors, id, size // _WORD, lambda x, word: word == answer(x))

    def inner(is_right: Callable[[Tensor, int], bool]) -> int:
        return _place(tensors, lambda x: x._cdata, _MOST_WORDS, is_right)

    def is_counter(x: Tensor, word: int) -> bool:
        if x is uncounted or x is refilled:
            return word == 0
        return any(peek(word + byte, 4) == x._version for byte in range(0, 3 * _WORD, 4))

    return ObjectLayout(
        type=outer(object.__basicsize__, lambda x: id(type(x))),
        handle=outer(Tensor.__basicsize__, lambda x: x._cdata),
        storage=inner(lambda x, word: word == x.untyped_storage()._cdata),
        counter=inner(is_counter),
        keys=inner(lambda x, word: word == _keys(x)),
        lazy_keys=(_keys(plain._neg_view()) | _keys(plain.conj()) | _keys(zero)) & ~_keys(plain),
    )


def _place(
    tensors: Sequence[Tensor],
    start: Callable[[Tensor], int],
    count: int,
    is_right: Callable[[Tensor, int], bool],
) -> int:
    """The first of so many words that is right in all the tensors."""
    for place in range(count):
        words = ((x, peek(start(x) + _WORD * place)) for x in tensors)
        if all(word is not None and is_right(x, word) for x, word in words):
            return place
    raise LookupError("no word holds the known answers")


def _keys(tensor: Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def _behind_own_handle(tensor: Tensor) -> int | None:
    """The word that a handle points to, when PyTorch itself makes one."""
    capsule = torch._C._aoti.unsafe_alloc_void_ptr_from_tensor(tensor)
    try:
        return peek(_capsule_pointer(capsule, None))
    finally:
        torch._C._aoti.alloc_tensor_by_stealing_from_void_ptr(capsule)  # which frees it
