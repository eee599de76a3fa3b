"""How values reach a PyTorch call, as stacks of matrices or vectors, and how results come back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.language.graph import BOOL, Extent, Node, Sides, node
from fusestep.language.shapes import AXES, Axes
from fusestep.language.symbolic import Symbolic, Temporary, call, lift
from fusestep.language.symmetric import symmetric_product
from fusestep.language.trace import current_trace


class Seen(NamedTuple):
    """How a call sees the stack that a pass has written, which has a value for each element."""

    extent: Extent
    is_transposed: bool = False
    is_vector: bool = False

    def of(self, stack: Tensor) -> Tensor:
        if self.extent != Extent.ELEMENT:
            lengths = (None if x in AXES[self.extent] else 1 for x in (Axes.ROWS, Axes.COLUMNS))
            stack = stack[(slice(None), *map(slice, lengths))]
        stack = stack.mT if self.is_transposed else stack
        return stack.flatten(1) if self.is_vector else stack


@dataclass(frozen=True)
class Product:
    name = "product"

    def __call__(self, left: Tensor, right: Tensor, /, *, out: Tensor | None = None) -> Tensor:
        if right.dim() < 3:
            return torch.bmm(left, right[..., None], out=out)
        is_gram = left.is_cpu and left.is_set_to(right.mT)
        return (symmetric_product if is_gram else torch.bmm)(left, right, out=out)


@dataclass(frozen=True)
class Transpose:
    name = "transpose"

    def __call__(self, stack: Tensor) -> Tensor:
        return stack.mT


def sides_for(shape: Sequence[int]) -> Sides:
    """Of a matrix or vector of this shape. A vector lies in memory as one column."""
    rows, columns, *_ = *shape, 1, 1
    return None if (rows, columns) == current_trace().sides else (rows, columns)


def results_of(
    function: Callable[..., Any], operands: Sequence[Symbolic], shapes: Sequence[Sequence[int]]
) -> list[Symbolic]:
    """The shapes are those of the results for one matrix."""
    trace = current_trace()
    trace.count(1)
    called = node("matrix", tuple(map(_argument, operands)), trace.dtype, function, Extent.ELEMENT)
    dtype = next((x.dtype for x in operands if x.dtype.is_floating_point), None)
    has_p = any(x.rank is None for x in operands) and trace.ndim >= 2
    results = []
    for index, shape in enumerate(shapes):
        sides = sides_for(shape)
        rank = None if has_p and len(shape) == 2 and not sides else max(len(shape), 1)
        value = node("result", (called,), trace.dtype, index, Extent.ELEMENT, sides)
        result = Temporary(value, Extent.ELEMENT, dtype, sides=sides, rank=rank)
        results.append(result if shape else reduced_to(result, Extent.MATRIX))
    return results


def copied(copy: Callable[[Tensor], Tensor], x: Symbolic, sides: Sides) -> Node:
    """The value of a call that only moves elements, so that a mask stays one."""
    (result,) = results_of(copy, [x], [sides or current_trace().sides])
    return result.node.cast(BOOL) if x.is_mask else result.node


def reduced_to(x: Symbolic, extent: Extent) -> Symbolic:
    """For a value that is alike along the axes that this extent lacks."""
    spare = AXES[x.extent] & ~AXES[extent]
    dims = [dim for dim, axis in ((-2, Axes.ROWS), (-1, Axes.COLUMNS)) if axis in spare]
    matrix = Temporary(x.node, x.extent, x.dtype, sides=x.sides, rank=2)
    return lift(call("amax", matrix, dims, keepdim=True).to(x.dtype)) if dims else matrix


def _argument(x: Symbolic) -> Node:
    dtype, value, seen = current_trace().dtype, x.node, Seen(x.extent, is_vector=x.own_rank == 1)
    if value.op == "result" and value.args[0].attr == Transpose():  # which then needs no copy
        (inner,) = value.args[0].args
        seen = Seen(inner.attr.extent, not inner.attr.is_transposed, seen.is_vector)
        return node("argument", inner.args, dtype, seen, Extent.ELEMENT, inner.sides)
    return node("argument", (value.cast(dtype),), dtype, seen, Extent.ELEMENT, x.sides)
