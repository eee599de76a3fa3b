"""Lists the rows in a mask. NumPy's own search takes as long as a step over a few rows."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fusestep.backends.cpu import jit
from fusestep.backends.cpu.ir import Function, Value


class Listing(NamedTuple):
    memory: object
    bitmap: int  # the address of a bit for each row, in whole words and one more
    length: int
    rows: int  # their address; a pass may read one word more


def listing_of(mask: Tensor) -> Listing:
    """Reads the mask once, so the bits and the rows agree even if another thread is changing it."""
    packed, words = np.packbits(mask.numpy(), bitorder="little"), -(-len(mask) // 64)
    bitmap = np.zeros(8 * (words + 1), np.uint8)
    bitmap[: len(packed)] = packed
    job = np.array([bitmap.ctypes.data, words, 0], np.int64)
    counting, listing = (x.call(job.ctypes.data) for x in _kernels(jit.host()))
    counting()
    rows = np.empty(job[-1] + 1, np.int64)
    job[-1] = rows.ctypes.data
    listing()
    return Listing((bitmap, rows), int(job[0]), len(rows) - 1, int(job[-1]))


@functools.cache
def _kernels(target: jit.Target) -> list[jit.Kernel]:
    return [jit.kernel(source, target) for source in (_counting(), _listing())]


def _counting() -> str:
    """Leaves the number of rows in the job's last word."""
    f = Function()
    bitmap, count = f.read(f.job, 0, "ptr"), f.variable("i64")
    f.store(0, count)
    with f.loop(0, f.read(f.job, 1)) as i:
        ones = f.call("i64", "llvm.ctpop.i64", f.read(bitmap, i))
        f.store(f.add(f.load("i64", count), ones), count)
    f.store(f.load("i64", count), f.at(f.job, "i64", 2))
    return str(f)


def _listing() -> str:
    """Writes the rows where the job's last word points."""
    f = Function()
    bitmap, cursor, left = f.read(f.job, 0, "ptr"), f.variable("ptr"), f.variable("i64")
    f.store(f.read(f.job, 2, "ptr"), cursor)
    with f.loop(0, f.read(f.job, 1)) as i:
        f.store(f.read(bitmap, i), left)
        first = f.mul(i, 64)
        with f.as_long_as(lambda: f.binary("icmp ne", f.load("i64", left), 0)):
            bits, place = f.load("i64", left), f.load("ptr", cursor)
            f.store(f.add(first, f.call("i64", "llvm.cttz.i64", bits, Value("i1", "1"))), place)
            f.store(f.at(place, "i64", 1), cursor)
            f.store(f.binary("and", bits, f.add(bits, -1)), left)
    return str(f)
