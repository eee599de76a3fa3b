"""Calls a batch's matrix functions, on the ranks that own its matrices."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from torch import Tensor

from fusestep.backends import stacks
from fusestep.compiler.program import MatrixStage
from fusestep.language.graph import Buffer
from fusestep.parameters import ranks
from fusestep.runtime.batches import Batch
from fusestep.runtime.inputs import Floats


class Functions:
    """One stage of a batch, in its scratch memory."""

    def __init__(self, batch: Batch, stage: MatrixStage, memory: Mapping[Buffer, Tensor]) -> None:
        self._batch, self.stage, self._memory = batch, stage, memory
        self._groups = [task.group for task in batch.tasks]
        self._given: object = None
        self._stacks: list[tuple[int, stacks.Stacks]] = []  # each with the group of its fields

    def __call__(
        self, floats: Sequence[Floats], skips: Sequence[Tensor], waiting: Sequence[Any]
    ) -> None:
        """Its errors reach the `waiting` groups."""
        exchanges, memory = self._batch.exchanges, self._memory
        for buffer in self.stage.reads:
            exchanges[buffer.sides].gather(memory[buffer])
        try:
            given = {i: stacks.calls_of(self.stage, floats[i].floats) for i in {*self._groups}}
            if given != self._given:
                self._given, self._stacks = given, self._stacked(given)
            stacks.apply(self.stage, [(given[i], its) for i, its in self._stacks])
        except Exception as error:
            # A skipped step gives them zeros, and needs no result.
            ranks.agree(waiting, None if any(skips) else error)
        else:
            ranks.agree(waiting, None)
        for buffer in self.stage.writes:
            exchanges[buffer.sides].scatter(memory[buffer])

    def _stacked(self, given: Mapping[int, Any]) -> list[tuple[int, stacks.Stacks]]:
        """Neighbours make one stack if their shapes agree, and the fields that the calls take."""
        buffers, found = self.stage.buffers, list[tuple[int, stacks.Stacks]]()
        held = [self._batch.exchanges[buffer.sides].held for buffer in buffers]

        def kind(each: Any) -> Any:
            sides = [x.stack[1:] for x in each]
            alone = len(buffers) > 1 and not stacks.keep_alignment(sides) and each[0].member + 1
            return sides, given[self._groups[each[0].member]], alone

        for _, members in groupby(zip(*held, strict=True), kind):
            first, *others = members
            count, views = sum(each[0].stack[0] for each in (first, *others)), {}
            for buffer, its in zip(buffers, first, strict=True):
                shape = count, *its.stack[1:]
                views[buffer] = self._memory[buffer][its.start :][: math.prod(shape)].view(shape)
            if any(views[buffer].numel() for buffer in self.stage.writes):
                found.append((self._groups[first[0].member], views))
        return found
