"""Which kernels each parameter runs. A plan holds no tensor of the user's, and never changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fusestep.backends.launcher import Launcher, Matrix
from fusestep.backends.transfer import on_device
from fusestep.compiler.compiled import CompiledRule
from fusestep.language.graph import Buffer, Extent, Fact
from fusestep.language.shapes import Axes
from fusestep.parameters.layout import Layout
from fusestep.parameters.memory import Form
from fusestep.runtime.guard import Expectations

Indices = NDArray[np.int64]
Ordinals = range | tuple[int, ...]  # they rise


class BucketKey(NamedTuple):
    """What the members of a bucket have in common, so that they can share each launch."""

    compiled: CompiledRule
    part: int
    device: torch.device
    launcher_class: type[Launcher]  # the back end, such as CpuLauncher
    is_sharded: bool
    process_groups: tuple[tuple[Axes, Any], ...]  # each with the axis that it splits
    is_placeholder: bool


@dataclass(frozen=True, eq=False)
class Assignment:
    """How one parameter is stepped. Equal parameters of a group share one."""

    key: BucketKey
    group: int
    layout: Layout
    matrix: Matrix
    forms: tuple[Form, ...]  # of the operands: the parameter, its states and a dense gradient
    grad: Form
    copies: tuple[tuple[int, Form], ...]  # operands that kernels can take only in this other form


class Bucket:
    def __init__(self, key: BucketKey, members: Mapping[int, Assignment]) -> None:
        compiled, assignments = key.compiled, list(members.values())
        self.key, self.program, self.assignments = key, compiled.program, assignments
        self.ordinals = list(members)
        self.operands: list[Buffer] = [compiled.param.buffer, *compiled.state_buffers]
        self.operands += [compiled.grad] * (
            compiled.takes_gradient and not self.program.walk.is_sparse
        )
        distinct = {x: i for i, x in enumerate(dict.fromkeys(assignments))}
        which = np.fromiter(map(distinct.get, assignments), np.int64)
        self.expected = Expectations([x.forms for x in distinct], which)
        self.spans = self.expected.spans * [[x.extent != Extent.SHARED] for x in self.operands]
        self.groups = np.array([x.group for x in distinct])[which]
        self.matrices = np.array([x.matrix for x in distinct], np.int64)[which]
        self.has_folds = any(x.fold for stage in self.program.stages for x in stage.stores)
        self.has_copies = any(x.copies for x in distinct)
        facts = np.array([x.layout.facts for x in distinct], np.float64)[which]
        facts[:, Fact.ORDINAL] = self.ordinals
        self.facts = on_device(facts, key.device)


class Plan:
    """Covers the parameters that have had a gradient. A run takes any subset of them."""

    def __init__(self, assignments: Mapping[int, Assignment]) -> None:
        self.assignments = assignments
        members: dict[BucketKey, dict[int, Assignment]] = defaultdict(dict)
        for ordinal in sorted(assignments):
            members[assignments[ordinal].key][ordinal] = assignments[ordinal]
        self.buckets = [Bucket(key, its) for key, its in members.items()]
        # For each ordinal from the first on: its bucket, and its row there.
        self._first = min(assignments, default=0)
        self._places = np.zeros((2, max(assignments, default=0) - self._first + 1), np.int64)
        for index, bucket in enumerate(self.buckets):
            ordinals = np.array(bucket.ordinals) - self._first
            self._places[0, ordinals], self._places[1, ordinals] = index, np.arange(len(ordinals))

    def covers(self, ordinals: Ordinals) -> bool:
        return all(map(self.assignments.__contains__, ordinals))

    def subsets(self, ordinals: Indices) -> list[tuple[Bucket, Indices, Indices]]:
        """Each bucket with its members among these: their positions here, and their rows there.

        Buckets come in the order of their first members, so totals add alike in any plan.
        """
        buckets, rows = self._places.take(ordinals - self._first, 1)
        used = np.flatnonzero(np.bincount(buckets)).tolist()
        positions = sorted(((np.flatnonzero(buckets == i), i) for i in used), key=lambda x: x[0][0])
        return [(self.buckets[i], its, rows[its]) for its, i in positions]

    def including(self, assignments: Mapping[int, Assignment]) -> Plan:
        if all(self.assignments.get(ordinal) is x for ordinal, x in assignments.items()):
            return self
        return Plan({**self.assignments, **assignments})
