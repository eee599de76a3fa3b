"""Reads the type, dtype, device, shape, strides and place of many tensors at once.

From Python this takes longer than a step over small tensors, so a compiled loop asks PyTorch's
stable C interface. Python does it where that interface is out of reach.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fusestep import torch_private
from fusestep.backends.cpu import jit
from fusestep.backends.cpu.ir import Function, Value

# For each tensor: its address, its offset in its storage in elements, and the storage's bytes.
Places = NDArray[np.int64]
Survey = Callable[[list[Tensor]], Places | None]

_FORM = {"layout": "i32", "dtype": "i32", "device_type": "i32", "device_index": "i32", "dim": "i64"}
_PLACE = ("data_ptr", "storage_offset", "storage_size")


class _Job(IntEnum):
    TENSORS = 0  # a Python list
    COUNT = 1
    FORMS = 2  # for each tensor: its type, the words of _FORM, its sizes and its strides
    PLACES = 3
    RECORDS = 4  # 1: writes the forms; 0: compares with them
    ALIKE = 5


def survey_of(tensors: list[Tensor]) -> Survey:
    """A function that gives the places of tensors that are like these, and else None."""
    # The C interface does not show a lazy conjugation.
    if _compiled_loop() is None or any(map(Tensor.is_complex, tensors)):
        return functools.partial(_in_python, torch_private.metadata_check(tensors))
    return _Compiled(tensors)


def _in_python(are_alike: Callable[..., bool], tensors: list[Tensor]) -> Places | None:
    if not are_alike(*tensors):
        return None
    places = [(x.data_ptr(), x.storage_offset(), x.untyped_storage().nbytes()) for x in tensors]
    return np.array(places, np.int64)


class _Compiled:
    def __init__(self, tensors: list[Tensor]) -> None:
        self._forms = np.empty(sum(1 + len(_FORM) + 2 * x.dim() for x in tensors), np.int64)
        self._places = np.empty((len(tensors), len(_PLACE)), np.int64)
        addresses = self._forms.ctypes.data, self._places.ctypes.data
        self._job = (ctypes.c_int64 * len(_Job))(0, len(tensors), *addresses, 1, 0)
        self._loop: Any = _compiled_loop()
        self(tensors)
        self._job[_Job.RECORDS] = 0

    def __call__(self, tensors: list[Tensor]) -> Places | None:
        if len(tensors) != len(self._places):
            return None
        self._job[_Job.TENSORS] = id(tensors)
        self._loop(self._job)
        return self._places if self._job[_Job.ALIKE] else None


@functools.cache
def _compiled_loop() -> Any | None:
    names = [*_FORM, *_PLACE, "sizes", "strides"]
    getters = {name: torch_private.c_function(f"aoti_torch_get_{name}") or 0 for name in names}
    layout = torch_private.object_layout()
    if layout is None or not all(getters.values()):
        return None
    kernel = jit.kernel(_source(getters, layout), jit.host())
    return ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(kernel.address)  # keeps the interpreter's lock


def _source(getters: dict[str, int], layout: Sequence[int]) -> str:
    """Each question is asked only while all answers so far were as expected, so none can fail."""
    f, (type_word, handle_word) = Function(), layout
    tensors, forms, places = (
        f.read(f.job, x, "ptr") for x in (_Job.TENSORS, _Job.FORMS, _Job.PLACES)
    )
    records = f.binary("icmp ne", f.read(f.job, _Job.RECORDS), 0)
    list_item = ctypes.cast(ctypes.pythonapi.PyList_GetItem, ctypes.c_void_p).value or 0
    cursor, answer, alike = f.variable("ptr"), f.variable("i64"), f.at(f.job, "i64", _Job.ALIKE)
    f.store(forms, cursor)
    f.store(0, alike)

    def ask(name: str, handle: Value, type: str) -> Value:
        failure = f.call_address("i32", getters[name], handle, answer)
        f.return_if(f.binary("icmp ne", failure, 0))
        value = f.load(type, answer)
        return f.convert("sext", value, "i64") if type == "i32" else value

    def expect(value: Value) -> Value:
        place = f.load("ptr", cursor)
        with f.when(records):
            f.store(value, place)
        f.return_if(f.binary("icmp ne", f.load("i64", place), value))
        f.store(f.at(place, "i64", 1), cursor)
        return value

    with f.loop(0, f.read(f.job, _Job.COUNT)) as i:
        tensor = f.call_address("ptr", list_item, tensors, i)
        expect(f.read(tensor, type_word))
        handle = f.at(tensor, "i64", handle_word)
        form = {name: expect(ask(name, handle, type)) for name, type in _FORM.items()}
        for name in ("sizes", "strides"):
            numbers = ask(name, handle, "ptr")
            with f.loop(0, form["dim"]) as dim:
                expect(f.read(numbers, dim))
        for column, name in enumerate(_PLACE):
            place = f.at(places, "i64", f.add(f.mul(i, len(_PLACE)), column))
            f.store(ask(name, handle, "i64"), place)
    f.store(1, alike)
    return str(f)
