"""The reductions that a kernel can take straight from recorded work, with no temporary."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusestep.language.graph import BOOL, I64, Extent
from fusestep.language.symbolic import Symbolic, call


class Reduction(NamedTuple):
    name: str
    order: float = 2  # of a norm; or the correction of a variance
    extent: Extent = Extent.TENSOR  # of the result

    def traced(self, x: Symbolic) -> Any:
        dims = {Extent.ROW: 1, Extent.COLUMN: 0}.get(self.extent)
        own: dict[str, Any] = {
            "norm": {"p": self.order},
            **{x: {"correction": self.order} for x in ("var", "std")},
        }
        if self.name in ("any", "all", "count_nonzero"):
            count = call("sum", call("eq" if self.name == "all" else "ne", x, 0), dims, True)
            return count == 0 if self.name == "all" else count
        return call(self.name, x, dim=dims, keepdim=True, **own.get(self.name, {}))


class Asked(NamedTuple):
    """A call of one, as it was written."""

    reduction: Reduction
    dims: Any = None
    keepdim: bool = False
    dtype: torch.dtype | None = None

    def result_dtype(self, given: torch.dtype) -> torch.dtype | None:
        """None where PyTorch would first convert the values, or would refuse them."""
        name = self.reduction.name
        if name in ("any", "all", "count_nonzero"):
            return I64 if name == "count_nonzero" else BOOL
        if given == BOOL:
            return self.dtype or (I64 if name == "sum" else None)
        is_wide_enough = self.dtype and torch.promote_types(given, self.dtype) == self.dtype
        return given if self.dtype is None else self.dtype if is_wide_enough else None

    def placed(self, shape: Sequence[int]) -> tuple[Reduction, int, list[int]] | None:
        """Also the number of rows that it sees, and its result's shape. None for other dims."""
        rank = len(shape)
        given = self.dims if isinstance(self.dims, tuple | list) else [self.dims]
        given = list(range(rank)) if self.dims is None else given
        if not (given and all(type(dim) is int and -rank <= dim < rank for dim in given)):
            return None
        dims, count = sorted(dim % rank for dim in given), len(given)
        kept = [1 if i in dims else x for i, x in enumerate(shape) if self.keepdim or i not in dims]
        if dims == list(range(rank)) or (len({*dims}) == count and math.prod(kept) == 1):
            return self.reduction, 0, kept
        if dims == list(range(rank - count, rank)):
            return self.reduction._replace(extent=Extent.ROW), math.prod(kept), kept
        if dims == list(range(count)):
            return self.reduction._replace(extent=Extent.COLUMN), math.prod(shape[:count]), kept
        return None


def _plain(name: str) -> Callable[..., Asked]:
    def read(dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Asked:
        if dtype and name not in ("sum", "mean"):
            raise TypeError
        return Asked(Reduction(name), dim, keepdim, dtype)

    return read


def _norm(
    p: Any = "fro", dim: Any = None, keepdim: bool = False, out: None = None, dtype: Any = None
) -> Asked:
    if out is not None or type(p) not in (str, int, float) or p not in ("fro", 1, 2, math.inf):
        raise TypeError
    return Asked(Reduction("norm", 2 if p == "fro" else p), dim, keepdim, dtype)


def _vector_norm(
    ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Asked:
    return _norm(None if isinstance(ord, str) else ord, dim, keepdim, dtype=dtype)


def _spread(name: str) -> Callable[..., Asked]:
    def read(*, unbiased: bool = True, correction: int | None = None, **others: Any) -> Asked:
        order = int(unbiased) if correction is None else correction
        return _plain(name)(**others)._replace(reduction=Reduction(name, order))

    return read


# Each reads the arguments after the tensor, and raises TypeError for those that it cannot take.
READERS: dict[str, Callable[..., Asked]] = {
    **{name: _plain(name) for name in ("sum", "mean", "amax", "amin", "any", "all")},
    **{name: _spread(name) for name in ("var", "std")},
    "count_nonzero": lambda: Asked(Reduction("count_nonzero")),
    "max": lambda: Asked(Reduction("amax")),
    "min": lambda: Asked(Reduction("amin")),
    "norm": _norm,
    "linalg_vector_norm": _vector_norm,
    "linalg_norm": lambda: _norm(),
}
