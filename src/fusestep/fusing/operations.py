"""The calls that can be recorded. PyTorch says what each gives, and the language computes it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.compiler import rounding
from fusestep.language.graph import BOOL, F32, F64, Buffer, Extent, Node, Role, const, load
from fusestep.language.symbolic import ELEMENTWISE, Symbolic, call
from fusestep.language.trace import Trace, tracing

DTYPES = frozenset([F32, F64, torch.bfloat16, torch.float16, BOOL])
_NO_ARITHMETIC = "to type_as float double bool detach contiguous tensor as_tensor copy fill zero"
NAMES = {x for x in ELEMENTWISE if x not in _NO_ARITHMETIC.split() and not x.endswith("_like")}
_COMPARISONS = {ELEMENTWISE[x] for x in ("lt", "le", "gt", "ge", "eq", "ne")}
# PyTorch rounds the numbers of any other operation to the dtype of its tensors.
_WITH_WIDE_NUMBERS = {
    ELEMENTWISE[x] for x in ["mul", "div", "floor_divide", "lerp", "addcmul", "addcdiv"]
}
_WITH_WIDE_NUMBERS_ON_GPU = _WITH_WIDE_NUMBERS | {ELEMENTWISE[x] for x in ("add", "sub")}


class Scalar(NamedTuple):
    """A tensor of one element. Without dimensions, it has less say in a result's dtype."""

    dtype: torch.dtype
    ndim: int


class Fixed(NamedTuple):
    """An argument whose value the kernel is compiled for."""

    value: Any


Kind = torch.dtype | Scalar | Fixed | type  # the last for a Python number


@dataclass(frozen=True, eq=False)
class Operation:
    """A function on arguments of certain kinds, of which the last ones may have keywords."""

    name: str
    kinds: tuple[Kind, ...]
    keywords: tuple[str, ...]
    dtype: torch.dtype
    numbers: torch.dtype | None = None  # what they are rounded to first

    def eagerly(self, values: Sequence[Any]) -> Tensor:
        if self.name == "convert":
            return torch.as_tensor(values[0], dtype=self.dtype)
        return _call(_torch_function(self.name), values, self.keywords)  # type: ignore[no-any-return]

    def traced(self, trace: Trace, values: Sequence[Any]) -> Symbolic:
        """Rounded to its dtype, as the plain step's result is: Kahan summation relies on that."""
        dtypes = [x for x in (*self.kinds, self.dtype, self.numbers) if isinstance(x, torch.dtype)]
        trace.dtype = F64 if F64 in dtypes else F32
        if self.name == "convert":
            result = values[0].node if isinstance(values[0], Symbolic) else const(values[0])
        else:
            if self.numbers in (torch.bfloat16, torch.float16):
                values = [_narrowed(x, self.numbers) for x in values]
            result = _call(functools.partial(call, self.name), values, self.keywords).node
        return Symbolic(rounded(result, self.dtype), Extent.ELEMENT, self.dtype)


def _narrowed(x: Any, dtype: torch.dtype) -> Any:
    is_number = isinstance(x, Symbolic) and x.extent < Extent.ELEMENT
    return Symbolic(rounded(x.node, dtype), x.extent) if is_number else x


def rounded(x: Node, dtype: torch.dtype) -> Node:
    if dtype == torch.bfloat16:
        return rounding.to_bfloat16_grid(x.cast(F32))
    return rounding.to_nearest_half(x.cast(F32)) if dtype == torch.float16 else x.cast(dtype)


def _call(function: Callable[..., Any], values: Sequence[Any], keywords: Sequence[str]) -> Any:
    first = len(values) - len(keywords)
    return function(*values[:first], **dict(zip(keywords, values[first:], strict=True)))


def _torch_function(name: str) -> Any:
    return getattr(torch, name, None) or getattr(torch.nn.functional, name)


@functools.cache
def conversion(kind: Any, dtype: torch.dtype) -> Operation:
    return Operation("convert", (kind,), (), dtype)


@functools.lru_cache(4096)
def operation(
    name: str, kinds: tuple[Kind, ...], keywords: tuple[str, ...], default: torch.dtype, device: str
) -> Operation | None:
    """None unless PyTorch and the language both take such a call, under this default dtype."""
    trace = Trace(F32, {}, (), {})
    try:
        with warnings.catch_warnings(action="error"):
            examples = list(map(_example, kinds))
            result = _call(_torch_function(name), examples, keywords)
        meaning, dtype = ELEMENTWISE[name], result.dtype
        is_wide = meaning in (_WITH_WIDE_NUMBERS if device == "cpu" else _WITH_WIDE_NUMBERS_ON_GPU)
        common = torch.result_type(*examples) if meaning in _COMPARISONS else dtype
        found = Operation(name, kinds, keywords, dtype, None if is_wide else common)
        with tracing(trace, name):
            found.traced(trace, list(map(_symbol, kinds)))
    except Exception:
        return None
    return found if found.dtype in DTYPES else None


def _example(kind: Kind) -> Any:
    if isinstance(kind, Fixed | type):
        return kind.value if isinstance(kind, Fixed) else kind(1)
    dtype, shape = (kind.dtype, [1] * kind.ndim) if isinstance(kind, Scalar) else (kind, [2])
    return torch.ones(shape, dtype=dtype, device="cpu")


def _symbol(kind: Kind) -> Any:
    if isinstance(kind, Fixed):
        return kind.value
    dtype = kind if isinstance(kind, torch.dtype) else getattr(kind, "dtype", F64)
    extent = Extent.ELEMENT if isinstance(kind, torch.dtype) else Extent.TENSOR
    return Symbolic(
        load(Buffer(Role.GRAD, "", extent, F32)).cast(BOOL if dtype == BOOL else F32), extent
    )
