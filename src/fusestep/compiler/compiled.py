"""What a compiled rule depends on, and what it consists of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from fusestep.compiler.modes import AVERAGE
from fusestep.compiler.program import Program, Store, Walk
from fusestep.compiler.storage import Format
from fusestep.language.graph import (
    F32,
    F64,
    Buffer,
    Extent,
    Role,
)
from fusestep.language.positions import INDEX
from fusestep.language.states import State

CPU = torch.device("cpu")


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
    method: str = "update"  # or to_eval, to_train or average, which take no gradient
    has_average: bool = False  # from steps before ema_decay became None
    # Only a rule that asks for these depends on them.
    ndim: int = 2
    device: torch.device = CPU
    unit_matrices: bool = False  # the last two dimensions are 1 by 1, as in many convolutions

    @property
    def compute_dtype(self) -> torch.dtype:
        return F64 if self.param_dtype == F64 else F32


@dataclass(frozen=True)
class StoredState:
    name: str
    marker: State
    format: Format
    window: int | None


@dataclass(frozen=True, eq=False)
class CompiledRule:
    program: Program
    param: Format
    grad: Buffer
    states: tuple[StoredState, ...]
    lazy: bool
    guards: Mapping[tuple[int, float], bool]
    shared_stores: tuple[Store, ...]
    stacked: bool = False  # it sees a stack of matrices over the last two dimensions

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

    @cached_property
    def reads_positions(self) -> bool:
        return any(INDEX in stage.nodes for stage in self.program.stages)

    @cached_property
    def needs_logical_order(self) -> bool:
        """Rows, blocks, matrices and positions follow a tensor's shape, whatever its strides."""
        has_blocks = any(buffer.extent == Extent.BLOCK for buffer in self.state_buffers)
        has_rows = any(state.marker.per in ("row", "column") for state in self.states)
        has_matrices = bool(self.program.matrix_stages)
        is_flat = self.program.walk == Walk.FLAT and not self.reads_positions
        return has_blocks or has_rows or has_matrices or not is_flat
