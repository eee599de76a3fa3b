"""Says whether tensors are what their kernels were built for, and finds their addresses."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusestep.backends.cpu import inspection
from fusestep.parameters.memory import Form, is_backed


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
        self.words = None  # where the compiled loop finds what each tensor has to be
        if is_plain and not any(form.is_lazy for form in flat) and inspection.compiled_loops():
            self._kept = [inspection.expectation(*form[:5], form.span) for form in flat]
            self.words = for_each_member([words.ctypes.data for words in self._kept])


class Guard:
    """For some members of a bucket. Tensors and addresses come operand by operand."""

    def __init__(
        self, expected: Expectations, rows: NDArray[np.int64], addresses: NDArray[np.int64]
    ) -> None:
        self._expected, self._rows, self._addresses = expected, rows, addresses
        self.addresses = addresses.reshape(-1, len(rows))  # after `holds`: a row for each operand
        if expected.words is not None:
            self._inspect = inspection.Inspection(expected.words.take(rows, 1).ravel(), addresses)

    def holds(self, tensors: list[Any]) -> bool:
        if self._expected.words is not None:
            return self._inspect(tensors)
        forms = list(chain(*zip(*(self._expected.forms[row] for row in self._rows), strict=True)))
        if list(map(Form.of, tensors)) != forms or not all(map(is_backed, tensors)):
            return False
        pairs = zip(tensors, forms, strict=True)
        self._addresses[:] = [x.data_ptr() if form.is_plain else 0 for x, form in pairs]
        return True
