"""Gives real tensors the few meanings that they have only in a rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusestep.language.matrices import listed
from fusestep.language.reductions import total

_ABOUT_THE_SHAPE = (
    *(vars(Tensor.__base__)[name].__get__ for name in ("ndim", "shape")),
    *(Tensor.dim, Tensor.ndimension, Tensor.size),
)
_RESHAPES = (Tensor.view, Tensor.reshape, torch.reshape)
_VIEWS = (*_RESHAPES, Tensor.flatten, torch.flatten)
# These take a vector for what it is, and so does any function of what they return.
_ON_VECTORS = "view reshape flatten unsqueeze squeeze __getitem__ matmul dot outer eye".split()  # noqa: SIM905


class UnknownTotal(BaseException):  # which no `except Exception` of the rule's may swallow
    def __init__(self, term: Any) -> None:
        self.term = term


class AsInARule(TorchFunctionMode):
    """A rule computes on `p`, which is the parameter as a matrix, but is told its real shape."""

    def __init__(
        self,
        p: Tensor,
        param: Tensor,
        matrices: Sequence[Tensor],
        totals: Sequence[Any],
        key: tuple[int, int, int],
    ) -> None:
        """The `matrices` have their own shape. `key` is the seed, the ordinal and the count."""
        self._seen, self._param, self._matrices = p.shape, param, {id(x): x for x in matrices}
        self._totals, self._key, self._draws = iter(totals), key, 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is total:
            if (known := next(self._totals, None)) is None:
                raise UnknownTotal(torch.as_tensor(args[0], dtype=torch.float64))
            return known.clone()
        if function in (torch.rand_like, torch.randn_like):
            drawn = self._random(args[0].shape, function is torch.randn_like)
            return self._with_own_shape(drawn) if id(args[0]) in self._matrices else drawn
        if function in _ABOUT_THE_SHAPE and self._stands_for_param(args[0]):
            args = (self._param, *args[1:])
        elif self._param.dim() == 1 and self._takes_vectors(function, args):
            args = [x.view(-1) if self._stands_for_param(x) else x for x in args]
            return self._with_own_shape(function(*args, **(kwargs or {})))
        result = function(*args, **(kwargs or {}))
        is_reshaped = function in _RESHAPES and args[1:] != (-1,)
        if is_reshaped and result.shape == self._param.shape != self._seen:
            return result.view(self._seen)
        return self._with_own_shape(result) if function in _VIEWS else result

    def _takes_vectors(self, function: Callable[..., Any], args: Any) -> bool:
        has_matrix = any(id(x) in self._matrices for x in args)
        return has_matrix or getattr(function, "__name__", "") in _ON_VECTORS

    def _with_own_shape(self, result: Any) -> Any:
        self._matrices |= {id(x): x for x in listed(result) if isinstance(x, Tensor)}
        return result

    def _stands_for_param(self, x: Any) -> bool:
        is_seen = isinstance(x, Tensor) and x.shape == self._seen
        return is_seen and x.dim() != self._param.dim() and id(x) not in self._matrices

    def _random(self, shape: torch.Size, is_normal: bool) -> Tensor:
        radius = np.sqrt(-2 * np.log(((self._bits(shape) >> 1) + 0.5) / 2**31)) if is_normal else 1
        uniform = (self._bits(shape) >> 8) / 2**24
        return torch.as_tensor(radius * np.cos(math.tau * uniform) if is_normal else uniform)

    def _bits(self, shape: torch.Size) -> Any:
        self._draws += 1
        seed, ordinal, count = self._key
        key = _mixed(
            _mixed((ordinal * 0x9E3779B1 + 0x7F4A7C15) ^ seed % 2**32) ^ (seed >> 32) % 2**32
        )
        first, second = (
            _mixed(_mixed(key + count) + x * self._draws * 0x9E3779B1) for x in (1, -1)
        )
        places = np.arange(shape.numel(), dtype=np.uint64) + np.uint64(first)
        return _mixed(_mixed(places) ^ np.uint64(_mixed(second))).astype(np.int64).reshape(shape)


def _mixed(x: Any) -> Any:
    x %= 2**32
    x = (x ^ x >> 16) * 0x7FEB352D % 2**32
    x = (x ^ x >> 15) * 0x846CA68B % 2**32
    return x ^ x >> 16
