"""Products, transposes and views. Values of unlike shapes meet only through a PyTorch call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.language import advice
from fusestep.language.graph import BOOL, Extent, Node, Sides, broadcast, node
from fusestep.language.shapes import AXES, Axes, Shape, matrix_of, shape_of
from fusestep.language.symbolic import WHOLE, Symbolic, Temporary, call, lift, operation
from fusestep.language.trace import current_trace


class Seen(NamedTuple):
    """How a call sees the stack that a pass has written, which has a value for each element."""

    extent: Extent
    is_transposed: bool
    is_vector: bool

    def of(self, stack: Tensor) -> Tensor:
        if self.extent != Extent.ELEMENT:
            lengths = (None if x in AXES[self.extent] else 1 for x in (Axes.ROWS, Axes.COLUMNS))
            stack = stack[(slice(None), *map(slice, lengths))]
        stack = stack.mT if self.is_transposed else stack
        return stack.flatten(1) if self.is_vector else stack


@dataclass(frozen=True)
class Expansion:
    """A call that copies a stack, with its rows or columns repeated to fill these sides."""

    sides: tuple[int, int]
    name = "copy"

    def __call__(self, stack: Tensor) -> Tensor:
        return stack.expand(-1, *self.sides)


@dataclass(frozen=True)
class Product:
    name = "product"

    def __call__(self, left: Tensor, right: Tensor, /, *, out: Tensor | None = None) -> Tensor:
        return torch.bmm(left, right, out=out)


class View(Symbolic):
    """Shares its base's value, so that a write to either reaches both."""

    __slots__ = ("base", "is_transposed")

    def __init__(self, base: Symbolic, rank: int | None, is_transposed: bool = False) -> None:
        self.base, self.is_transposed, self.rank = base, is_transposed, rank
        self.dtype, self.is_number = base.dtype, False
        self.extent = Extent.ELEMENT if is_transposed else base.extent
        self.sides = _sides_for(matrix_of(base)[::-1]) if is_transposed else base.sides

    @property
    def is_mask(self) -> bool:
        return self.base.is_mask

    @property
    def node(self) -> Node:
        return _expanded(self, self.sides).node if self.is_transposed else self.base.node

    @node.setter
    def node(self, value: Node) -> None:
        if self.is_transposed:
            new = Symbolic(value, self.extent, sides=self.sides, rank=2)
            View(self.base, 2).assign(View(new, 2, is_transposed=True))
        else:
            self.base.node = value


def _sides_for(matrix: tuple[int, int]) -> Sides:
    return None if matrix == current_trace().sides else matrix


def matrix_or_vector(x: Symbolic) -> tuple[int, ...]:
    return (math.prod(matrix_of(x)),) if x.rank == 1 else matrix_of(x)


def placed(shape: Sequence[int]) -> dict[str, Any]:
    """The `sides` and `rank` of a matrix or vector of this shape."""
    trace, (rows, columns, *_) = current_trace(), (*shape, 1, 1)
    if len(shape) == 1 and tuple(shape) == trace.ask("shape"):
        return {"sides": None, "rank": None}
    return {"sides": _sides_for((rows, columns)), "rank": len(shape) or 1}


def results_of(
    function: Callable[..., Any], operands: Sequence[Symbolic], shapes: Sequence[Sequence[int]]
) -> list[Symbolic]:
    trace = current_trace()
    trace.count(1)
    called = node("matrix", tuple(map(_argument, operands)), trace.dtype, function, Extent.ELEMENT)
    dtype = next((x.dtype for x in operands if x.dtype.is_floating_point), None)
    has_p = any(x.rank is None for x in operands)
    results = []
    for index, shape in enumerate(shapes):
        place = placed(shape)
        place["rank"] = None if has_p and place == {"sides": None, "rank": 2} else place["rank"]
        value = node("result", (called,), trace.dtype, index, Extent.ELEMENT, place["sides"])
        result = Temporary(value, Extent.ELEMENT, dtype, **place)
        results.append(result if shape else _alone(result))
    return results


def _argument(x: Symbolic) -> Node:
    dtype, is_transposed, is_vector = current_trace().dtype, False, x.rank == 1
    while isinstance(x, View) and not (is_vector and x.is_transposed):
        x, is_transposed = x.base, is_transposed ^ x.is_transposed
    seen = Seen(x.extent, is_transposed, is_vector)
    return node("argument", (x.node.cast(dtype),), dtype, seen, Extent.ELEMENT, x.sides)


def _alone(x: Symbolic) -> Symbolic:
    """The one number that each of its matrices holds."""
    has_stack = bool(current_trace().stack_dims)
    return lift(call("amax", View(x, 2), (-2, -1), keepdim=True) if has_stack else call("amax", x))


def _expanded(x: Symbolic, sides: Sides) -> Symbolic:
    matrix = sides or current_trace().sides
    (result,) = results_of(Expansion(matrix), [x if x.rank != 1 else View(x, 2)], [matrix])
    return (
        Temporary(result.node.cast(BOOL), result.extent, sides=sides, rank=2)
        if x.is_mask
        else result
    )


def _as_matrix(x: Symbolic) -> Symbolic:
    """Beside matrices, a vector is a row."""
    return _unsqueeze(x, -2) if x.rank == 1 else x


def _broadcast_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    columns = [set(sizes) - {1} for sizes in zip(*shapes, strict=True)]
    if any(len(sizes) > 1 for sizes in columns):
        raise TypeError(f"the shapes {' and '.join(map(str, shapes))} do not match")
    return tuple(max(sizes, default=1) for sizes in columns)


def lined_up(operands: list[Symbolic]) -> list[Symbolic]:
    """As PyTorch broadcasts them, so that one kernel can walk them all."""
    tensors = [x for x in operands if x.extent > Extent.TENSOR]
    if all(x.lines_up_with(tensors[0]) for x in tensors):
        return operands
    if all(x.rank == 1 for x in tensors):
        shape = _broadcast_shape(list(map(matrix_or_vector, tensors)))
    else:
        shape = _broadcast_shape([matrix_of(_as_matrix(x)) for x in tensors])
    like = Symbolic(tensors[0].node, Extent.ELEMENT, **placed(shape))
    return [x if x.lines_up_with(like) else _moved(x, like) for x in operands]


def _moved(x: Symbolic, like: Symbolic) -> Symbolic:
    """For a value whose shape can be broadcast to the other's."""
    if matrix_of(x) == (1, 1) and not current_trace().stack_dims:
        return _alone(x).to(x.dtype)  # type: ignore[no-any-return]
    if like.rank == 1 and matrix_of(x)[1] > 1:
        raise TypeError(advice.NO_SHAPES)
    x = View(x, 2) if like.rank == 1 else _as_matrix(x)
    x = x if x.sides == like.sides else _expanded(x, like.sides)
    spare = AXES[x.extent] & ~AXES[like.extent]
    dims = [dim for dim, axis in ((-2, Axes.ROWS), (-1, Axes.COLUMNS)) if axis in spare]
    return View(call("amax", View(x, 2), dims, keepdim=True).to(x.dtype) if dims else x, like.rank)


@operation("expand_as", WHOLE)
def _expand_as(x: Any, other: Any) -> Symbolic:
    x, other = lift(x), lift(other)
    if x.extent > Extent.TENSOR and not x.fits_into(other):
        mine = matrix_or_vector(x) if other.rank == 1 else matrix_of(_as_matrix(x))
        theirs = matrix_or_vector(other)
        if len(mine) != len(theirs) or any(
            a not in (1, b) for a, b in zip(mine, theirs, strict=True)
        ):
            raise TypeError(f"the shape {shape_of(x)} does not fit into {shape_of(other)}")
        x = _moved(x, other)
    extent = broadcast(x.extent, other.extent)
    value = x.node if x.is_mask or extent <= Extent.TENSOR else x.node.cast(current_trace().dtype)
    return Temporary(value, extent, x.dtype, sides=other.sides, rank=other.rank)


def _matrices(name: str, *values: Any) -> list[Symbolic]:
    operands = list(map(lift, values))
    if any(x.extent <= Extent.TENSOR for x in operands):
        raise TypeError(f"{name} takes matrices, and got a number")
    return operands


@operation("matmul mm bmm mv dot", WHOLE)
def _matmul(x: Any, other: Any) -> Symbolic:
    left, right = _matrices("a product", x, other)
    if 1 in (left.rank, right.rank) and current_trace().stack_dims:
        raise TypeError("in a stack, a product takes no vectors: write x[..., None]")
    if left.rank == right.rank == 1 or (_is_vector(left) and _is_vector(right)):
        return lift(call("sum", call("mul", left, right)))
    if left.rank == 1:
        return _matmul(_adjoint(right), left)
    column = _unsqueeze(right, -1) if right.rank == 1 else right
    (rows, inner), (its_inner, columns) = matrix_of(left), matrix_of(column)
    if inner != its_inner:
        raise TypeError(f"{rows} by {inner} cannot be multiplied with {its_inner} by {columns}")
    shape = (rows,) if right.rank == 1 else (rows, columns)
    return results_of(Product(), [left, column], [shape])[0]


def _is_vector(x: Symbolic) -> bool:
    return x.rank == 1 or (x.rank is None and current_trace().ndim == 1)


@operation("adjoint", WHOLE)
def _adjoint(x: Any) -> Symbolic:
    (x,) = _matrices("mT", x)
    if x.rank == 1:
        raise TypeError("a vector has no mT: write x[:, None]")
    return View(x, 2, is_transposed=True)


@operation("transpose swapaxes swapdims", WHOLE)
def _transpose(x: Any, dim0: int, dim1: int) -> Symbolic:
    rank = x.ndim if x.extent == Extent.ELEMENT or x.rank else current_trace().ndim
    has_own_dims = rank == 2 or (rank > 2 and current_trace().stacked)
    if not has_own_dims or {dim0 % rank, dim1 % rank} != {rank - 2, rank - 1}:
        raise TypeError("a rule can only swap the rows and the columns that it sees: write x.mT")
    return _adjoint(x)


operation("t", WHOLE)(lambda x: _transpose(x, 0, -1))


@operation("unsqueeze", WHOLE)
def _unsqueeze(x: Any, dim: int) -> Symbolic:
    """Of a vector."""
    rank = len(current_trace().stack_dims) + 2
    if x.rank != 1 or matrix_of(x)[1] > 1 or dim not in (-2, -1, rank - 2, rank - 1):
        raise TypeError(advice.NO_SHAPES)
    return View(x, 2) if dim in (-1, rank - 1) else View(View(x, 2), 2, is_transposed=True)


@operation("__getitem__", WHOLE)
def _indexed(x: Symbolic, key: Any) -> Symbolic:
    """All of it, with at most one dimension more."""
    keys = key if type(key) is tuple else (key,)
    if not all(
        each is None or each is ... or (type(each) is slice and each == slice(None))
        for each in keys
    ):
        raise TypeError(advice.NO_INDICES)
    if keys.count(None) != 1:
        return x if None not in keys else _unsqueeze(x, 99)
    place = keys.index(None)
    return _unsqueeze(x, place - len(keys) if ... in keys[:place] else place)


@operation("view reshape", WHOLE)
def _view(x: Symbolic, *shape: Any) -> Symbolic:
    """Any that leaves each element in its row and column, or that makes one vector of them all."""
    sizes = shape[0] if len(shape) == 1 and type(shape[0]) in _SEQUENCES else shape
    trace = current_trace()
    if type(sizes) is tuple and len(sizes) == 1 and type(sizes[0]) is int and sizes[0] == -1:
        return _flatten(x)
    wanted = sizes.known() if type(sizes) is Shape else tuple(map(int, sizes))
    others = math.prod(size for size in wanted if size != -1)
    wanted = tuple(math.prod(shape_of(x)) // max(others, 1) if n == -1 else n for n in wanted)
    if x.extent <= Extent.TENSOR and math.prod(wanted) == 1:
        return x
    ranks = [2, *[1] * (not trace.stack_dims)]
    for rank in ranks if x.sides or x.extent != Extent.ELEMENT else [None, *ranks]:
        if x.extent > Extent.TENSOR and shape_of(view := View(x, rank)) == wanted:
            return view
    raise TypeError(advice.NO_SHAPES)


_SEQUENCES = (tuple, list, torch.Size, Shape)


@operation("view_as reshape_as", WHOLE)
def _view_as(x: Symbolic, other: Any) -> Symbolic:
    other = lift(other)
    if (x.extent, x.sides) == (other.extent, other.sides):
        return View(x, other.rank) if x.rank != other.rank else x
    return _view(x, shape_of(other))


@operation("flatten ravel", WHOLE)
def _flatten(x: Symbolic, start_dim: int = 0, end_dim: int = -1) -> Symbolic:
    if x.extent <= Extent.TENSOR or _is_vector(x):
        return x
    if current_trace().stack_dims or end_dim != -1 or start_dim not in (0, 1):
        raise TypeError(advice.NO_SHAPES)
    return View(x, start_dim + 1)
