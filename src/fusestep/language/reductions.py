"""Reductions over a tensor, a row or a window, and the sum over all tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from fusestep.language.graph import F64, FACTS, Extent, Fact, Node, const, load, node, reduce
from fusestep.language.operations import operation
from fusestep.language.symbolic import WHOLE, Symbolic, Temporary, Window, call, dtype_at, lift
from fusestep.language.trace import current_trace, is_tracing

T = TypeVar("T")
_FACTOR = "factor"


def total(x: T) -> T:
    """Sum a per-tensor value over all tensors that have a gradient, in every group.

    On a real tensor this is the identity, so a rule still runs as plain PyTorch on one tensor.
    """
    if not is_tracing():
        return x
    value = lift(x)
    if value.extent > Extent.TENSOR:
        raise TypeError("total needs one value per tensor: write total(x.sum())")
    trace = current_trace()
    trace.count(1)
    trace.reduces_tensor = True
    summed: Any = Temporary(trace.total(value.node.cast(F64), trace.call_site()), Extent.SHARED)
    return summed  # type: ignore[no-any-return]


def rescaled(x: Symbolic, factor: Symbolic) -> Symbolic:
    """`x * factor`, marked so that a sum or norm of it need not wait for the factor.

    This spares a rule that reduces its gradient one pass when the gradient is clipped.
    """
    return Symbolic(node("mul", (x.node, factor.node.cast(x.dtype)), x.dtype, _FACTOR), x.extent)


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

    @property
    def in_kernel(self) -> bool:
        return self.source > self.extent

    def count(self) -> Node:
        if not self.in_kernel:
            return const(len(self.values))
        numel, width = load(FACTS, Fact.NUMEL), load(FACTS, Fact.WIDTH)
        if self.source == Extent.ROW:
            return numel / width
        return width if self.extent == Extent.ROW else numel

    def sum(self, term: Callable[[Node], Node] = lambda x: x) -> Node:
        terms = [term(value.cast(F64)) for value in self.values]
        if not self.in_kernel:
            return functools.reduce(Node.__add__, terms)
        summed = reduce("sum", terms[0], self.extent)
        # A kernel meets a row's value once for each element of the row.
        return summed / load(FACTS, Fact.WIDTH).maximum(1) if self.source == Extent.ROW else summed

    def max(self, term: Callable[[Node], Node] = lambda x: x) -> Node:
        terms = [term(value.cast(F64)) for value in self.values]
        if not self.in_kernel:
            return functools.reduce(Node.maximum, terms)
        return reduce("max", terms[0], self.extent)

    def factored(self) -> tuple[_Span, Node]:
        if not self.in_kernel:
            return self, const(1)
        rest, factor = _without_factor(self.values[0])
        return _Span([rest], self.extent, self.source), factor

    def result(self, value: Node) -> Symbolic:
        return Temporary(value.cast(dtype_at(self.extent)), self.extent)


def _span(x: Any, dim: Any, keepdim: bool) -> _Span:
    dims = list(dim) if isinstance(dim, tuple | list) else [] if dim is None else [dim]
    if isinstance(x, Window):
        if dims not in ([], [0], [-1]):
            raise ValueError(f"a window has one dimension, got dim={dim}")
        if not x.cells:
            raise ValueError("this slice of a window is empty, so there is nothing to reduce")
        extent = max(cell.extent for cell in x)
        return _Span([cell.node for cell in x], extent, extent)
    x = lift(x)
    if x.extent <= Extent.TENSOR:
        return _Span([x.node], x.extent, x.extent)
    if not dims:
        current_trace().reduces_tensor = True
        return _Span([x.node], Extent.TENSOR, x.extent)
    if dims not in ([1], [-1]) or not keepdim:
        raise ValueError(
            "a reduction covers the whole tensor (no dim) or each row (dim=1, keepdim=True)"
        )
    current_trace().reduces_rows = True
    return _Span([x.node], Extent.ROW, x.extent)


@operation("sum", WHOLE)
def _sum(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Symbolic:
    span, factor = _span(x, dim, keepdim).factored()
    return span.result(span.sum() * factor)


@operation("mean", WHOLE)
def _mean(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Symbolic:
    span, factor = _span(x, dim, keepdim).factored()
    return span.result(span.sum() * factor / span.count())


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
    return span.result(norm if factor is const(1) else norm * abs(factor))


@operation("linalg_vector_norm", WHOLE)
def _vector_norm(
    x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Symbolic:
    return _norm(x, ord, dim, keepdim)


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


@operation("numel", WHOLE)
def _numel(x: Any) -> Symbolic | int:
    if isinstance(x, Window):
        return len(x)
    if x.extent <= Extent.TENSOR:
        return 1
    return Symbolic(_Span([], Extent.TENSOR, x.extent).count(), Extent.TENSOR, is_number=True)
