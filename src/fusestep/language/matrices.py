"""Matrix functions: plain PyTorch code that a rule applies to whole matrices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

import torch
from torch import Tensor

from fusestep.language.graph import Extent, node
from fusestep.language.libraries import is_library
from fusestep.language.mixing import mixing_operation
from fusestep.language.symbolic import Symbolic, Temporary, Traced
from fusestep.language.trace import RuleError, current_trace, refuse

P = ParamSpec("P")


def matrix_function(
    function: Callable[Concatenate[Tensor, P], Tensor],
) -> Callable[Concatenate[Tensor, P], Tensor]:
    """Marks a PyTorch function from a stack of matrices to a stack of the same shape.

        @fusestep.matrix_function
        def polar(x: Tensor) -> Tensor:
            u, _, vh = torch.linalg.svd(x, full_matrices=False)
            return u @ vh

    A rule calls it on a value shaped like `p`. It then runs at every step, on real tensors of shape
    (matrices, rows, columns) that hold the matrices of several parameters, so it must treat each
    matrix alone. Its other arguments are constants or fields. Outside a rule, it takes a real
    tensor as a stack over the last two dimensions.
    """

    @functools.wraps(function)
    def marked(x: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        if isinstance(x, Traced):
            return _traced(x, MatrixCall(function, _frozen(args), _frozen([*kwargs.items()])))
        call = MatrixCall(function, args, tuple(kwargs.items()))
        if not isinstance(x, Tensor) or x.dim() < 2:
            refuse(f"the first argument of {call.name} must be a matrix or a stack of matrices")
        return call(x[None].flatten(0, -3).clone()).to(x.dtype).reshape_as(x)

    return marked


@dataclass(frozen=True)
class FloatField:
    """Stands for a field among a call's arguments, so that a new value compiles nothing."""

    slot: int


@dataclass(frozen=True)
class MatrixCall:
    """A matrix function with its other arguments."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", self.function))

    def given(self, floats: Sequence[float]) -> MatrixCall:
        """With the values that a group's fields have now."""

        def filled(x: Any) -> Any:
            if type(x) is tuple:
                return tuple(map(filled, x))
            return floats[x.slot] if isinstance(x, FloatField) else x

        return MatrixCall(self.function, filled(self.args), filled(self.kwargs))

    def __call__(self, stack: Tensor) -> Tensor:
        shape = tuple(stack.shape)
        result: Any = self.function(stack, *self.args, **dict(self.kwargs))
        is_tensor = isinstance(result, Tensor)
        if not is_tensor or result.shape != shape or result.is_complex():
            found = f"{result.dtype} of shape {tuple(result.shape)}" if is_tensor else type(result)
            raise RuleError(
                f"the matrix function {self.name} must return real numbers in the shape that it is "
                f"given, {shape}, but returned {found}"
            )
        return result  # type: ignore[no-any-return]

    def refuse_mixing(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        """Which matrices share a stack is no concern of the rule's, so it must change no result."""
        is_in_doubt = shape[0] > 1 and not is_library(self.function)
        if is_in_doubt and (operation := mixing_operation(self, shape[1:], dtype)):
            raise RuleError(
                f"the matrix function {self.name} gets the matrices of several parameters, and its "
                f"{operation} mixes them: reduce with dim=(-2, -1), keepdim=True"
            )


def _traced(x: Traced, call: MatrixCall) -> Symbolic:
    if not isinstance(x, Symbolic) or x.extent != Extent.ELEMENT:
        refuse(f"the matrix function {call.name} takes a value that is shaped like p")
    trace = current_trace()
    trace.count(1)
    trace.reduces_tensor = trace.has_matrix_function = True
    result = node("matrix", (x.node.cast(trace.dtype),), trace.dtype, call, Extent.ELEMENT)
    return Temporary(result, Extent.ELEMENT, x.dtype if x.dtype.is_floating_point else None)


def _frozen(value: Any) -> Any:
    if type(value) in (tuple, list):
        return tuple(map(_frozen, value))
    if isinstance(value, Symbolic) and (field := current_trace().inputs.get(value.node)):
        return FloatField(field.slot)
    if isinstance(value, Traced | Tensor) or not isinstance(value, Hashable):
        refuse(
            "after the matrices, a matrix function takes only constants, fields and tuples of "
            "those: compute from the fields inside it, and with tensors before or after it"
        )
    return value
