"""Matrix functions: plain PyTorch code that a rule applies to whole matrices."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from fusestep.language.graph import Extent
from fusestep.language.libraries import is_library
from fusestep.language.mixing import mixing_operation
from fusestep.language.shapes import matrix_of, own_shape
from fusestep.language.solvers import Solvers
from fusestep.language.stacking import results_of
from fusestep.language.symbolic import Symbolic, Traced
from fusestep.language.trace import RuleError, current_trace, refuse, untraced

P = ParamSpec("P")
T = TypeVar("T", bound=Tensor | tuple[Tensor, ...])
Shapes = tuple[tuple[int, ...], ...]  # each without the dimension that numbers the matrices


def matrix_function(function: Callable[P, T]) -> Callable[P, T]:
    """Marks a PyTorch function from stacks of matrices to one stack, or a tuple of them.

        @fusestep.matrix_function
        def polar(x: Tensor) -> Tensor:
            u, _, vh = torch.linalg.svd(x, full_matrices=False)
            return u @ vh

    A rule calls it on its values. It then runs in the step, on real tensors of shape
    (matrices, rows, columns) that hold the matrices of several parameters, so it must treat each
    matrix alone. Its other arguments are constants or fields. Outside a rule, it takes real
    tensors as stacks over the last two dimensions.
    """

    @functools.wraps(function)
    def marked(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, Traced) for x in (*args, *kwargs.values())):
            return _traced(function, args, kwargs)
        return _on_tensors(function, args, kwargs)

    return marked


@dataclass(frozen=True)
class _FloatField:
    """Stands for a field among a call's arguments, so that a new value compiles nothing."""

    slot: int


@dataclass(frozen=True)
class _Stack:
    index: int


@dataclass(frozen=True)
class MatrixCall:
    """A user's matrix function with its arguments. It may overwrite the stacks that it is given."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    has_solver: bool = False

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", self.function))

    def given(self, floats: Any) -> MatrixCall:
        """With the values that a group's fields have now, by slot."""
        args, kwargs = _filled((self.args, self.kwargs), _FloatField, lambda x: floats[x.slot])
        return MatrixCall(self.function, args, kwargs, self.has_solver)

    def __call__(self, *stacks: Tensor) -> Any:
        args, kwargs = _filled((self.args, self.kwargs), _Stack, lambda x: stacks[x.index])
        count = len(stacks[0])
        with Solvers() if self.has_solver else nullcontext():
            returned = self.function(*args, **dict(kwargs))
        for x in listed(returned) or [returned]:
            is_stack = isinstance(x, Tensor) and 1 <= x.dim() <= 3 and len(x) == count
            if not is_stack or x.is_complex():
                found = f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x)
                raise RuleError(
                    f"the matrix function {self.name} must return a real matrix, vector or number "
                    f"for each of its {count} matrices, but returned {found}"
                )
        return returned


def listed(returned: Any) -> Sequence[Any]:
    return returned if isinstance(returned, tuple | list) else [returned]


def _filled(value: Any, kind: type, fill: Callable[[Any], Any]) -> Any:
    if type(value) is tuple:
        return tuple([_filled(x, kind, fill) for x in value])
    return fill(value) if type(value) is kind else value


def _like(returned: Any, results: Sequence[Any]) -> Any:
    """A named tuple stays one, such as PyTorch's decompositions return."""
    if not isinstance(returned, tuple | list):
        return results[0]
    return getattr(returned, "_make", type(returned))(results)


def _on_tensors(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    given = (x[None] for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
    if (first := next((x for x in given if x.dim() >= 3), None)) is None:
        refuse(f"{MatrixCall(function, (), ()).name} needs a matrix or a stack of matrices")
    outer, stacks = first.shape[:-2], list[Tensor]()

    def stacked(x: Any) -> Any:
        if not isinstance(x, Tensor) or x[None].shape[:-1][: len(outer)] != outer:
            return x
        stacks.append(x[None].flatten(0, len(outer) - 1).clone())
        return _Stack(len(stacks) - 1)

    named = tuple((name, stacked(x)) for name, x in kwargs.items())
    returned = MatrixCall(function, tuple(map(stacked, args)), named)(*stacks)
    results = [x.to(first.dtype).unflatten(0, outer)[0] for x in listed(returned)]
    return _like(returned, results)


def _traced(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    trace, operands = current_trace(), list[Symbolic]()
    call = MatrixCall(function, _frozen(args, operands), _frozen([*kwargs.items()], operands))
    is_of_p = [(x.rank, x.extent) for x in operands] == [(None, Extent.ELEMENT)]
    trace.needs_matrix |= is_of_p
    if all(x.own_rank < 2 for x in operands):
        refuse(f"the matrix function {call.name} needs a matrix: test p.ndim first")
    shape, shapes = trace.ask("shape"), tuple(map(own_shape, operands))
    if is_of_p and (len(shape) < 2 or trace.traits["is_complex"] or not math.prod(shape)):
        return results_of(call, operands, [matrix_of(operands[0])])[0]  # refused, or never called
    floats = {x.slot: x.value for x in trace.inputs.values()}
    try:
        with untraced():
            returned, has_solver = _tried(call.given(floats), shapes, trace.dtype)
    except RuleError as error:
        raise trace.refusal(error) from None
    call = replace(call, has_solver=has_solver)
    return _like(returned, results_of(call, operands, [x.shape[1:] for x in listed(returned)]))


def _frozen(value: Any, operands: list[Symbolic]) -> Any:
    if type(value) in (tuple, list):
        return tuple(_frozen(x, operands) for x in value)
    trace = current_trace()
    if isinstance(value, Symbolic) and value.extent > Extent.TENSOR:
        operands.append(value)
        return _Stack(len(operands) - 1)
    if isinstance(value, Symbolic) and (field := trace.inputs.get(value.node)):
        if field.value is None:
            refuse("a matrix function takes fields as Python numbers, and not as tensors on a GPU")
        return _FloatField(field.slot)
    if isinstance(value, Symbolic) and (known := trace.number(value.node)) is not None:
        return (bool if value.is_mask else float if value.dtype.is_floating_point else int)(known)
    if isinstance(value, Traced | Tensor) or not isinstance(value, Hashable):
        refuse(
            "beside matrices, a matrix function takes only constants, fields, sizes and tuples of "
            "those: compute from the fields inside it, and with other values before or after it"
        )
    return value


@functools.lru_cache(64)
def _tried(call: MatrixCall, shapes: Shapes, dtype: torch.dtype) -> tuple[Any, bool]:
    """Its results on meta tensors, and whether it calls a solver."""

    def results(count: int, device: str) -> Any:
        eyes = (torch.eye(*x[:2], dtype=dtype, device=device) for x in shapes)
        stacks = [(x if len(its) > 1 else x[0]) for x, its in zip(eyes, shapes, strict=True)]
        returned = call(*(x.expand(count, *x.shape).clone() for x in stacks))
        return _like(returned, [x.to("meta") for x in listed(returned)])

    try:
        with torch.no_grad(), Solvers() as solvers:
            try:
                # A stack of one is a case of its own, to squeeze() and to broadcasting.
                returned, alone = results(2, "meta"), results(1, "meta")
                is_mixed = not is_library(call.function) and mixing_operation(call, shapes, dtype)
            except NotImplementedError:  # an operation without a meta kernel
                returned, alone, is_mixed = results(2, "cpu"), results(1, "cpu"), None
    except RuleError:
        raise
    except Exception as error:
        raise RuleError(
            f"the matrix function {call.name}, tried on meta tensors of shape "
            f"{' and '.join(str((2, *x)) for x in shapes)}, raised {type(error).__name__}: {error}"
        ) from error
    if is_mixed or [x.shape[1:] for x in listed(returned)] != [x.shape[1:] for x in listed(alone)]:
        raise RuleError(
            f"the matrix function {call.name} gets the matrices of several parameters, and its "
            f"{is_mixed or 'result'} mixes them: reduce with dim=(-2, -1), keepdim=True"
        )
    return returned, solvers.was_used
