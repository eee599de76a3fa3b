"""How a rule sees a tensor's dimensions: as rows and columns of one matrix, or of a stack.

Unless its class says `matrix_view = "stack"`, the first dimension numbers the rows, and all others
together the columns. In a stack, the last two dimensions do, and the others number the matrices.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from enum import Flag, auto
from typing import Any, NoReturn

import torch

from fusestep.language import advice
from fusestep.language.graph import FACTS, I64, Extent, Fact, Node, const, load
from fusestep.language.operations import operation
from fusestep.language.quoting import quoted
from fusestep.language.symbolic import WHOLE, Symbolic, Window, call
from fusestep.language.trace import current_trace, refuse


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


def count(axes: Axes) -> Node:
    """The number of places along these axes."""
    if axes == AXES[Extent.ELEMENT]:
        return load(FACTS, Fact.NUMEL)
    product = const(1)
    for axis in axes:
        product *= load(FACTS, _LENGTHS[axis])
    return product


def reduced(extent: Extent, dims: list[Any]) -> Extent:
    """What is left of a value after a reduction over these dimensions."""
    axes = AXES[extent]
    for dim in dims:
        axes &= ~_axis(dim)
    left = _EXTENTS[axes]
    return Extent.TENSOR if left == Extent.MATRIX and not current_trace().stacked else left


def _axis(dim: Any) -> Axes:
    trace = current_trace()
    if type(dim) is not int:
        raise TypeError(f"a dim must be an integer, got {quoted(dim)}")
    if trace.stacked:
        axis = Axes.COLUMNS if dim == -1 else _real_axis(dim)
        if axis == Axes.MATRICES:
            raise ValueError(f"dim={dim} numbers the matrices of a stack: use dim=-1 or dim=-2")
        return axis
    if dim not in (0, 1, -1):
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
    return Axes.ROWS if dim == 0 else Axes.COLUMNS


def _real_axis(dim: int) -> Axes:
    trace = current_trace()
    ndim = trace.ndim
    if not -ndim <= dim < ndim:
        raise ValueError(f"a tensor of rank {ndim} has no dimension {dim}: test p.ndim first")
    return axes_of_dims(ndim, trace.stacked)[dim]


class Shape:
    """Like a `torch.Size`, whose members are only known when the step runs."""

    def __init__(self, tensor: Symbolic) -> None:
        self._tensor = tensor

    def __len__(self) -> int:
        return int(self._tensor.ndim)

    def __getitem__(self, key: int | slice) -> Any:
        if isinstance(key, slice):
            return tuple(self[i] for i in range(len(self))[key])
        return call("size", self._tensor, key)

    def __iter__(self) -> Iterator[Symbolic]:
        yield from self[:]

    def numel(self) -> Any:
        return self._tensor.numel()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def _refuse(self, *args: Any) -> NoReturn:
        refuse("a shape is only known when the step runs: test p.ndim, or use torch.where")

    __eq__ = __hash__ = __repr__ = _refuse


def _shaped_like_p(x: Symbolic) -> None:
    if x.extent != Extent.ELEMENT:
        raise TypeError("only what is shaped like p knows its dimensions: ask p")


@operation("dim ndimension", WHOLE)
def _dim(x: Any) -> int:
    if isinstance(x, Window):
        return 1
    _shaped_like_p(x)
    return current_trace().ndim


@operation("size", WHOLE)
def _size(x: Any, dim: int | None = None) -> Any:
    if isinstance(x, Window):
        return torch.Size([len(x)]) if dim is None else (len(x),)[dim]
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
    return Symbolic(count(axis), Extent.TENSOR, I64, is_number=True)


@operation("numel", WHOLE)
def _numel(x: Any) -> Symbolic | int:
    if isinstance(x, Window):
        return len(x)
    if x.extent <= Extent.TENSOR:
        return 1
    return Symbolic(count(AXES[x.extent]), Extent.TENSOR, I64, is_number=True)


def stack_shape(shape: Sequence[int], stacked: bool) -> tuple[int, int, int]:
    """The numbers of matrices, rows and columns in a tensor of this shape."""
    if stacked and len(shape) > 2:
        return math.prod(shape[:-2]), shape[-2], shape[-1]
    return 1, math.prod(shape[:1]), math.prod(shape[1:])
