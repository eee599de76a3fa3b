"""Turns recorded values into a program. Records that differ only in numbers and sizes share one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.compiler import rounding
from fusestep.compiler.program import Program, Store
from fusestep.compiler.settings import FIRST_FIELD
from fusestep.compiler.stages import split
from fusestep.compiler.storage import Plain
from fusestep.fusing.operations import Fixed, Operation, Scalar
from fusestep.fusing.reductions import Reduction
from fusestep.language.graph import BOOL, F32, F64, I32, INPUTS, Buffer, Extent, Node, Role, load
from fusestep.language.symbolic import Symbolic
from fusestep.language.trace import Trace, tracing


class Operand(NamedTuple):
    dtype: torch.dtype
    extent: Extent = Extent.ELEMENT


class Signature(NamedTuple):
    """Recorded work without its tensors and numbers.

    Each instruction makes a value: an operand's number loads that, and an operation applies to
    earlier values. In place of a value, None is the next of the numbers.
    """

    operands: tuple[Operand, ...]
    instructions: tuple[int | tuple[Any, ...], ...]
    stores: tuple[tuple[int, int], ...]  # an operand, and its new value
    reduction: Reduction | None = None  # of the one value that is stored


class Compiled(NamedTuple):
    program: Program
    buffers: tuple[Buffer, ...]  # in the order of the operands
    names: tuple[str, ...]


def compiled(signature: Signature) -> Compiled:
    written = dict(signature.stores)
    buffers = tuple(
        Buffer(
            Role.STATE if i in written else Role.GRAD,
            f"tensor {i}",
            extent,
            torch.int8 if dtype == BOOL else dtype,
        )
        for i, (dtype, extent) in enumerate(signature.operands)
    )
    trace, slots = Trace(F32, {}, (), {"ndim": 2}), iter(range(FIRST_FIELD, 1 << 30))
    values: list[Symbolic] = []

    def argument(kind: Any, place: int | None) -> Any:
        if isinstance(kind, Fixed):
            return kind.value
        value = (
            Symbolic(load(INPUTS, next(slots)), Extent.SHARED) if place is None else values[place]
        )
        is_flag = isinstance(kind, Scalar) and kind.dtype == BOOL  # which has come as a float
        return Symbolic(value.node.cast(BOOL), value.extent) if is_flag else value

    with tracing(trace, "fuse"):
        for instruction in signature.instructions:
            if isinstance(instruction, int):
                values.append(_loaded(buffers[instruction], signature.operands[instruction].dtype))
            else:
                operation, *places = instruction
                values.append(operation.traced(trace, list(map(argument, operation.kinds, places))))
        stores = []
        for operand, place in signature.stores:
            value = values[place]
            if signature.reduction:
                trace.dtype = F64
                value = signature.reduction.traced(value)
            stores.append(Store(buffers[operand], _stored(value.node, buffers[operand].dtype)))
        program = split(stores, {}, None)
    return Compiled(
        replace(program, walk=program.dense_walk()), buffers, tuple(x.name for x in buffers)
    )


def _loaded(buffer: Buffer, dtype: torch.dtype) -> Symbolic:
    value = Plain(buffer).load().cast(BOOL) if dtype == BOOL else Plain(buffer).load()
    is_scalar = buffer.extent == Extent.TENSOR
    return Symbolic(value, Extent.TENSOR if is_scalar else Extent.ELEMENT, dtype)


def _stored(value: Node, dtype: torch.dtype) -> Node:
    """It is rounded already."""
    if dtype == torch.bfloat16:
        return rounding.top_half(value.bits())
    return value.cast({torch.int8: I32, torch.float16: F32}.get(dtype, dtype))


def replay(
    signature: Signature, tensors: Sequence[Tensor], numbers: Sequence[Any], rows: int
) -> None:
    """The same work in PyTorch's own operations, where compiling it is not worthwhile."""
    views = {Extent.ELEMENT: (rows, -1), Extent.ROW: (-1, 1), Extent.COLUMN: (1, -1)}
    pairs = zip(tensors, signature.operands, strict=True)
    operands = [x.view(dtype).view(views.get(extent, ())) for x, (dtype, extent) in pairs]
    values, left = dict[int, Tensor](), iter(numbers)

    def argument(kind: Any, place: int | None) -> Any:
        if isinstance(kind, Fixed):
            return kind.value
        value = next(left) if place is None else values[place]
        if not isinstance(kind, Scalar):
            return value
        device = operands[0].device if kind.ndim else None
        return torch.as_tensor(value, dtype=kind.dtype, device=device).view([1] * kind.ndim)

    last_use = {
        x: i for i, its in enumerate(signature.instructions) if type(its) is tuple for x in its[1:]
    }
    last_use |= {place: -1 for _, place in signature.stores}
    for i, instruction in enumerate(signature.instructions):
        if isinstance(instruction, int):
            values[i] = operands[instruction]
            continue
        operation: Operation = instruction[0]
        result = operation.eagerly(list(map(argument, operation.kinds, instruction[1:])))
        values[i] = torch.atleast_2d(result).to(operands[0].device)
        for place in {x for x in instruction[1:] if x is not None and last_use[x] == i}:
            del values[place]
    loaded = {x.data_ptr() for x in operands}
    results = [values[i] for _, i in signature.stores]
    results = [x.clone() if x.data_ptr() in loaded else x for x in results]
    for (operand, _), result in zip(signature.stores, results, strict=True):
        operands[operand].copy_(result)
