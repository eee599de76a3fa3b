"""How a rule sees a tensor's dimensions: as rows and columns of one matrix, or of a stack.

Unless its class says `matrix_view = "stack"`, the first dimension numbers the rows, and all others
together the columns. In a stack, the last two dimensions do, and the others number the matrices.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from enum import Flag, auto
from typing import Any

import torch

from fusestep.language import advice
from fusestep.language.graph import I64, Extent, Fact, Node, Sides, const, fact
from fusestep.language.quoting import quoted
from fusestep.language.symbolic import WHOLE, Symbolic, Window, call, operation
from fusestep.language.trace import current_trace


class Axes(Flag):
    """The directions in which a value varies."""

    MATRICES = auto()
    ROWS = auto()
    COLUMNS = auto()


AXES = {
    Extent.SHARED: Axes(0),
    Extent.TENSOR: Axes(0),
    Extent.MATRIX: Axes.MATRICES,
    Extent.ROW: Axes.MATRICES | Axes.ROWS,
    Extent.COLUMN: Axes.MATRICES | Axes.COLUMNS,
    Extent.ELEMENT: ~Axes(0),
}
_EXTENTS = {axes: extent for extent, axes in AXES.items()}
_LENGTHS = {Axes.MATRICES: Fact.MATRICES, Axes.ROWS: Fact.HEIGHT, Axes.COLUMNS: Fact.WIDTH}


def axes_of_dims(ndim: int, stacked: bool) -> list[Axes]:
    """The axis that each dimension of a tensor belongs to."""
    if not stacked:
        return [Axes.ROWS, *[Axes.COLUMNS] * ndim][:ndim]
    return [*[Axes.MATRICES] * ndim, Axes.ROWS, Axes.COLUMNS][2:]


def count(axes: Axes, sides: Sides) -> Node:
    """The number of places along these axes."""
    if axes == AXES[Extent.ELEMENT]:
        return fact(Fact.NUMEL, sides)
    product = const(1)
    for axis in axes:
        product *= fact(_LENGTHS[axis], sides)
    return product


def matrix_of(x: Symbolic) -> tuple[int, int]:
    """The numbers of rows and columns that it has of its own."""
    (rows, columns), axes = x.sides or current_trace().sides, AXES[x.extent]
    return rows if Axes.ROWS in axes else 1, columns if Axes.COLUMNS in axes else 1


def own_shape(x: Symbolic) -> tuple[int, ...]:
    """As a number, a vector or a matrix."""
    return [(), (math.prod(matrix_of(x)),), matrix_of(x)][x.own_rank]


def shape_of(x: Symbolic) -> tuple[int, ...]:
    trace = current_trace()
    if x.extent <= Extent.TENSOR:
        return ()
    if x.rank is None and x.extent == Extent.ELEMENT:
        return tuple(trace.ask("shape"))
    return *trace.stack_dims, *own_shape(x)


def reduced(x: Symbolic, dims: list[Any]) -> Extent:
    """What is left of a value after a reduction over these dimensions."""
    axes, trace = AXES[x.extent], current_trace()
    for dim in dims:
        axes &= ~_axis(dim, x.rank)
    is_one_matrix = not trace.stacked or (x.rank and not trace.stack_dims)
    return Extent.TENSOR if axes == Axes.MATRICES and is_one_matrix else _EXTENTS[axes]


def _axis(dim: Any, rank: int | None) -> Axes:
    trace = current_trace()
    if type(dim) is not int:
        raise TypeError(f"a dim must be an integer, got {quoted(dim)}")
    if trace.stacked or rank:
        axis = Axes.COLUMNS if dim == -1 and not rank else _real_axis(dim, rank)
        if axis == Axes.MATRICES:
            raise ValueError(f"dim={dim} numbers the matrices of a stack: use dim=-1 or dim=-2")
        return axis
    if dim not in (0, 1, -1) and not (dim == -2 and trace.ndim == 2):
        raise ValueError(
            "a reduction covers the whole tensor (no dim), each row (dim=1, keepdim=True) or each "
            f"column (dim=0). For PyTorch's dim=-1 and dim=-2, give the class `{advice.STACK}`"
        )
    if dim == -1 and trace.ndim > 2:
        raise ValueError(
            f"on a tensor of rank {trace.ndim}, this rule sees all dimensions but the first as "
            "one, so dim=-1 would not be PyTorch's. Write dim=1 to reduce them all, or give the "
            f"class `{advice.STACK}` to reduce only the last"
        )
    return Axes.ROWS if dim in (0, -2) else Axes.COLUMNS


def _real_axis(dim: int, rank: int | None = None) -> Axes:
    trace = current_trace()
    own = [Axes.ROWS | Axes.COLUMNS] if rank == 1 else [Axes.ROWS, Axes.COLUMNS]
    axes = axes_of_dims(trace.ndim, trace.stacked)
    axes = [Axes.MATRICES] * len(trace.stack_dims) + own if rank else axes
    if not -len(axes) <= dim < len(axes):
        raise ValueError(f"a tensor of rank {len(axes)} has no dimension {dim}: test p.ndim first")
    return axes[dim]


class Shape:
    """Like a `torch.Size`, whose members are inputs of the kernels until Python needs them."""

    def __init__(self, tensor: Symbolic) -> None:
        self._tensor = tensor

    def __len__(self) -> int:
        return int(self._tensor.ndim)

    def __getitem__(self, key: int | slice) -> Any:
        if isinstance(key, slice):
            return tuple(self[i] for i in range(len(self))[key])
        return call("size", self._tensor, key)

    def __iter__(self) -> Iterator[Symbolic | int]:
        yield from self[:] if len(self) <= 2 else self.known()

    def numel(self) -> Any:
        return self._tensor.numel()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def __eq__(self, other: Any) -> bool:
        return shape_of(self._tensor) == (other.known() if type(other) is Shape else other)

    def __hash__(self) -> int:
        return hash(self.known())

    def __repr__(self) -> str:
        return repr(torch.Size(self.known()))

    def known(self) -> tuple[int, ...]:
        return shape_of(self._tensor)


def _shaped_like_p(x: Symbolic) -> None:
    if x.extent != Extent.ELEMENT:
        raise TypeError("only what is shaped like p knows its dimensions: ask p")


@operation("dim ndimension", WHOLE)
def _dim(x: Any) -> int:
    if isinstance(x, Window):
        return 1
    if x.rank:
        return len(shape_of(x))
    _shaped_like_p(x)
    return current_trace().ndim


@operation("size", WHOLE)
def _size(x: Any, dim: int | None = None) -> Any:
    if isinstance(x, Window) or x.rank:
        shape = torch.Size([len(x)] if isinstance(x, Window) else shape_of(x))
        return shape if dim is None else shape[dim]
    _shaped_like_p(x)
    if dim is None:
        return Shape(x)
    axis = _real_axis(dim)
    if axes_of_dims(_dim(x), current_trace().stacked).count(axis) > 1:
        raise ValueError(
            f"this rule sees dimension {dim} of a tensor of rank {_dim(x)} merged with others. The "
            "columns of one matrix are p.numel() / p.shape[0]; for p.shape[-1] and p.shape[-2], "
            f"give the class `{advice.STACK}`"
        )
    return Symbolic(count(axis, None), Extent.TENSOR, I64, is_number=True)


@operation("numel", WHOLE)
def _numel(x: Any) -> Symbolic | int:
    if isinstance(x, Window):
        return len(x)
    if x.extent <= Extent.TENSOR:
        return 1
    return Symbolic(count(AXES[x.extent], x.sides), Extent.TENSOR, I64, is_number=True)
