"""Other names for a value, in other shapes. As in PyTorch, a write to one reaches all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusestep.language import advice
from fusestep.language.broadcasting import fitted
from fusestep.language.graph import Extent, Node, broadcast
from fusestep.language.shapes import Shape, matrix_of, shape_of
from fusestep.language.stacking import Transpose, copied, sides_for
from fusestep.language.symbolic import WHOLE, Symbolic, call, lift, operation
from fusestep.language.trace import current_trace, refuse


class View(Symbolic):
    """The same elements in the same places, with other dimensions."""

    __slots__ = ("base",)

    def __init__(self, base: Symbolic, rank: int | None) -> None:
        self.base, self.rank, self.is_number = base, rank, False
        self.dtype, self.extent, self.sides = base.dtype, base.extent, base.sides

    @property
    def node(self) -> Node:
        return self._read()

    @node.setter
    def node(self, value: Node) -> None:
        self._write(value)

    def _read(self) -> Node:
        return self.base.node

    def _write(self, value: Node) -> None:
        self.base.node = value


class Transposed(View):
    __slots__ = ()

    def __init__(self, base: Symbolic) -> None:
        super().__init__(View(base, 2), 2)
        self.extent, self.sides = Extent.ELEMENT, sides_for(matrix_of(base)[::-1])

    def _read(self) -> Node:
        return copied(Transpose(), self.base, self.sides)

    def _write(self, value: Node) -> None:
        self.base.assign(Transposed(Symbolic(value, self.extent, sides=self.sides, rank=2)))


class Expanded(View):
    __slots__ = ()

    def __init__(self, base: Symbolic, like: Symbolic) -> None:
        super().__init__(base, like.rank)
        self.extent = broadcast(min(base.extent, Extent.TENSOR), like.extent)
        self.sides = like.sides
        self._read()

    def _read(self) -> Node:
        value = fitted(self.base, self)
        is_as_wanted = value.is_mask or self.extent <= Extent.TENSOR
        return value.node if is_as_wanted else value.node.cast(current_trace().dtype)

    def _write(self, value: Node) -> None:
        if shape_of(self) != shape_of(self.base):
            refuse("an expanded value cannot be changed in place: clone() it")
        self.base.assign(Symbolic(value, self.extent, sides=self.sides, rank=self.rank))


operation("expand_as", WHOLE)(lambda x, other: Expanded(lift(x), lift(other)))


@operation("adjoint", WHOLE)
def _adjoint(x: Any) -> Symbolic:
    if (x := lift(x)).own_rank < 2:
        raise TypeError("only a matrix has an mT: test p.ndim first, or write x.view(len(x), -1)")
    return x.base if type(x) is Transposed else Transposed(x)


@operation("transpose swapaxes swapdims", WHOLE)
def _transpose(x: Any, dim0: int, dim1: int) -> Symbolic:
    rank = len(shape_of(x := lift(x)))
    has_own_dims = rank == 2 or (rank > 2 and current_trace().stacked)
    if not has_own_dims or {dim0 % rank, dim1 % rank} != {rank - 2, rank - 1}:
        raise TypeError("a rule can only swap the rows and the columns that it sees: write x.mT")
    return _adjoint(x)


operation("t", WHOLE)(lambda x: _transpose(x, 0, -1))


@operation("contiguous")
def _contiguous(x: Any) -> Symbolic:
    is_moved = isinstance(x, Transposed) and 1 not in matrix_of(x)
    is_repeated = isinstance(x, Expanded) and shape_of(x) != shape_of(x.base)
    return lift(call("clone", x) if is_moved or is_repeated else x)


def _viewed(x: Symbolic, sizes: Sequence[int]) -> Symbolic:
    """Each element keeps its row and column, or all make one vector, row or column."""

    def is_wanted(view: Symbolic) -> bool:
        shape = shape_of(view)
        return len(shape) == len(sizes) and all(
            size in (-1, own) for size, own in zip(sizes, shape, strict=True)
        )

    if is_wanted(x) or (x.extent <= Extent.TENSOR and {*sizes} <= {1, -1}):
        return x
    if x.extent > Extent.TENSOR:
        x = _contiguous(x)
        views = [View(x, 2), View(x, 1)]
        views += [View(x, None)] if x.extent == Extent.ELEMENT and not x.sides else []
        views += [Transposed(x)] if 1 in matrix_of(x) else []
        for view in filter(is_wanted, views):
            return view
    raise TypeError(advice.NO_SHAPES)


def _stand_in(x: Any) -> torch.Tensor:
    return torch.empty(shape_of(lift(x)), device="meta")


@operation("view reshape", WHOLE)
def _view(x: Any, *shape: Any) -> Symbolic:
    is_listed = len(shape) == 1 and type(shape[0]) in (tuple, list, torch.Size, Shape)
    given = shape[0] if is_listed else shape
    sizes = given.known() if type(given) is Shape else tuple(map(int, given))
    return _flatten(x) if sizes == (-1,) else _viewed(lift(x), sizes)


@operation("flatten ravel", WHOLE)
def _flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Symbolic:
    is_all = (start_dim, end_dim) == (0, -1) and not current_trace().stack_dims
    if is_all and lift(x).extent > Extent.TENSOR:  # whatever its sizes
        return View(_contiguous(x), 1)
    return _viewed(lift(x), _stand_in(x).flatten(start_dim, end_dim).shape)


@operation("view_as reshape_as", WHOLE)
def _view_as(x: Any, other: Any) -> Symbolic:
    x, other = lift(x), lift(other)
    if (x.extent, x.sides) != (other.extent, other.sides):
        return _viewed(x, shape_of(other))
    is_alike = x.rank == other.rank or x.own_rank == other.own_rank == current_trace().ndim == 2
    return x if is_alike else View(_contiguous(x), other.rank)


@operation("unsqueeze", WHOLE)
def _unsqueeze(x: Any, dim: int) -> Symbolic:
    return _viewed(lift(x), _stand_in(x).unsqueeze(dim).shape)


@operation("squeeze", WHOLE)
def _squeeze(x: Any, dim: Any = None) -> Symbolic:
    return _viewed(lift(x), _stand_in(x).squeeze(*[] if dim is None else [dim]).shape)


@operation("__getitem__", WHOLE)
def _indexed(x: Symbolic, key: Any) -> Symbolic:
    """All of it, perhaps with more dimensions."""
    keys = key if type(key) is tuple else (key,)
    if not all(x is None or x is ... or (type(x) is slice and x == slice(None)) for x in keys):
        raise TypeError(advice.NO_INDICES)
    return _viewed(x, _stand_in(x)[key].shape) if None in keys else x
