"""Deals a kernel's chunks out to the threads.

A thread starts on its own share, which is the same at every step and so may still be in its cache.
Then it helps with the other shares. Which thread takes a chunk changes no result.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fusestep.backends.cpu.ir import Function, Value
from fusestep.host import native

_ROW = 16  # words, so that no two counters are in one cache line
_THREAD_NUMBER = native.c_function("omp_get_thread_num") or 0


class _Word(IntEnum):
    """Of a share's row. The last two are the same in all rows."""

    NEXT = 0
    START = 1
    END = 2
    SHARES = 3
    THREAD_NUMBER = 4  # the address of a function, or 0


class Shares:
    def __init__(self, costs: NDArray[np.float64], threads: int) -> None:
        """Divides chunks of these costs evenly."""
        middles = costs.cumsum() - costs / 2
        starts = middles.searchsorted(np.arange(threads) * (costs.sum() / threads))
        rows = np.zeros((threads, _ROW), np.int64)
        rows[:, _Word.NEXT] = rows[:, _Word.START] = starts
        rows[:, _Word.END] = [*starts[1:], len(costs)]
        rows[:, _Word.SHARES], rows[:, _Word.THREAD_NUMBER] = threads, _THREAD_NUMBER
        self._rows = rows.copy()
        self.address = self._rows.ctypes.data
        self.reset = partial(operator.setitem, self._rows, ..., rows)


@contextmanager
def claimed_chunks(f: Function, rows: Value, backwards: Value | None = None) -> Iterator[Value]:
    """Writes a thread's loop over chunks. `backwards` takes each share from its end."""
    shares, getter = f.read(rows, _Word.SHARES), f.read(rows, _Word.THREAD_NUMBER)
    thread, claimed = f.variable("i64"), f.variable("i64")
    f.store(0, thread)
    with f.when(f.binary("icmp ne", getter, 0)):
        f.store(f.convert("zext", f.call_address("i32", getter), "i64"), thread)
    with f.loop(0, shares) as turn:
        share = f.binary("urem", f.add(f.load("i64", thread), turn), shares)
        row = f.at(rows, "i64", f.mul(share, _ROW))
        start, end = f.read(row, _Word.START), f.read(row, _Word.END)

        def claim() -> Value:
            chunk = f.emit("i64", f"atomicrmw add {row}, i64 1 monotonic")
            f.store(chunk, claimed)
            return f.less(chunk, end)

        with f.as_long_as(claim):
            chunk = f.load("i64", claimed)
            mirrored = f.binary("sub", f.add(start, f.add(end, -1)), chunk)
            yield f.select(backwards, mirrored, chunk) if backwards else chunk
