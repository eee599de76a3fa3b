# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Sums the runs of equal ids that cross from one span of sorted entries into the next.

A pass adds the entries within a span itself. Longer runs would hold it up, so they are summed
before it, as a tree. A span has two rows for that: one for the run that has its first entry, and
one for any other that has its last. A run's sum ends up in the row for its beginning.
"""

import triton
import triton.language as tl

from fusestep.backends.gpu.library import widened
from fusestep.backends.table import FAN_IN

SPAN = tl.constexpr(FAN_IN)
_COLUMNS = tl.constexpr(64)  # at a time
_WORDS = tl.constexpr(8)  # of each tensor's task, in the order in which the kernel reads them


@triton.jit(do_not_specialize=["stride"])
def sum_level(tasks, owners, stride, VALUES: tl.constexpr, SUMS: tl.constexpr):
    """A program for each row. It adds rows `stride` spans apart, or entries if that is 0."""
    number = tl.program_id(0).to(tl.int64)
    task = tasks + tl.load(owners + number // 2) * _WORDS
    span, is_last = number // 2 - tl.load(task), number % 2
    length, width = tl.load(task + 1), tl.load(task + 2)
    ids = tl.load(task + 3).to(tl.pointer_type(tl.int64))
    first = span * SPAN
    has_next = first + SPAN < length
    own = tl.load(ids + first + is_last * has_next.to(tl.int64) * (SPAN - 1))
    before = tl.load(ids + first + is_last - 1, first + is_last > 0, other=0)
    continues = (first + is_last > 0) & (before == own)
    goes_on = has_next & (tl.load(ids + first + SPAN, has_next, other=0) == own)
    sums = tl.load(task + 7).to(tl.pointer_type(SUMS))
    target, line = sums + (2 * span + is_last) * width, tl.arange(0, SPAN)[:, None]
    # A last entry that only continues its span's first has no row of its own.
    begins, carries = goes_on & (continues == 0), continues & (is_last == 0)
    if stride == 0:
        if begins | carries:
            position = first + line
            found = (position < length) & (
                tl.load(ids + position, position < length, other=0) == own
            )
            places = tl.load(task + 4).to(tl.pointer_type(tl.int64))
            rows = tl.load(task + 6).to(tl.pointer_type(VALUES))
            rows += tl.load(places + position, found, other=0) * width
            weights = tl.load(task + 5)
            has_weights = tl.where(weights != 0, True, False)
            weight = tl.load(
                weights.to(tl.pointer_type(SUMS)) + position, found & has_weights, other=1
            )
            _add(target, rows, weight, found, width)
    else:
        group = stride.to(tl.int64) * SPAN
        if begins | (carries & (span % group == 0)):
            other = (span // stride + line) * stride
            possible = (other // group == span // group) & (other * SPAN < length)
            same = possible & (tl.load(ids + other * SPAN, possible, other=0) == own)
            terms = sums + tl.where(line == 0, 2 * span + is_last, 2 * other) * width
            _add(target, terms, tl.full((SPAN, 1), 1, SUMS), same | (line == 0), width)


@triton.jit
def _add(target, rows, weights, found, width):
    start = 0
    while start < width:
        column = start + tl.arange(0, _COLUMNS)[None, :]
        terms = widened(tl.load(rows + column, found & (column < width), other=0)) * weights
        total = tl.sum(terms, 0)[None, :]
        tl.debug_barrier()  # the target may be a term, which other threads read
        tl.store(target + column, total, column < width)
        start += _COLUMNS
