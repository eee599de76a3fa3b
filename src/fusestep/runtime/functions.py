"""Calls a batch's matrix function, on the ranks that own its matrices."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from torch import Tensor

from fusestep.backends import stacks
from fusestep.language.matrices import MatrixCall
from fusestep.parameters import ranks
from fusestep.runtime.batches import Batch


def call_function(
    batch: Batch,
    call: MatrixCall,
    memory: Tensor,
    floats: Sequence[Sequence[float]],
    skips: Sequence[Tensor],
    waiting: Sequence[Any],
) -> None:
    """Replaces the matrices in `memory` by its results. Its errors reach the `waiting` groups."""
    batch.exchange.gather(memory)
    try:
        stacks.apply(_stacks(batch, call, memory, floats), memory.device)
    except Exception as error:
        # A skipped step gives it zeros, and needs no result.
        ranks.agree(waiting, None if any(skips) else error)
    else:
        ranks.agree(waiting, None)
    batch.exchange.scatter(memory)


def _stacks(
    batch: Batch, call: MatrixCall, memory: Tensor, floats: Sequence[Sequence[float]]
) -> Iterator[tuple[MatrixCall, Tensor]]:
    """Neighbours make one stack if their shapes agree, and the fields that the call takes."""
    calls = {x: call.given(floats[x]) for x in {task.group for task in batch.tasks}}
    runs = groupby(batch.exchange.held, lambda x: (x.stack[1:], calls[batch.tasks[x.member].group]))
    for (sides, its_call), run in runs:
        held = list(run)
        size = sum(math.prod(x.stack) for x in held)
        yield its_call, memory[held[0].start :][:size].view(-1, *sides)
