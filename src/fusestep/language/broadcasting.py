"""Broadcasts values of unlike shapes as PyTorch does, so that one kernel can walk them all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from torch import Tensor

from fusestep.language.graph import Extent
from fusestep.language.shapes import matrix_of, own_shape, shape_of
from fusestep.language.stacking import copied, reduced_to, sides_for
from fusestep.language.symbolic import Symbolic, Temporary, call, lift
from fusestep.language.trace import current_trace


@dataclass(frozen=True)
class Expansion:
    """Broadcasts to a shape, lays that out as a matrix, and repeats it to fill the sides."""

    shape: tuple[int, ...]
    matrix: tuple[int, int]
    sides: tuple[int, int]
    name = "copy"

    def __call__(self, stack: Tensor) -> Tensor:
        stack = stack if stack.dim() > len(self.shape) else stack[:, None]
        laid_out = stack.expand(-1, *self.shape).reshape(len(stack), *self.matrix)
        return laid_out.expand(-1, *self.sides)


def lined_up(operands: list[Symbolic]) -> list[Symbolic]:
    tensors = [x for x in operands if x.extent > Extent.TENSOR]
    if all(x.lines_up_with(y) for x in tensors for y in tensors):
        return operands
    shape = _common_shape(tensors)
    whole = (x for x in tensors if x.extent == Extent.ELEMENT and own_shape(x) == shape)
    like = next(whole, None)
    if like is None:
        like = Symbolic(tensors[0].node, Extent.ELEMENT, sides=sides_for(shape), rank=len(shape))
    return [fitted(x, like) for x in operands]


def common_rank(operands: Sequence[Symbolic]) -> int | None:
    """Of a result, for operands that are lined up. One like a convolution's weight stays so."""
    tensors = [x for x in operands if x.extent > Extent.TENSOR]
    rank = next((x.rank for x in tensors if x.rank), None)
    is_like_p = any(x.rank is None and x.extent == Extent.ELEMENT for x in tensors)
    return None if rank and is_like_p and current_trace().ndim > 2 else rank


def fitted(x: Symbolic, like: Symbolic) -> Symbolic:
    """The same values, as a kernel over the other's places can take them."""
    if x.fits_into(like):
        return x
    trace, shape, own = current_trace(), own_shape(like), matrix_of(x)
    if own == (1, 1) and not trace.stack_dims:
        return lift(call("amax", x).to(x.dtype))
    if _common_shape([x, like]) != shape:
        raise TypeError(
            f"the shape {shape_of(x)} does not fit into {shape_of(like)}: reduce it first, and "
            "keep its dimensions with keepdim=True"
        )
    if x.own_rank == 1:  # which is a row beside a matrix, wherever it lies
        is_in_place = own[0] == 1 if like.own_rank == 2 else own == matrix_of(like)
    else:
        is_in_place = True
    if not (is_in_place and x.sides == like.sides):
        copy = Expansion(shape, matrix_of(like), like.sides or trace.sides)
        x = Temporary(copied(copy, x, like.sides), Extent.ELEMENT, x.dtype, sides=like.sides)
    x = reduced_to(x, like.extent)
    return Temporary(x.node, x.extent, x.dtype, sides=like.sides, rank=like.rank)


def _common_shape(tensors: Sequence[Symbolic]) -> tuple[int, ...]:
    shapes = list(map(own_shape, tensors))
    if current_trace().stack_dims and len(set(map(len, shapes))) > 1:
        raise TypeError(
            "in a stack, PyTorch would not line a vector up with its own matrix: write "
            "x[..., None] or x[..., None, :]"
        )
    sizes = [set(x) - {1} for x in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(x) > 1 for x in sizes):
        listed = " and ".join(dict.fromkeys(str(shape_of(x)) for x in tensors))
        raise TypeError(f"the shapes {listed} do not match; a reduction may need keepdim=True")
    return tuple(map(math.prod, reversed(sizes)))
