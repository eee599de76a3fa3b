"""Which kernels each parameter runs. A plan holds no tensor of the user's, and never changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fusestep.backends.choice import BackendName
from fusestep.backends.launcher import Launcher, Matrix
from fusestep.backends.transfer import on_device
from fusestep.compiler.compilation import CompiledRule
from fusestep.compiler.settings import Settings
from fusestep.language.graph import Buffer, Extent, Fact
from fusestep.language.shapes import Axes
from fusestep.runtime.guard import Expectations
from fusestep.runtime.layout import Layout
from fusestep.runtime.memory import Form

Indices = NDArray[np.int64]


class Conditions(NamedTuple):
    """What a plan depends on, beside its tensors."""

    backend: BackendName
    group_ends: list[int]
    structures: list[Any]  # of each group's settings
    scaled: bool
    has_skip_flags: bool  # from GradScaler, or from ids that the host cannot check


class BucketKey(NamedTuple):
    """What the members of a bucket have in common, so that they can share each launch."""

    compiled: CompiledRule
    part: int
    device: torch.device
    launcher: type[Launcher]
    is_sharded: bool
    groups: tuple[tuple[Axes, Any], ...]  # each process group, with the axis that it splits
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
        self.operands += [] if self.program.walk.is_sparse else [compiled.grad]
        self.expected = Expectations([x.forms for x in assignments])
        self.spans = self.expected.spans * [[x.extent != Extent.SHARED] for x in self.operands]
        self.groups = np.array([x.group for x in assignments])
        self.matrices = np.array([x.matrix for x in assignments], np.int64)
        self.has_folds = any(x.fold for stage in self.program.stages for x in stage.stores)
        self.has_copies = any(x.copies for x in assignments)
        facts = np.array([x.layout.facts for x in assignments], np.float64)
        facts[:, Fact.ORDINAL] = self.ordinals
        self.facts = on_device(facts, key.device)


class Plan:
    """Covers the parameters that have had a gradient. A run takes any subset of them."""

    def __init__(
        self, conditions: Conditions, assignments: Mapping[int, Assignment], size: int
    ) -> None:
        self.conditions, self.assignments = conditions, assignments
        members: dict[BucketKey, dict[int, Assignment]] = defaultdict(dict)
        for ordinal, assignment in sorted(assignments.items()):
            members[assignment.key][ordinal] = assignment
        self.buckets = [Bucket(key, its) for key, its in members.items()]
        self._places = np.full((2, size), -1)  # for each ordinal, its bucket and its row there
        for index, its in enumerate(members.values()):
            self._places[:, list(its)] = [[index] * len(its), range(len(its))]
        distinct = {id(x): x for x in assignments.values()}.values()
        uses = {(x.group, rule) for x in distinct for rule in (x.key.compiled, x.layout.compiled)}
        self._branches = {
            (group, *question, answer)
            for group, compiled in uses
            for question, answer in compiled.guards.items()
        }

    def holds(self, conditions: Conditions, settings: Sequence[Settings]) -> bool:
        """Whether the groups have changed in nothing but floats, and no `if` would notice."""
        return conditions == self.conditions and all(
            (settings[group].known(slot) == constant) == answer
            for group, slot, constant, answer in self._branches
        )

    def covers(self, ordinals: list[int]) -> bool:
        return all(map(self.assignments.__contains__, ordinals))

    def subsets(self, ordinals: Indices) -> list[tuple[Bucket, Indices, Indices]]:
        """Each bucket with its members among these: their positions here, and their rows there.

        Buckets come in the order of their first members, so totals add alike in any plan.
        """
        buckets, rows = self._places.take(ordinals, 1)
        used = np.flatnonzero(np.bincount(buckets)).tolist()
        positions = sorted(((np.flatnonzero(buckets == i), i) for i in used), key=lambda x: x[0][0])
        return [(self.buckets[i], its, rows[its]) for its, i in positions]

    def including(self, assignments: Mapping[int, Assignment]) -> Plan:
        if all(self.assignments.get(ordinal) is x for ordinal, x in assignments.items()):
            return self
        return Plan(self.conditions, {**self.assignments, **assignments}, self._places.shape[1])
