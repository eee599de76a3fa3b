"""Products of matrices and vectors, and the identity."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusestep.language.graph import Extent, const
from fusestep.language.shapes import own_shape
from fusestep.language.stacking import Product, results_of, sides_for
from fusestep.language.symbolic import WHOLE, Symbolic, Temporary, call, lift, operation
from fusestep.language.trace import current_trace


@operation("matmul mm bmm mv", WHOLE)
def _matmul(x: Any, other: Any) -> Any:
    left, right = lift(x), lift(other)
    ranks = left.own_rank, right.own_rank
    if 0 in ranks:
        raise TypeError("a product takes matrices or vectors, and got a number")
    if 1 in ranks and current_trace().stack_dims:
        raise TypeError("in a stack, a product takes no vectors: write x[..., None]")
    if ranks == (1, 1):
        return (left * right).sum()  # type: ignore[operator]
    shapes = own_shape(left), own_shape(right)
    if shapes[0][-1] != shapes[1][0]:
        first, second = (" by ".join(map(str, shape)) for shape in shapes)
        raise TypeError(f"{first} cannot be multiplied with {second}")
    operands = [left, right] if left.own_rank == 2 else [right.mT, left]
    return results_of(Product(), operands, [shapes[0][:-1] + shapes[1][1:]])[0]


def _check_vectors(name: str, *values: Any) -> None:
    if current_trace().stack_dims or any(lift(x).own_rank != 1 for x in values):
        raise TypeError(f"{name} takes two vectors, such as x.flatten()")


@operation("dot vdot", WHOLE)
def _dot(x: Any, tensor: Any) -> Any:
    _check_vectors("dot", x, tensor)
    return x @ tensor


@operation("outer ger", WHOLE)
def _outer(x: Any, vec2: Any) -> Any:
    _check_vectors("outer", x, vec2)
    return x[:, None] @ vec2[None]


@operation("addmm baddbmm", WHOLE)
def _addmm(x: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    kept = call("where", call("eq", beta, 0), 0, x * beta)  # as in PyTorch, which then ignores NaN
    return kept.add(mat1 @ mat2, alpha=alpha)


@dataclass(frozen=True)
class Identity:
    name = "eye"

    def __call__(self, stack: Tensor) -> Tensor:
        return torch.eye(*stack.shape[1:], dtype=stack.dtype, device=stack.device).expand_as(stack)


@operation("eye", WHOLE)
def _eye(n: Any, m: Any = None, *, dtype: Any = None, device: Any = None) -> Symbolic:
    trace, shape = current_trace(), (int(n), int(n if m is None else m))
    if trace.stack_dims:
        raise TypeError('in a stack, write a State(shape=..., start="identity") in place of eye')
    zeros = Temporary(const(0, trace.dtype), Extent.ELEMENT, sides=sides_for(shape), rank=2)
    return lift(results_of(Identity(), [zeros], [shape])[0].to(dtype))
