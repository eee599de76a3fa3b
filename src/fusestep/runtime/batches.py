"""Cuts work into batches that fit a budget of bytes, and so use one scratch memory in turn."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from fusestep.backends import stacks
from fusestep.language.graph import Buffer, Sides
from fusestep.parameters.exchange import Exchange, groups_of
from fusestep.parameters.layout import Layout
from fusestep.parameters.memory import Form
from fusestep.runtime.plan import Bucket, Indices, Task

# Bytes for the copies of one batch, unless one tensor needs more.
COPY_BUDGETS = {"cpu": 1 << 20}
_GPU_COPY_BUDGET = 1 << 26
_ALIGNMENT = 64


def cut(
    order: Iterable[int], sizes: Sequence[int] | Mapping[int, int], budget: int, least: int = 1
) -> list[list[int]]:
    """A batch exceeds the budget only to have its `least` items. Each is sorted."""
    batches, used = [list[int]()], 0
    for i in order:
        if used and sizes[i] and used + sizes[i] > budget and len(batches[-1]) >= least:
            batches.append([])
            used = 0
        batches[-1].append(i)
        used += sizes[i]
    return list(map(sorted, batches))


@dataclass(frozen=True, eq=False)
class Batch:
    """Some parameters of a bucket, which go through each kernel together."""

    bucket: Bucket
    positions: Indices  # among the parameters of the step
    rows: Indices  # in the bucket

    @cached_property
    def tasks(self) -> list[Task]:
        return list(map(self.bucket.tasks.__getitem__, self.rows.tolist()))

    @cached_property
    def layouts(self) -> list[Layout]:
        return [task.layout for task in self.tasks if task.layout]

    @cached_property
    def exchanges(self) -> dict[Sides, Exchange]:
        each = dict.fromkeys(buffer.sides for buffer in self.bucket.program.stacks)
        return {sides: Exchange(self.layouts, sides) for sides in each}

    @cached_property
    def stacks(self) -> dict[Buffer, slice]:
        """The bytes of scratch memory in which matrix functions find and leave each value."""
        places, start = {}, 0
        for buffer in self.bucket.program.stacks:
            size = self.exchanges[buffer.sides].size * buffer.dtype.itemsize
            places[buffer], start = slice(start, start + size), start + _padded(size)
        return places

    @property
    def stack_bytes(self) -> int:
        return max((x.stop for x in self.stacks.values()), default=0)

    @cached_property
    def copy_bytes(self) -> int:
        return sum(map(_copy_bytes, self.tasks)) if self.bucket.has_copies else 0

    def within_budget(self) -> list[Batch]:
        device, count = self.bucket.key.device, len(self.rows)
        if self.bucket.program.stacks:
            # Equal shapes go together. These are whole tensors, so all ranks cut them alike.
            layouts = self.layouts
            each = {x: _whole_bytes(x, self.bucket.program.stacks) for x in set(layouts)}
            sizes = list(map(each.__getitem__, layouts))
            order = sorted(range(count), key=lambda i: (-sizes[i], layouts[i].shape))
            ranks = math.prod(group.size() for _, group in layouts[0].groups)
            owners = math.prod(group.size() for group in groups_of(layouts[0]))
            pieces = cut(order, sizes, stacks.budget_on(device) * ranks, owners)
        elif self.bucket.has_copies:
            budget = COPY_BUDGETS.get(device.type, _GPU_COPY_BUDGET)
            pieces = cut(range(count), list(map(_copy_bytes, self.tasks)), budget)
        else:
            return [self]
        return [Batch(self.bucket, self.positions[x], self.rows[x]) for x in pieces]


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def padded_bytes(form: Form) -> int:
    return _padded(form.nbytes)


def _copy_bytes(task: Task) -> int:
    return sum(padded_bytes(form) for _, form in task.copies)


def _whole_bytes(layout: Layout, buffers: Sequence[Buffer]) -> int:
    return sum(math.prod(layout.with_sides(x.sides).shape) * x.dtype.itemsize for x in buffers)
