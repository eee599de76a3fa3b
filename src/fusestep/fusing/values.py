"""The values that a record is made of, and the work that stores some of them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.backends.launcher import Matrix
from fusestep.fusing.operations import Operation
from fusestep.fusing.programs import Operand, Signature
from fusestep.fusing.reductions import Reduction
from fusestep.fusing.running import Work
from fusestep.language.graph import BOOL, Extent

_times = itertools.count()


class Value:
    """What an operation gives for earlier values and numbers, or with none what memory holds."""

    __slots__ = ("arguments", "extent", "memory", "operation", "time")
    memory: Tensor  # flat
    extent: Extent

    def __init__(self, operation: Operation | None, arguments: Sequence[Any]) -> None:
        self.operation, self.arguments, self.time = operation, arguments, next(_times)

    @classmethod
    def held_in(cls, memory: Tensor, extent: Extent = Extent.ELEMENT) -> Value:
        value = cls(None, ())
        value.memory, value.extent = memory, extent
        return value


def work_for(
    stores: Sequence[tuple[Value, Value]], matrix: Matrix, reduction: Reduction | None = None
) -> Work:
    """Each store is a value that is held in memory, and the one that replaces it."""
    places = {x: i for i, x in enumerate(_needed_for([value for _, value in stores]))}
    held = [x for x in (*places, *(target for target, _ in stores)) if x.operation is None]
    operands = {x: i for i, x in enumerate(dict.fromkeys(held))}
    instructions: list[Any] = []
    numbers: list[Any] = []
    for value in places:
        own = [places[x] if type(x) is Value else None for x in value.arguments]
        numbers += [x for x in value.arguments if x is not None and type(x) is not Value]
        instructions.append((value.operation, *own) if value.operation else operands[value])
    signature = Signature(
        tuple([Operand(x.memory.dtype, x.extent) for x in operands]),
        tuple(instructions),
        tuple([(operands[target], places[value]) for target, value in stores]),
        reduction,
    )
    return Work(signature, [_for_kernels(x.memory) for x in operands], numbers, matrix)


def _needed_for(waiting: list[Value]) -> list[Value]:
    """In the order in which the step made them."""
    needed = set()
    while waiting:
        if (value := waiting.pop()) not in needed:
            needed.add(value)
            waiting += [x for x in value.arguments if type(x) is Value]
    return sorted(needed, key=operator.attrgetter("time"))


def _for_kernels(memory: Tensor) -> Tensor:
    if memory.is_inference():  # which could be written only in that mode
        place = memory.untyped_storage(), int(memory.storage_offset()), memory.shape
        memory = torch.empty(0, dtype=memory.dtype, device=memory.device).set_(*place, (1,))
    return memory.view(torch.int8) if memory.dtype == BOOL else memory
