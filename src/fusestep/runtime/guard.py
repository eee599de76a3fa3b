"""Says whether tensors are what their kernels were built for, and finds their addresses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from fusestep.backends.cpu import inspection
from fusestep.host import torch_private
from fusestep.parameters.memory import Form, is_backed

# What gives each of a form's fields after its type.
_FIELDS: list[Callable[[Tensor], object]] = [
    *map(attrgetter, ("dtype", "device", "shape")),
    Tensor.stride,
]
_IS_LAZY = Tensor.is_conj, Tensor.is_neg, torch_private.is_zero_tensor


class Expectations:
    """The forms of a bucket's tensors: for each member, one for each operand."""

    def __init__(self, distinct: Sequence[tuple[Form, ...]], which: NDArray[np.int64]) -> None:
        """`which` has each member's place in `distinct`."""
        self.forms = list(map(distinct.__getitem__, which.tolist()))
        flat = list(chain(*distinct))

        def for_each_member(values: Sequence[int]) -> NDArray[np.int64]:
            return np.array(values, np.int64).reshape(len(distinct), -1)[which].T.copy()

        is_plain = all(form.is_plain for form in flat)
        self.spans = for_each_member([form.span if is_plain else 0 for form in flat])
        self.are_ordinary = is_plain and all(x.sparse_dims is None and not x.is_lazy for x in flat)
        self.words = None  # where the compiled loop finds what each tensor has to be
        if self.are_ordinary and inspection.compiled_loops():
            self._kept = [inspection.expectation(*form[:5], form.span) for form in flat]
            self.words = for_each_member([words.ctypes.data for words in self._kept])


class Guard:
    """For some members of a bucket. Tensors and addresses come operand by operand."""

    def __init__(
        self, expected: Expectations, rows: NDArray[np.int64], addresses: NDArray[np.int64]
    ) -> None:
        self._expected = expected  # which keeps its words alive
        self.addresses = addresses.reshape(-1, len(rows))  # after `holds`: a row for each operand
        self.holds: Callable[[list[Any]], bool]
        if expected.words is not None:
            self.holds = inspection.Inspection(expected.words.take(rows, 1).ravel(), addresses)
            return
        forms = list(chain(*zip(*map(expected.forms.__getitem__, rows.tolist()), strict=True)))
        if expected.are_ordinary:
            self.holds = _FieldByField(forms, expected.spans.take(rows, 1).ravel(), addresses)
        else:
            self.holds = partial(_tensor_by_tensor, forms, addresses)


class _FieldByField:
    """The compiled loop's questions, each put to all the tensors in one loop that runs in C."""

    def __init__(
        self, forms: list[Form], spans: NDArray[np.int64], addresses: NDArray[np.int64]
    ) -> None:
        fields = list(map(list, zip(*forms, strict=True)))
        self._types, *self._fields = fields[: 1 + len(_FIELDS)]
        self._itemsizes = np.array([form.dtype.itemsize for form in forms])
        self._spans, self._addresses = spans, addresses

    def __call__(self, tensors: list[Any]) -> bool:
        if list(map(type, tensors)) != self._types:
            return False
        if set(map(attrgetter("layout"), tensors)) != {torch.strided}:
            return False
        for field, expected in zip(_FIELDS, self._fields, strict=True):
            if list(map(field, tensors)) != expected:
                return False
        if any(any(map(is_lazy, tensors)) for is_lazy in _IS_LAZY):
            return False
        offsets = np.fromiter(map(Tensor.storage_offset, tensors), np.int64) * self._itemsizes
        storages = map(Tensor.untyped_storage, tensors)
        sizes = np.fromiter(map(UntypedStorage.nbytes, storages), np.int64)
        self._addresses[:] = np.fromiter(map(Tensor.data_ptr, tensors), np.int64)
        fits = (self._addresses > offsets) & (offsets + self._spans <= sizes)
        return bool((fits | (self._spans == 0)).all())


def _tensor_by_tensor(forms: list[Form], addresses: NDArray[np.int64], tensors: list[Any]) -> bool:
    """For any form, such as a subclass's that has no memory of its own."""
    if list(map(Form.of, tensors)) != forms or not all(map(is_backed, tensors)):
        return False
    pairs = zip(tensors, forms, strict=True)
    addresses[:] = [x.data_ptr() if form.is_plain else 0 for x, form in pairs]
    return True
