"""Finds out whether a matrix function reduces across its stack, as `x / x.norm()` does."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_REDUCTION = re.compile(
    r"(nan)?(sum|mean|median|quantile)|a?(min|max)|aminmax|(std|var)(_mean)?|(\w+_)?norm|"
    r"prod|logsumexp|any|all|count_nonzero|kthvalue|dist|v?dot|einsum"
)
_PRIMES = (7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53)


def mixing_operation(
    function: Callable[..., Any], shapes: Sequence[Sequence[int]], dtype: torch.dtype
) -> str | None:
    """The name of such a reduction, if the result depends on one.

    The number of matrices is a prime, so a size that it divides still counts them. A second prime
    rules out chance.
    """
    causes = []
    for count in [x for x in _PRIMES if math.prod(map(math.prod, shapes)) % x][:2]:
        stacks = [torch.empty(count, *shape, dtype=dtype, device="meta") for shape in shapes]
        with _Mixed(count) as mixed:
            returned = function(*stacks)
        causes = [mixed.causes[id(x)][0] for x in _tensors(returned) if id(x) in mixed.causes]
        if not causes:
            break
    return next(iter(causes), None)


class _Mixed(TorchFunctionMode):
    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count
        self.causes: dict[int, tuple[str, Tensor]] = {}  # with each tensor, to keep its id taken

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        given = list(_tensors([args, *(kwargs or {}).values()]))
        inherited = [self.causes[id(x)][0] for x in given if id(x) in self.causes]
        reduces_stack = _REDUCTION.fullmatch(name) and any(map(self._is_of_all, given))
        for tensor in _tensors(result):
            if inherited or (reduces_stack and not self._is_of_all(tensor)):
                self.causes[id(tensor)] = [*inherited, name][0], tensor
        return result

    def _is_of_all(self, tensor: Tensor) -> bool:
        return tensor.numel() % self._count == 0


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for member in value:
            yield from _tensors(member)
