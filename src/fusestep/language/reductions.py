"""Reductions over a tensor, its rows, columns or matrices, or a window, and over all tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch.overrides import handle_torch_function, has_torch_function

from fusestep.language import shapes
from fusestep.language.graph import F32, F64, I64, Extent, Node, Sides, const, node, reduce
from fusestep.language.symbolic import (
    WHOLE,
    Symbolic,
    Temporary,
    Window,
    call,
    dtype_at,
    lift,
    operation,
)
from fusestep.language.trace import current_trace, is_tracing, refuse

T = TypeVar("T")
_FACTOR = "factor"


def total(x: T) -> T:
    """Sum a per-tensor value over all tensors that have a gradient, in every group.

    On a real tensor this is the identity, so a rule still runs as plain PyTorch on one tensor.
    """
    if not is_tracing():
        itself: Callable[..., T] = total  # the oracle, which knows the other tensors, sees the call
        return handle_torch_function(itself, [x], x) if has_torch_function([x]) else x
    value = lift(x)
    if value.extent > Extent.TENSOR:
        refuse("total needs one value per tensor: write total(x.sum())")
    trace = current_trace()
    trace.count(1)
    term = trace.total(value.node.cast(F64), trace.call_site())
    summed: Any = Temporary(term, Extent.SHARED, F64 if value.is_mask else value.dtype)
    return summed  # type: ignore[no-any-return]


def rescaled(x: Symbolic, factor: Symbolic) -> Symbolic:
    """`x * factor`, marked so that a sum or norm of it need not wait for the factor.

    This spares a rule that reduces its gradient one pass when the gradient is clipped.
    """
    dtype = x.node.dtype
    product = node("mul", (x.node, factor.node.cast(dtype)), dtype, _FACTOR)
    return type(x)(product, x.extent, x.dtype)


def _without_factor(value: Node) -> tuple[Node, Node]:
    if value.op != "mul":
        return value, const(1)
    left, right = value.args
    if value.attr == _FACTOR:
        return left, right.cast(F64)
    if left is right and left.attr == _FACTOR:
        unscaled, factor = (arg.cast(F64) for arg in left.args)
        return unscaled * unscaled, factor * factor
    for marked, other in ((left, right), (right, left)):
        if marked.attr == _FACTOR and other.op == "load":
            unscaled, factor = (arg.cast(F64) for arg in marked.args)
            return unscaled * other.cast(F64), factor  # in float32, this could overflow
    return value, const(1)


@dataclass(frozen=True)
class _Span:
    """The values that one reduction covers. Its methods take and give float64."""

    values: list[Node]
    extent: Extent  # of the result
    source: Extent
    dtype: torch.dtype  # of the values, in PyTorch
    sides: Sides = None
    rank: int | None = None

    @property
    def in_kernel(self) -> bool:
        return self._in_memory(self.source) != self._in_memory(self.extent)

    def _in_memory(self, extent: Extent) -> Extent:
        return current_trace().in_memory(extent, self.sides)

    def count(self) -> Node:
        if not self.in_kernel:
            return const(len(self.values))
        return shapes.count(shapes.AXES[self.source] & ~shapes.AXES[self.extent], self.sides)

    def sum(self, term: Callable[[Node], Node] = lambda x: x) -> Node:
        return self._fold("sum", Node.__add__, term)

    def max(self, term: Callable[[Node], Node] = lambda x: x) -> Node:
        return self._fold("max", Node.maximum, term)

    def _fold(
        self, op: str, combine: Callable[[Node, Node], Node], term: Callable[[Node], Node]
    ) -> Node:
        terms = [term(value.cast(F64)) for value in self.values]
        if not self.in_kernel:
            return functools.reduce(combine, terms)
        if (self.source, self.extent) == (Extent.ELEMENT, Extent.MATRIX):
            rows = reduce(op, terms[0], Extent.ROW, self.source, self.sides)
            return reduce(op, rows, self.extent, Extent.ROW, self.sides)
        return reduce(op, terms[0], self.extent, self._in_memory(self.source), self.sides)

    def factored(self) -> tuple[_Span, Node]:
        if not self.in_kernel:
            return self, const(1)
        unscaled, factor = _without_factor(self.values[0])
        return replace(self, values=[unscaled]), factor

    def result(self, value: Node, dtype: torch.dtype | None = None) -> Symbolic:
        dtype = dtype or (self.dtype if self.dtype.is_floating_point else I64)
        value = value.cast(dtype_at(self.extent))
        return Temporary(value, self.extent, dtype, sides=self.sides, rank=self.rank)


def _span(x: Any, dim: Any, keepdim: bool) -> _Span:
    dims = list(dim) if isinstance(dim, tuple | list) else [] if dim is None else [dim]
    if isinstance(x, Window):
        if dims not in ([], [0], [-1]):
            raise ValueError(f"a window has one dimension, got dim={dim}")
        if not x.cells:
            raise ValueError("this slice of a window is empty, so there is nothing to reduce")
        extent = max(cell.extent for cell in x)
        return _Span([cell.node for cell in x], extent, extent, x.dtype)
    x, trace = lift(x), current_trace()
    if x.extent <= Extent.TENSOR:
        return _Span([x.node], x.extent, x.extent, x.dtype)
    extent = shapes.reduced(x, dims) if dims else Extent.TENSOR
    rank = x.rank
    if extent > Extent.TENSOR and not keepdim:
        rank = x.own_rank - len(dims)
        if rank < 1 and (trace.stack_dims or (x.own_rank < 2 and dims not in ([0], [-1]))):
            raise ValueError(f"this reduction must keep its dimensions: write {dim=}, keepdim=True")
        extent = extent if rank == 1 else Extent.TENSOR
    trace.reduces_rows |= extent == Extent.ROW and not x.sides
    return _Span([x.node], extent, x.extent, x.dtype, x.sides, rank)


@operation("sum", WHOLE)
def _sum(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Symbolic:
    span, factor = _span(x, dim, keepdim).factored()
    return span.result(span.sum() * factor, dtype)


@operation("mean", WHOLE)
def _mean(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Symbolic:
    span, factor = _span(x, dim, keepdim).factored()
    dtype = dtype or (span.dtype if span.dtype.is_floating_point else F32)
    return span.result(span.sum() * factor / span.count(), dtype)


def _spread(name: str, finish: Callable[[Node], Node]) -> None:
    @operation(name, WHOLE)
    def apply(
        x: Any,
        dim: Any = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: Any = None,
    ) -> Symbolic:
        if isinstance(dim, bool):  # PyTorch's var(unbiased)
            dim, unbiased = None, dim
        if correction is None:
            correction = 1 if unbiased is None else int(unbiased)
        elif unbiased is not None:
            raise TypeError(f"{name} takes correction or unbiased, not both")
        if lift(correction).extent > Extent.TENSOR:
            raise TypeError(f"the correction of {name} must be a number")
        # The mean comes first, at the price of a pass: a difference of two sums would cancel.
        span, factor = _span(x, dim, keepdim).factored()
        mean = span.sum() / span.count()
        squares = span.sum(lambda value: (value - mean) * (value - mean)) * (factor * factor)
        freedom = (span.count() - lift(correction).node.cast(F64)).maximum(0)
        return span.result(finish(squares / freedom))


_spread("var", lambda variance: variance)
_spread("std", Node.sqrt)


@operation("norm", WHOLE)
def _norm(
    x: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Symbolic:
    span, factor = _span(x, dim, keepdim).factored()
    if isinstance(p, Symbolic) or p not in (1, 2, "fro", None, math.inf):
        raise ValueError("norm takes p=1, 2 or inf: write x.abs().pow(p).sum() ** (1 / p)")
    if p == math.inf:
        norm = span.max(abs).maximum(0)
    else:
        norm = span.sum(abs) if p == 1 else span.sum(lambda value: value * value).sqrt()
    return span.result(norm if factor is const(1) else norm * abs(factor), dtype)


@operation("linalg_vector_norm", WHOLE)
def _vector_norm(
    x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Symbolic:
    return _norm(x, ord, dim, keepdim, dtype)


@operation("amax", WHOLE)
def _amax(x: Any, dim: Any = None, keepdim: bool = False) -> Symbolic:
    span = _span(x, dim, keepdim)
    return span.result(span.max())


@operation("amin", WHOLE)
def _amin(x: Any, dim: Any = None, keepdim: bool = False) -> Symbolic:
    span = _span(x, dim, keepdim)
    return span.result(-span.max(Node.__neg__))


def _overloaded(name: str, pairwise: str) -> None:
    @operation(name, WHOLE)
    def apply(x: Any, other: Any = None, **kwargs: Any) -> Any:
        if kwargs or isinstance(other, int):
            raise TypeError(f"{name} with a dim also gives indices: write a{name}")
        return call(f"a{name}", x) if other is None else call(pairwise, x, other)


_overloaded("max", "maximum")
_overloaded("min", "minimum")
