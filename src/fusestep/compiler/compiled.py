"""What a compiled rule depends on, and what it consists of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from fusestep.compiler.modes import AVERAGE
from fusestep.compiler.program import Program, Store
from fusestep.compiler.storage import StorageFormat
from fusestep.language.branches import Answers
from fusestep.language.graph import (
    F32,
    F64,
    Buffer,
    Role,
)
from fusestep.language.states import State

CPU = torch.device("cpu")
_ON_REQUEST = ("ndim", "shape", "device", "unit_matrices", "has_gaps", "count")


@dataclass(frozen=True)
class CacheKey:
    """All that a program depends on beside its group's settings. Dtypes are real ones."""

    param_dtype: torch.dtype = F32
    grad_dtype: torch.dtype = F32
    is_complex: bool = False
    sparse: bool = False
    masked: bool = False  # the sparse gradient is a dense one under `rows=`
    compact_dtype: torch.dtype = torch.int8  # what state_dtype=int8 comes to for this tensor
    ragged: bool = False  # rows end within a block
    scaled: bool = False  # GradScaler has left its scale to the step
    skippable: bool = False  # the runtime may find a reason to skip that the host cannot see
    checks_finite: bool = False  # some group has skip_nonfinite
    checks_spikes: bool = False  # likewise
    method: str = "update"  # or to_eval, to_train, average or catch_up, which take no gradient
    has_average: bool = False  # from steps before ema_decay became None
    owes_decay: bool = False  # from steps before lazy ceased to be "catch_up"
    # Only a rule that asks for these depends on them.
    ndim: int = 2
    shape: tuple[int, ...] = (0, 0)  # of the whole
    device: torch.device = CPU
    unit_matrices: bool = False  # the last two dimensions are 1 by 1, as in many convolutions
    has_gaps: bool = False  # its shards are not cut along the first dimension alone
    count: int = 1  # what `step` is in this update

    @property
    def unasked(self) -> CacheKey:
        return replace(self, **{name: getattr(CacheKey, name) for name in _ON_REQUEST})

    @property
    def compute_dtype(self) -> torch.dtype:
        return F64 if self.param_dtype == F64 else F32


@dataclass(frozen=True)
class StoredState:
    name: str
    marker: State
    format: StorageFormat
    window: int | None
    is_vector: bool = False  # kernels take it for one column


@dataclass(frozen=True, eq=False)
class CompiledRule:
    """For one branch on the count. All but its program and answers hold for every branch."""

    program: Program
    param: StorageFormat
    grad: Buffer
    states: tuple[StoredState, ...]
    lazy: bool  # for a sparse gradient
    assumptions: Mapping[tuple[int, float], bool]
    stores_for_all: tuple[Store, ...]  # to the states that all tensors share
    stores_for_group: tuple[Store, ...]
    stacked: bool = False  # it sees a stack of matrices over the last two dimensions
    # Rows, blocks, matrices and positions follow a tensor's shape, whatever its strides.
    needs_logical_order: bool = False
    has_matrices: bool = False  # matrix functions, or values of other shapes
    needs_matrix: bool = False
    has_totals: bool = False  # of the rule's own
    reads_positions: bool = False
    reads_shape: bool = False
    is_idle: bool = False  # for an empty tensor that the rule does not fit: only the options run
    draws: bool = False  # random numbers
    limits: frozenset[int] = frozenset()  # that the rule compares sizes with
    answers: Answers = field(default_factory=dict)
    branches: tuple[int, ...] = (1,)  # the first count of each

    def is_taken_at(self, count: int) -> bool:
        return all(question.at(count) == answer for question, answer in self.answers.items())

    @cached_property
    def state_buffers(self) -> list[Buffer]:
        formats = [*(state.format for state in self.states), self.param]
        return [x for format in formats for x in format.buffers if x.role == Role.STATE]

    @cached_property
    def weights(self) -> list[str]:
        """The states that hold a copy or an average of the weights."""
        return [state.name for state in self.states if state.marker.weights]

    @cached_property
    def copies(self) -> list[str]:
        """Those of them that start as a copy, at the tensor's first step."""
        return [name for name in self.weights if name != AVERAGE]
