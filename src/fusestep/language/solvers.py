"""Stands between a matrix function and PyTorch's decompositions, which can fail or hang."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ITERATIVE = r"svd(vals)?|eig(vals)?h?|pinv(erse)?|lstsq|matrix_(exp|rank)|cond"
_MAY_HANG = re.compile(rf"(linalg_)?({_ITERATIVE})")
_MAY_FAIL = re.compile(rf"(linalg_)?({_ITERATIVE}|cholesky|inv(erse)?|solve)")


class Solvers(TorchFunctionMode):
    """Keeps NaN out of an iteration, and tries in float64 the matrices on which a solver fails."""

    was_used = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if not (_MAY_FAIL.fullmatch(name) and args and isinstance(args[0], Tensor)):
            return function(*args, **kwargs)
        self.was_used = True
        if _MAY_HANG.fullmatch(name) and not (args[0].is_meta or args[0].isfinite().all()):
            raise torch.linalg.LinAlgError(  # type: ignore[attr-defined]
                f"{name} was given NaN or inf: skip_nonfinite=True skips such gradients"
            )
        return _retried(function, args, kwargs)


def _retried(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        stack, tensors = args[0], [x for x in args if isinstance(x, Tensor)]
        if stack.dtype != torch.float32 or "out" in kwargs:
            raise

    def changed(change: Callable[[Tensor], Tensor]) -> list[Any]:
        return [change(x) if isinstance(x, Tensor) else x for x in args]

    # A matrix keeps its bits, whatever becomes of its neighbours.
    if len(stack) > 1 and all(x.dim() == 3 and len(x) == len(stack) for x in tensors):
        alone = (changed(lambda x, i=i: x[i : i + 1]) for i in range(len(stack)))  # type: ignore[misc]
        return _each(lambda *xs: torch.cat(xs), *(_retried(function, x, kwargs) for x in alone))
    return _each(_narrowed, function(*changed(Tensor.double), **kwargs))


def _narrowed(x: Tensor) -> Tensor:
    return x.to({torch.float64: torch.float32, torch.complex128: torch.complex64}.get(x.dtype))


def _each(apply: Callable[..., Tensor], first: Any, *others: Any) -> Any:
    """A solver returns a tensor, or a named tuple of them."""
    if isinstance(first, Tensor):
        return apply(first, *others)
    return type(first)([apply(*xs) for xs in zip(first, *others, strict=True)])
