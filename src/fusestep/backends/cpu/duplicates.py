"""The kernel that sums the rows of a sparse gradient that share an id."""

from __future__ import annotations

from enum import IntEnum

import torch

from fusestep.backends.cpu.ir import Function, Value, vector
from fusestep.backends.cpu.shares import claimed_chunks
from fusestep.backends.cpu.values import TYPES
from fusestep.backends.table import FAN_IN

POSITIONS = 1024  # in a chunk
_LANES = 8


class SumJob(IntEnum):
    SHARES = 0
    COUNT = 1
    WIDTH = 2
    STRIDE = 3  # a power of two
    IDS = 4
    SOURCES = 5
    SUMS = 6


def source(dtype: torch.dtype) -> str:
    """One level of `TableLauncher.gather`'s tree."""
    f, element = Function(), TYPES[dtype]
    count, width, stride = (f.read(f.job, x) for x in (SumJob.COUNT, SumJob.WIDTH, SumJob.STRIDE))
    ids, sources, sums = (
        f.read(f.job, x, "ptr") for x in (SumJob.IDS, SumJob.SOURCES, SumJob.SUMS)
    )
    span, whole = f.mul(stride, FAN_IN), f.binary("and", width, -_LANES)

    def next_multiple(position: Value, of: Value) -> Value:
        return f.add(f.binary("or", position, f.add(of, -1)), 1)

    def add_row(leader: Value, member: Value) -> None:
        place, target = f.at(sources, "ptr", leader), f.at(sums, element, f.mul(leader, width))
        rows = f.load("ptr", place), f.read(sources, member, "ptr")
        for start, end, lanes in ((0, whole, _LANES), (whole, width, 0)):
            with f.loop(start, end, max(lanes, 1)) as column:
                a, b = (f.load(vector(element, lanes), f.at(x, element, column)) for x in rows)
                f.store(f.binary("fadd", a, b), f.at(target, element, column))
        f.store(target, place)

    with claimed_chunks(f, f.read(f.job, SumJob.SHARES, "ptr")) as chunk:
        start = f.mul(chunk, POSITIONS)
        with f.loop(start, f.least(f.add(start, POSITIONS), count)) as position:
            id = f.read(ids, position)
            inside_span = f.binary("icmp ne", f.binary("and", position, f.add(span, -1)), 0)
            follows = f.binary("and", inside_span, f.has_id(ids, f.add(position, -1), count, id))
            end = f.least(next_multiple(position, span), count)
            with (
                f.when(f.binary("xor", follows, 1)),
                f.counting(
                    next_multiple(position, stride), lambda j: f.has_id(ids, j, end, id), stride
                ) as member,
            ):
                add_row(position, member)
    return str(f)
