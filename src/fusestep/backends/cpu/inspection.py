"""Compiled loops over many tensors: one holds them against what is expected, one counts a write.

From Python, either would take longer than a step over small tensors. Most of that time goes into
fetching the tensors' objects, so the loops ask for them ahead. They only read those objects, and
only at verified places: CPython gives the items of a list, and PyTorch raises a version counter.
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
from fusestep.backends.cpu.ir import Function, Value, word
from fusestep.host import native, objects, torch_private
from fusestep.host.objects import ObjectLayout

_CODES = ("layout", "dtype", "device_type", "device_index")
_NUMBERS = ("dim", "sizes", "strides", "data_ptr", "storage_offset", "storage_size")
_OF_PYTHON = ("PyList_Size", "PyList_GetItem", "PyType_IsSubtype")
_STRIDE = 4  # tensors, between asking for memory and needing it
_Getter = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)


class _Job(IntEnum):
    TENSORS = 0  # a Python list
    EXPECTED = 1  # for each tensor, the address of what `expectation` gave
    ADDRESSES = 2  # the answer for each tensor
    HOLDS = 3


def expectation(
    type: type,
    dtype: torch.dtype,
    device: torch.device,
    shape: Sequence[int],
    strides: Sequence[int],
    span: int,
) -> NDArray[np.int64]:
    """In the order in which the loop reads it. The caller keeps it and the type alive."""
    assert issubclass(type, Tensor)  # the loop follows the handle of any object of this type
    codes = _codes(dtype, device)
    return np.array(
        [id(type), *codes, len(shape), *shape, *strides, dtype.itemsize, span], np.int64
    )


@functools.cache
def _codes(dtype: torch.dtype, device: torch.device) -> list[int]:
    """Those that the C interface has for the layout, the dtype and the device."""
    loops, example = compiled_loops(), torch.empty(0, dtype=dtype, device=device)
    assert loops
    codes = [ctypes.c_int32() for _ in _CODES]
    for name, code in zip(_CODES, codes, strict=True):
        _Getter(loops.functions[name])(loops.layout.handle_of(example), ctypes.byref(code))
    return [code.value for code in codes]


_TENSORS, _HOLDS = int(_Job.TENSORS), int(_Job.HOLDS)  # an enum is slow to give its members


class Inspection:
    """Calling it with the tensors says whether all are as expected, and fills in `addresses`."""

    def __init__(
        self, expected: NDArray[np.int64], addresses: NDArray[np.int64], expectations: object
    ) -> None:
        """`expected` points into the `expectations`, which this keeps alive."""
        loops = compiled_loops()
        assert loops
        self._in_use = loops, expected, addresses, expectations
        self._count = len(expected)
        words = 0, expected.ctypes.data, addresses.ctypes.data, 0
        self._job = (ctypes.c_int64 * len(_Job))(*words)
        self._inspect = functools.partial(loops.inspect, ctypes.addressof(self._job))

    def __call__(self, tensors: list[Any]) -> bool:
        if len(tensors) != self._count:
            return False
        self._job[_TENSORS] = id(tensors)
        self._inspect()
        return bool(self._job[_HOLDS])


class _Loops(NamedTuple):
    kernel: jit.Kernel  # which keeps `inspect` alive
    functions: dict[str, int]
    layout: ObjectLayout
    inspect: Callable[[int], None]


@functools.cache
def compiled_loops() -> _Loops | None:
    """None if PyTorch's objects or its stable C interface are out of reach. It keeps the GIL."""
    functions = {x: native.c_function(f"aoti_torch_get_{x}") or 0 for x in (*_CODES, *_NUMBERS)}
    functions |= {x: native.python_function(x) or 0 for x in _OF_PYTHON}
    layout = objects.object_layout()
    if layout is None or not all(functions.values()):
        return None
    kernel = jit.kernel(_inspecting(functions, layout), jit.host())
    inspect = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(kernel.address)
    return _Loops(kernel, functions, layout, inspect)


def version_incrementer(count: int) -> Callable[[list[Tensor]], None]:
    """A C function, for a list of about so many tensors, and nothing else."""
    loops, bump = compiled_loops(), native.version_bump()  # no part of the stable interface
    if not (loops and bump):
        return torch_private.increment_versions
    kernel = _counting_kernel(jit.for_loop_over(count), bump)
    return ctypes.PYFUNCTYPE(None, ctypes.py_object)(kernel.address)


@functools.cache
def _counting_kernel(target: jit.Target, bump: int) -> jit.Kernel:
    loops = compiled_loops()
    assert loops
    return jit.kernel(_counting(loops.functions, loops.layout, bump), target)


@contextmanager
def _each(
    f: Function, functions: dict[str, int], items: Value
) -> Iterator[Callable[[int], tuple[Value, Value]]]:
    """A loop over a list. `ahead(strides)` is an index and its item, the last ones at most."""
    count = f.call_address("i64", functions["PyList_Size"], items)
    f.return_if(f.binary("icmp slt", count, 0))  # no list, which ctypes then raises
    ring = f.variable(f"[{4 * _STRIDE} x ptr]")  # so that each item is asked for once

    def slot(index: Value) -> Value:
        return f.at(ring, "ptr", f.binary("urem", index, 4 * _STRIDE))

    def fetch(index: Value) -> None:
        item = f.call_address("ptr", functions["PyList_GetItem"], items, index)
        f.prefetch(item)
        f.store(item, slot(index))

    def later(strides: int) -> Value:
        return f.least(f.add(i, strides * _STRIDE), f.add(count, -1))

    def ahead(strides: int) -> tuple[Value, Value]:
        index = later(strides)
        return index, f.load("ptr", slot(index))

    with f.loop(0, f.least(count, 3 * _STRIDE)) as i:
        fetch(i)
    with f.loop(0, count) as i:
        fetch(later(3))
        yield ahead


def _counting(functions: dict[str, int], layout: ObjectLayout, bump: int) -> str:
    f = Function()
    is_tensor, last_type = f.variable("i32"), f.variable("i64")  # that was a tensor's
    f.store(id(torch.nn.Parameter), last_type)

    @contextmanager
    def inside(item: Value) -> Iterator[Value]:
        """The C++ tensor, if the item has one."""
        type = f.read(item, layout.type)
        f.store(Value("i32", "1"), is_tensor)
        is_rare = (f.binary("icmp ne", type, x) for x in (id(Tensor), f.load("i64", last_type)))
        with f.when(f.binary("and", *is_rare)):
            types = (f.convert("inttoptr", x, "ptr") for x in (type, word(id(Tensor))))
            f.store(f.call_address("i32", functions["PyType_IsSubtype"], *types), is_tensor)
            with f.when(f.binary("icmp ne", f.load("i32", is_tensor), 0)):
                f.store(type, last_type)
        with f.when(f.binary("icmp ne", f.load("i32", is_tensor), 0)):
            yield f.read(item, layout.handle, "ptr")

    with _each(f, functions, f.job) as ahead:
        with inside(ahead(2)[1]) as inner:
            f.prefetch(f.at(inner, "i64", layout.counter))
        with inside(ahead(1)[1]) as inner:
            f.prefetch(f.read(inner, layout.counter, "ptr"))
        _, tensor = ahead(0)
        with inside(tensor) as inner, f.when(f.is_set(f.read(inner, layout.counter, "ptr"))):
            f.call_address("void", bump, f.at(tensor, "i64", layout.handle))
    return str(f)


def _inspecting(functions: dict[str, int], layout: ObjectLayout) -> str:
    """Each question is asked only while all answers so far were as expected, so none can fail."""
    f = Function()
    tensors, expected, addresses = (
        f.read(f.job, x, "ptr") for x in (_Job.TENSORS, _Job.EXPECTED, _Job.ADDRESSES)
    )
    cursor, answer, holds = f.variable("ptr"), f.variable("i64"), f.at(f.job, "i64", _Job.HOLDS)
    f.store(0, holds)

    def ask(name: str, handle: Value, type: str = "i64") -> Value:
        failure = f.call_address("i32", functions[name], handle, answer)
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
    def coming(index: Value, tensor: Value) -> Iterator[Value]:
        expected_type = f.read(f.read(expected, index, "ptr"), 0)
        with f.when(f.binary("icmp eq", f.read(tensor, layout.type), expected_type)):
            yield f.read(tensor, layout.handle, "ptr")

    with _each(f, functions, tensors) as ahead:
        with coming(*ahead(2)) as inner:
            for byte in (0, 64, 128, 176):
                f.prefetch(f.at(inner, "i8", byte))
        with coming(*ahead(1)) as inner:
            for byte in (0, 64):
                f.prefetch(f.at(f.read(inner, layout.storage, "ptr"), "i8", byte))
        i, tensor = ahead(0)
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
