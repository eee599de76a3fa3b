"""PyTorch's functions that are made of calls which can be recorded. None where one is not."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusestep.fusing.calls import PLAIN
from fusestep.fusing.writers import Arguments, Keywords
from fusestep.host import modes

Composition = Callable[..., Tensor | None]


def composed(function: Composition, least: int, args: Arguments, keywords: Keywords) -> Any:
    """Only in float32 and float64, since PyTorch would round a narrower dtype only once."""
    tensors = [x for x in (*args, *keywords.values()) if isinstance(x, Tensor)]
    if not (tensors and tensors[0].numel() >= least and PLAIN.issuperset(map(type, tensors))):
        return None
    first = tensors[0]
    is_wide = first.dtype in (torch.float32, torch.float64) and not modes.is_autocasting()
    if not is_wide or any(x.layout != torch.strided or x.is_nested for x in tensors):
        return None
    if any((x.shape, x.dtype) != (first.shape, first.dtype) for x in tensors):
        return None
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return None
    try:
        return function(*args, **keywords)
    except TypeError:  # arguments that it does not know
        return None


def _dot(a: Tensor, b: Tensor, /) -> Tensor | None:
    return (a * b).sum() if a.dim() == 1 and isinstance(b, Tensor) else None


def _normalize(x: Tensor, p: Any = 2, dim: Any = 1, eps: float = 1e-12, out: None = None) -> Any:
    return x / x.norm(p, dim, keepdim=True).clamp_min(eps) if out is None else None


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    products: Tensor = _normalize(x1, 2, dim, eps) * _normalize(x2, 2, dim, eps)
    return products.sum(dim)


def _norm(x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, **others: Any) -> Any:
    """Kernels have the usual orders themselves."""
    is_unusual = type(p) in (int, float) and math.isfinite(p) and p not in (0, 1, 2)
    if not is_unusual or any(x is not None for x in others.values()):
        return None
    return x.abs().pow(p).sum(dim, keepdim).pow(1 / p)


COMPOSITIONS: dict[str, Composition] = {
    "dot": _dot,
    "vdot": _dot,
    "normalize": _normalize,
    "cosine_similarity": _cosine_similarity,
    "norm": _norm,
    "linalg_vector_norm": lambda x, ord=2, *args, **keywords: _norm(x, ord, *args, **keywords),
}
