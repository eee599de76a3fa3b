"""Compiled loops over many tensors: one holds them against what is expected, one counts a write.

From Python, either would take longer than a step over small tensors. Most of that time goes into
fetching the tensors' objects, so the loops ask for them ahead.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusestep.backends.cpu import jit
from fusestep.backends.cpu.ir import Function, Value
from fusestep.host import native, torch_private
from fusestep.host.native import ObjectLayout

_CODES = ("layout", "dtype", "device_type", "device_index")
_NUMBERS = ("dim", "sizes", "strides", "data_ptr", "storage_offset", "storage_size")
_AHEAD = 4  # tensors, whose memory is asked for before it is needed
# Words of a list, where the macros in Python's headers read them.
_LIST_LENGTH = object.__basicsize__ // 8
_LIST_ITEMS = _LIST_LENGTH + 1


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
    return [native.c_property(example, name) for name in _CODES]


class Inspection:
    """Calling it with the tensors says whether all are as expected, and fills in `addresses`."""

    def __init__(self, expected: NDArray[np.int64], addresses: NDArray[np.int64]) -> None:
        loops = compiled_loops()
        assert loops
        self._in_use = loops, expected, addresses
        words = 0, len(expected), expected.ctypes.data, addresses.ctypes.data, 0
        self._job = (ctypes.c_int64 * len(_Job))(*words)
        self._inspect = functools.partial(loops.inspect, ctypes.addressof(self._job))

    def __call__(self, tensors: list[Any]) -> bool:
        if len(tensors) != self._job[_Job.COUNT]:
            return False
        self._job[_Job.TENSORS] = id(tensors)
        self._inspect()
        return bool(self._job[_Job.HOLDS])


class _Loops(NamedTuple):
    kernels: list[jit.Kernel]  # which keep the functions alive
    inspect: Callable[[int], None]
    increment_versions: Callable[[list[Tensor]], None]


@functools.cache
def compiled_loops() -> _Loops | None:
    """None if PyTorch's objects or its stable C interface are out of reach. Both keep the GIL."""
    getters = {x: native.c_getter(x) or 0 for x in (*_CODES, *_NUMBERS)}
    layout = native.object_layout()
    if layout is None or not all(getters.values()):
        return None
    kernels = [jit.kernel(x, jit.host()) for x in (_inspecting(getters, layout), _counting(layout))]
    return _Loops(
        kernels,
        ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(kernels[0].address),
        ctypes.PYFUNCTYPE(None, ctypes.py_object)(kernels[1].address),
    )


def version_incrementer() -> Callable[[list[Tensor]], None]:
    """A C function, for a list that holds nothing but tensors."""
    loops = compiled_loops()
    return loops.increment_versions if loops else torch_private.increment_versions


def _item(f: Function, items: Value, count: Value, index: Value) -> tuple[Value, Value]:
    """The index, or the last one if it is past the end, and the list's item there."""
    index = f.least(index, f.add(count, -1))
    return index, f.read(f.read(items, _LIST_ITEMS, "ptr"), index, "ptr")


def _counting(layout: ObjectLayout) -> str:
    f = Function()
    count = f.read(f.job, _LIST_LENGTH)
    with f.loop(0, count) as i:
        far, near, next, this = (
            _item(f, f.job, count, f.add(i, x * _AHEAD))[1] for x in (3, 2, 1, 0)
        )
        f.prefetch(far)
        f.prefetch(f.at(f.read(near, layout.handle, "ptr"), "i64", layout.counter))
        coming, counter = (
            f.read(f.read(x, layout.handle, "ptr"), layout.counter) for x in (next, this)
        )
        f.prefetch(f.convert("inttoptr", coming, "ptr"))
        with f.when(f.binary("icmp ne", counter, 0)):
            version = f.at(f.convert("inttoptr", counter, "ptr"), "i32", layout.version)
            f.emit("i32", f"atomicrmw add {version}, i32 1 monotonic")
    return str(f)


def _inspecting(getters: dict[str, int], layout: ObjectLayout) -> str:
    """Each question is asked only while all answers so far were as expected, so none can fail."""
    f = Function()
    tensors, expected, addresses = (
        f.read(f.job, x, "ptr") for x in (_Job.TENSORS, _Job.EXPECTED, _Job.ADDRESSES)
    )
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

    @contextmanager
    def coming(index: Value) -> Iterator[Value]:
        index, tensor = _item(f, tensors, count, index)
        expected_type = f.read(f.read(expected, index, "ptr"), 0)
        with f.when(f.binary("icmp eq", f.read(tensor, layout.type), expected_type)):
            yield f.read(tensor, layout.handle, "ptr")

    with f.loop(0, count) as i:
        f.prefetch(_item(f, tensors, count, f.add(i, 3 * _AHEAD))[1])
        with coming(f.add(i, 2 * _AHEAD)) as inner:
            for byte in (0, 64, 128, 176):
                f.prefetch(f.at(inner, "i8", byte))
        with coming(f.add(i, _AHEAD)) as inner:
            for byte in (0, 64):
                f.prefetch(f.at(f.read(inner, layout.storage, "ptr"), "i8", byte))
        _, tensor = _item(f, tensors, count, i)
        f.store(f.read(expected, i, "ptr"), cursor)
        expect(f.read(tensor, layout.type))
        keys = f.read(f.read(tensor, layout.handle, "ptr"), layout.keys)
        f.return_if(f.binary("icmp ne", f.binary("and", keys, layout.lazy_keys), 0))
        handle = f.at(tensor, "i64", layout.handle)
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
