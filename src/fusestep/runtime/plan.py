"""Which program each parameter runs. A plan holds no tensor of the user's, and never changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fusestep.backends.launcher import Launcher, Matrix
from fusestep.compiler.program import Program
from fusestep.language.graph import Buffer, Extent, Fact
from fusestep.language.shapes import Axes
from fusestep.parameters.layout import Layout
from fusestep.parameters.memory import Form
from fusestep.runtime.guard import Expectations

Indices = NDArray[np.int64]
Ordinals = range | tuple[int, ...]  # parameters' positions among all of them, which rise


class BucketKey(NamedTuple):
    """What the parameters of a bucket have in common, so that they can share each kernel."""

    program: Program
    operands: tuple[Buffer, ...]  # the tensors that it takes; those that it only reads come last
    launcher_class: type[Launcher]  # the back end, such as CpuLauncher
    device: torch.device
    part: int = 0  # a rule's own totals span the buckets of one part of an optimizer
    is_sharded: bool = False
    process_groups: tuple[tuple[Axes, Any], ...] = ()  # each with the axis that it splits
    is_placeholder: bool = False  # it adds nothing to a total, but it may veto
    is_lazy: bool = False  # rows that a sparse gradient does not name are left alone


@dataclass(frozen=True, eq=False)
class Task:
    """How one parameter is stepped. Equal parameters of a group share one."""

    key: BucketKey
    group: int  # its row of the floats
    matrix: Matrix
    facts: tuple[int, ...]  # in the order of `Fact`
    forms: tuple[Form, ...]  # of the operands
    copies: tuple[tuple[int, Form], ...] = ()  # operands that kernels take only in these forms
    sparse: tuple[Form, int] | None = None  # such a gradient, and the dimensions that name a row
    layout: Layout | None = None  # needed for a DTensor, and for a matrix function


class Bucket:
    """Its arrays have a row for each parameter, so that a schedule can pick any of them quickly."""

    def __init__(self, key: BucketKey, tasks: Mapping[int, Task]) -> None:
        self.key, self.program = key, key.program
        self.ordinals, self.tasks = np.fromiter(tasks, np.int64), list(tasks.values())
        distinct = {x: i for i, x in enumerate(dict.fromkeys(self.tasks))}
        which = np.fromiter(map(distinct.get, self.tasks), np.int64)
        self._forms = [x.forms for x in distinct], which
        self.groups = np.array([x.group for x in distinct])[which]
        self.matrices = np.array([x.matrix for x in distinct], np.int64)[which]
        self.has_copies = any(x.copies for x in distinct)
        self.facts = np.array([x.facts for x in distinct], np.float64)[which]
        self.facts[:, Fact.ORDINAL] = self.ordinals

    @cached_property
    def expected(self) -> Expectations:
        return Expectations(*self._forms)

    @cached_property
    def spans(self) -> Indices:
        """The bytes of each operand that no other may overlap."""
        is_own = [[x.extent != Extent.SHARED] for x in self.key.operands]
        return np.where(is_own, self.expected.spans, 0)


class Plan:
    def __init__(self, tasks: Mapping[int, Task]) -> None:
        self.tasks = tasks
        by_key: dict[BucketKey, dict[int, Task]] = defaultdict(dict)
        for ordinal in sorted(tasks):
            by_key[tasks[ordinal].key][ordinal] = tasks[ordinal]
        self.buckets = [Bucket(key, its) for key, its in by_key.items()]
        # For each ordinal from the first on: its bucket, and its row there.
        self._first = min(tasks, default=0)
        self._places = np.zeros((2, max(tasks, default=0) - self._first + 1), np.int64)
        for index, bucket in enumerate(self.buckets):
            ordinals = bucket.ordinals - self._first
            self._places[0, ordinals], self._places[1, ordinals] = index, np.arange(len(ordinals))

    def covers(self, ordinals: Ordinals) -> bool:
        span = range(self._first, self._first + self._places.shape[1])
        if ordinals and len(self.tasks) == len(span):  # it has no gaps
            return ordinals[0] in span and ordinals[-1] in span
        return all(map(self.tasks.__contains__, ordinals))

    def subsets(self, ordinals: Ordinals) -> list[tuple[Bucket, Indices, Indices]]:
        """Each bucket with its parameters among these: their positions here, and their rows there.

        Buckets come in the order of their first parameters, so totals add alike in any plan.
        """
        places = np.fromiter(ordinals, np.int64, len(ordinals)) - self._first
        buckets, rows = self._places.take(places, 1)
        used = np.flatnonzero(np.bincount(buckets)).tolist()
        positions = sorted(((np.flatnonzero(buckets == i), i) for i in used), key=lambda x: x[0][0])
        return [(self.buckets[i], its, rows[its]) for its, i in positions]

    def including(self, tasks: Mapping[int, Task]) -> Plan:
        if all(self.tasks.get(ordinal) is x for ordinal, x in tasks.items()):
            return self
        return Plan({**self.tasks, **tasks})
