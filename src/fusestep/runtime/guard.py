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

Guard = Callable[[list[Any]], bool]  # where it holds, it has also filled in their addresses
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
        self._forms = list(map(distinct.__getitem__, which.tolist()))
        flat = list(chain(*distinct))

        def for_each_member(values: Sequence[int]) -> NDArray[np.int64]:
            return np.array(values, np.int64).reshape(len(distinct), -1)[which].T.copy()

        is_plain = all(form.is_plain for form in flat)
        self.spans = for_each_member([form.span if is_plain else 0 for form in flat])
        self._are_ordinary = is_plain and all(x.sparse_dims is None and not x.is_lazy for x in flat)
        self._words = None  # where the compiled loop finds what each tensor has to be
        if self._are_ordinary and inspection.compiled_loops():
            self._kept = [inspection.expectation(*form[:5], form.span) for form in flat]
            self._words = for_each_member([words.ctypes.data for words in self._kept])

    def guard(self, rows: NDArray[np.int64], addresses: NDArray[np.int64]) -> Guard:
        """For some members. Their tensors and addresses come operand by operand."""
        if self._words is not None:
            return inspection.Inspection(self._words.take(rows, 1).ravel(), addresses, self._kept)
        forms = list(chain(*zip(*map(self._forms.__getitem__, rows.tolist()), strict=True)))
        if self._are_ordinary:
            return _field_by_field(forms, self.spans.take(rows, 1).ravel(), addresses)
        return partial(_tensor_by_tensor, forms, addresses)


def _field_by_field(
    forms: list[Form], spans: NDArray[np.int64], addresses: NDArray[np.int64]
) -> Guard:
    """The compiled loop's questions, each put to all the tensors in one loop that runs in C."""
    types, *fields = list(map(list, zip(*forms, strict=True)))[: 1 + len(_FIELDS)]
    itemsizes = np.array([form.dtype.itemsize for form in forms])

    def holds(tensors: list[Any]) -> bool:
        if list(map(type, tensors)) != types:
            return False
        if set(map(attrgetter("layout"), tensors)) != {torch.strided}:
            return False
        if any(list(map(x, tensors)) != its for x, its in zip(_FIELDS, fields, strict=True)):
            return False
        if any(any(map(is_lazy, tensors)) for is_lazy in _IS_LAZY):
            return False
        offsets = np.fromiter(map(Tensor.storage_offset, tensors), np.int64) * itemsizes
        storages = map(Tensor.untyped_storage, tensors)
        sizes = np.fromiter(map(UntypedStorage.nbytes, storages), np.int64)
        addresses[:] = np.fromiter(map(Tensor.data_ptr, tensors), np.int64)
        fits = (addresses > offsets) & (offsets + spans <= sizes)
        return bool((fits | (spans == 0)).all())

    return holds


def _tensor_by_tensor(forms: list[Form], addresses: NDArray[np.int64], tensors: list[Any]) -> bool:
    """For any form, such as a subclass's that has no memory of its own."""
    if list(map(Form.of, tensors)) != forms or not all(map(is_backed, tensors)):
        return False
    pairs = zip(tensors, forms, strict=True)
    addresses[:] = [x.data_ptr() if form.is_plain else 0 for x, form in pairs]
    return True
