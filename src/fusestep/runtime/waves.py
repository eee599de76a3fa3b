"""Steps tensors whose rule has a matrix function, a few at a time, in one small scratch memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.backends import stacks
from fusestep.backends.launcher import Call
from fusestep.compiler.program import MatrixStage, Program
from fusestep.language.matrices import MatrixCall
from fusestep.parameters.exchange import Exchange, groups_of
from fusestep.parameters.layout import Layout
from fusestep.parameters.members import Members
from fusestep.runtime.launch import Launch, Operands
from fusestep.runtime.plan import Bucket, Indices


def _waves_of(layouts: Sequence[Layout], program: Program) -> list[list[int]]:
    """Equal shapes go together. It looks at whole tensors, so all ranks make the same waves."""
    first, per_element = layouts[0], _bytes_per_element(program)
    owners = math.prod(group.size() for group in groups_of(first))
    budget = stacks.budget_on(first.device) * math.prod(x.size() for _, x in first.groups)
    sizes = [math.prod(x.shape) * per_element for x in layouts]
    waves, used = [list[int]()], 0
    for i in sorted(range(len(layouts)), key=lambda i: (-sizes[i], layouts[i].shape)):
        if used + sizes[i] > budget and len(waves[-1]) >= owners:
            waves.append([])
            used = 0
        waves[-1].append(i)
        used += sizes[i]
    return list(map(sorted, waves))


def divided(
    bucket: Bucket, positions: Indices, rows: Indices
) -> list[tuple[Bucket, Indices, Indices]]:
    """One of a plan's `subsets`, cut into waves if it needs them."""
    if not bucket.program.matrix_stages:
        return [(bucket, positions, rows)]
    layouts = [bucket.assignments[row].layout for row in rows]
    return [(bucket, positions[x], rows[x]) for x in _waves_of(layouts, bucket.program)]


def bytes_of_each(layouts: Sequence[Layout], program: Program) -> list[int]:
    """The scratch memory that each wave of these tensors takes on this rank."""
    buckets: dict[object, list[Layout]] = {}
    for layout in layouts:
        buckets.setdefault((layout.device, layout.groups), []).append(layout)
    waves = ([its[i] for i in x] for its in buckets.values() for x in _waves_of(its, program))
    return [Exchange(wave).size * _bytes_per_element(program) for wave in waves]


def _bytes_per_element(program: Program) -> int:
    return sum(x.buffer.dtype.itemsize for x in program.matrix_stages)


class Scratch:
    """What the waves of a run use in turn. It exists only during a step."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.bytes = device, 0
        self._kept: dict[str, Tensor] = {}

    def take(self, purpose: str, size: int) -> Tensor:
        if purpose not in self._kept or len(self._kept[purpose]) < size:
            self._kept[purpose] = torch.empty(size, dtype=torch.uint8, device=self.device)
        return self._kept[purpose]

    def release(self) -> None:
        self._kept = {}


class Wave(Launch):
    def __init__(
        self,
        shared: Scratch,
        bucket: Bucket,
        ordinals: Indices,
        positions: Indices,
        rows: Indices,
        *args: Any,
    ) -> None:
        super().__init__(bucket, ordinals, positions, rows, *args)
        self._exchange = Exchange([bucket.assignments[row].layout for row in rows])
        self._groups: list[int] = bucket.groups[rows].tolist()
        self._shared, self._bytes = shared, self._exchange.size * _bytes_per_element(self.program)
        shared.bytes = max(shared.bytes, self._bytes)
        self._address: int | None = None  # of the memory that is attached
        self._memory: dict[MatrixStage, Tensor] = {}
        self._members: Members | None = None

    def load(self, operands: Operands, members: Members, has_moved: bool) -> list[Tensor]:
        stages, memory = self.program.matrix_stages, self._shared.take("stacks", self._shared.bytes)
        each = memory[: self._bytes].view(stages[0].buffer.dtype).tensor_split(len(stages))
        self._memory, self._members = dict(zip(stages, each, strict=True)), members
        if memory.data_ptr() != self._address:
            for stage, its in self._memory.items():
                self.launcher.attach_at(stage.buffer, its, self._exchange.offsets)
            self._address = memory.data_ptr()
        return super().load(operands, members, has_moved)

    def _memory_for_copies(self, size: int) -> Tensor:
        return self._shared.take("copies", size)

    def function_calls(
        self, stage: MatrixStage, updated: Sequence[Launch], skips: Sequence[Tensor]
    ) -> list[Call]:
        """`updated` have written their parameters by then."""
        assert self._members
        return [partial(self._apply, stage, self._members, updated, skips)]

    def _apply(
        self,
        stage: MatrixStage,
        members: Members,
        updated: Sequence[Launch],
        skips: Sequence[Tensor],
    ) -> None:
        memory = self._memory[stage]
        try:
            self._exchange.gather(memory)
            try:
                stacks.apply(self._stacks(stage, members), memory.device)
            except Exception:
                if not any(skips):  # a skipped step gives it zeros, and needs no result
                    raise
            self._exchange.scatter(memory)
        except Exception as error:
            done = [i for launch in updated for i in launch.ordinals.tolist() if i < members.count]
            error.add_note(
                f"This came from the matrix function {stage.call.name}. The step had updated "
                + (members.describe(done) if done else "nothing")
            )
            raise

    def _stacks(self, stage: MatrixStage, members: Members) -> Iterator[tuple[MatrixCall, Tensor]]:
        """Neighbours make one stack if their shapes agree, and the fields that the call takes."""
        calls = {x: stage.call.given(members.settings[x].floats) for x in set(self._groups)}
        runs = groupby(self._exchange.held, lambda x: (x.stack[1:], calls[self._groups[x.member]]))
        for (sides, call), run in runs:
            held = list(run)
            size = sum(math.prod(x.stack) for x in held)
            yield call, self._memory[stage][held[0].start :][:size].view(-1, *sides)

    def release(self) -> None:
        if not self.key.launcher_class.takes_addresses:  # it holds the memory itself
            for stage in self._memory:
                self.launcher.attach_at(stage.buffer, torch.empty(0), np.zeros_like(self.ordinals))
            self._address = None
        self._memory, self._members = {}, None
        self._shared.release()
        super().release()
