"""A compiled loop that holds many tensors against what is expected of them.

From Python this would take longer than a step over small tensors, so the loop asks PyTorch's
stable C interface.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fusestep import torch_private
from fusestep.backends.cpu import jit
from fusestep.backends.cpu.ir import Function, Value

_CODES = ("layout", "dtype", "device_type", "device_index")
_NUMBERS = ("dim", "sizes", "strides", "data_ptr", "storage_offset", "storage_size")
_AHEAD = 4  # tensors, whose memory is asked for before it is needed


class _Job(IntEnum):
    TENSORS = 0  # a Python list
    COUNT = 1
    EXPECTED = 2  # for each tensor, the address of what `expectation` gave
    ADDRESSES = 3  # the answer for each tensor
    HOLDS = 4


def expectation(
    type: type,
    dtype: torch.dtype,
    device: torch.device,
    shape: Sequence[int],
    strides: Sequence[int],
    span: int,
) -> NDArray[np.int64]:
    """In the order in which the loop reads it. The caller keeps it and the type alive."""
    codes = _codes(dtype, device)
    return np.array(
        [id(type), *codes, len(shape), *shape, *strides, dtype.itemsize, span], np.int64
    )


@functools.cache
def _codes(dtype: torch.dtype, device: torch.device) -> list[int]:
    example = torch.empty(0, dtype=dtype, device=device)
    return [torch_private.c_property(example, name) for name in _CODES]


class Inspection:
    """Calling it with the tensors says whether all are as expected, and fills in `addresses`."""

    def __init__(self, expected: NDArray[np.int64], addresses: NDArray[np.int64]) -> None:
        compiled = compiled_loop()
        assert compiled
        self._kernel, self._loop = compiled
        self._arrays = expected, addresses
        words = 0, len(expected), expected.ctypes.data, addresses.ctypes.data, 0
        self._job = (ctypes.c_int64 * len(_Job))(*words)

    def __call__(self, tensors: list[Any]) -> bool:
        job: Any = self._job
        if len(tensors) != job[_Job.COUNT]:
            return False
        job[_Job.TENSORS] = id(tensors)
        self._loop(job)
        return bool(job[_Job.HOLDS])


@functools.cache
def compiled_loop() -> tuple[jit.Kernel, Any] | None:
    """The function, with the kernel that keeps it alive. None if the interface is out of reach."""
    getters = {x: torch_private.c_getter(x) or 0 for x in (*_CODES, *_NUMBERS)}
    layout = torch_private.object_layout()
    if layout is None or not all(getters.values()):
        return None
    kernel = jit.kernel(_source(getters, layout), jit.host())
    return kernel, ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(kernel.address)  # keeps the GIL


def _source(getters: dict[str, int], layout: Sequence[int]) -> str:
    """Each question is asked only while all answers so far were as expected, so none can fail."""
    f, (type_word, handle_word) = Function(), layout
    tensors, expected, addresses = (
        f.read(f.job, x, "ptr") for x in (_Job.TENSORS, _Job.EXPECTED, _Job.ADDRESSES)
    )
    list_item = ctypes.cast(ctypes.pythonapi.PyList_GetItem, ctypes.c_void_p).value or 0
    cursor, answer, holds = f.variable("ptr"), f.variable("i64"), f.at(f.job, "i64", _Job.HOLDS)
    count = f.read(f.job, _Job.COUNT)
    f.store(0, holds)

    def ask(name: str, handle: Value, type: str = "i64") -> Value:
        failure = f.call_address("i32", getters[name], handle, answer)
        f.return_if(f.binary("icmp ne", failure, 0))
        value = f.load(type, answer)
        return f.convert("sext", value, "i64") if type == "i32" else value

    def next_word() -> Value:
        place = f.load("ptr", cursor)
        f.store(f.at(place, "i64", 1), cursor)
        return f.load("i64", place)

    def expect(value: Value) -> Value:
        f.return_if(f.binary("icmp ne", next_word(), value))
        return value

    with f.loop(0, count) as i:
        ahead = f.least(f.add(i, _AHEAD), f.add(count, -1))
        coming = f.call_address("ptr", list_item, tensors, ahead)
        coming_type = f.read(f.read(expected, ahead, "ptr"), 0)
        with f.when(f.binary("icmp eq", f.read(coming, type_word), coming_type)):
            for byte in (0, 64, 128, 192):
                f.prefetch(f.at(f.read(coming, handle_word, "ptr"), "i8", byte))
        tensor = f.call_address("ptr", list_item, tensors, i)
        f.store(f.read(expected, i, "ptr"), cursor)
        expect(f.read(tensor, type_word))
        handle = f.at(tensor, "i64", handle_word)
        for name in _CODES:
            expect(ask(name, handle, "i32"))
        dims = expect(ask("dim", handle))
        for name in ("sizes", "strides"):
            numbers = ask(name, handle, "ptr")
            with f.loop(0, dims) as dim:
                expect(f.read(numbers, dim))
        address, itemsize, span = ask("data_ptr", handle), next_word(), next_word()
        f.store(address, f.at(addresses, "i64", i))
        with f.when(f.binary("icmp ne", span, 0)):
            offset = f.mul(ask("storage_offset", handle), itemsize)
            f.return_if(f.binary("icmp ule", address, offset))  # no memory at all
            f.return_if(f.less(ask("storage_size", handle), f.add(offset, span)))
    f.store(1, holds)
    return str(f)
