"""A compiled loop that says whether ranges of bytes are apart from those that are written.

New gradients need this at every step, and the NumPy calls for it take a tenth of a small one.
"""

from __future__ import annotations

import ctypes
import functools
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from fusestep.backends.cpu import jit
from fusestep.backends.cpu.ir import Function, Value


class _Job(IntEnum):
    STARTS = 0
    SPANS = 1
    WRITTEN = 2  # the indices of those ranges, in the order of their starts
    WRITTEN_COUNT = 3
    READ = 4  # the indices of the others
    READ_COUNT = 5
    SORTED = 6  # room for the start and end of each written range
    ARE_APART = 7  # the last


class Ranges:
    """The caller changes `starts` in place. An empty range meets nothing."""

    def __init__(
        self, starts: NDArray[np.int64], spans: NDArray[np.int64], is_written: NDArray[np.bool_]
    ) -> None:
        self._starts, self._spans, has_bytes = starts, spans, spans > 0
        self._written = np.flatnonzero(has_bytes & is_written)
        self._read = np.flatnonzero(has_bytes & ~is_written)
        self._sorted = np.empty(2 * len(self._written), np.int64)
        words = [x.ctypes.data for x in (starts, spans, self._written)]
        words += len(self._written), self._read.ctypes.data, len(self._read)
        self._job = (ctypes.c_int64 * len(_Job))(*words, self._sorted.ctypes.data, 0)
        self._kernel = _kernel(jit.for_loop_over(len(starts)))
        self._check = self._kernel.call(ctypes.addressof(self._job))

    def are_apart(self) -> bool:
        self._check()
        if self._job[-1]:
            return True
        # The written ones may have changed their order.
        self._written[:] = self._written[self._starts[self._written].argsort(kind="stable")]
        self._check()
        return bool(self._job[_Job.ARE_APART])

    def meeting(self) -> list[tuple[int, int]]:
        """After `are_apart`: each range, with every earlier or only written one that it meets."""
        starts, ends = self._starts, self._starts + self._spans
        written, pairs = self._written, []
        reach = np.maximum.accumulate(ends[written])
        firsts = reach.searchsorted(starts, side="right")
        lasts = starts[written].searchsorted(ends)
        lasts[written] = np.arange(len(written))
        for i in np.flatnonzero((firsts < lasts) & (self._spans > 0)).tolist():
            pairs += [(i, j) for j in written[firsts[i] : lasts[i]].tolist() if ends[j] > starts[i]]
        return pairs


@functools.cache
def _kernel(target: jit.Target) -> jit.Kernel:
    f = Function()
    starts, spans, written, read, ordered = (
        f.read(f.job, x, "ptr")
        for x in (_Job.STARTS, _Job.SPANS, _Job.WRITTEN, _Job.READ, _Job.SORTED)
    )
    count, answer = f.read(f.job, _Job.WRITTEN_COUNT), f.at(f.job, "i64", _Job.ARE_APART)
    reach, first, length = (f.variable("i64") for _ in range(3))
    for place in (answer, reach):
        f.store(0, place)

    def range_of(index: Value) -> tuple[Value, Value]:
        start = f.read(starts, index)
        return start, f.add(start, f.read(spans, index))

    with f.loop(0, count) as i:
        start, end = range_of(f.read(written, i))
        f.return_if(f.less(start, f.load("i64", reach)))
        f.store(end, reach)
        f.store(start, f.at(ordered, "i64", i))
        f.store(end, f.at(ordered, "i64", f.add(count, i)))
    with f.when(f.less(0, count)), f.loop(0, f.read(f.job, _Job.READ_COUNT)) as i:
        start, end = range_of(f.read(read, i))
        # Finds the last written range that starts before this one ends.
        f.store(0, first)
        f.store(count, length)
        with f.as_long_as(lambda: f.less(1, f.load("i64", length))):
            low, size = f.load("i64", first), f.load("i64", length)
            half = f.binary("lshr", size, 1)
            middle = f.add(low, half)
            f.store(f.select(f.less(f.read(ordered, middle), end), middle, low), first)
            f.store(f.binary("sub", size, half), length)
        found = f.load("i64", first)
        its_start, its_end = f.read(ordered, found), f.read(ordered, f.add(count, found))
        f.return_if(f.binary("and", f.less(its_start, end), f.less(start, its_end)))
    f.store(1, answer)
    return jit.kernel(str(f), target)
