"""Runs a matrix function on a stack, and checks beforehand that a parameter can go through it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fusestep import torch_private
from fusestep.compiler.compiled import CompiledRule
from fusestep.compiler.program import MatrixStage
from fusestep.compiler.settings import Settings
from fusestep.language.matrices import MatrixCall
from fusestep.language.trace import RuleError
from fusestep.parameters.members import Member

# Bytes of scratch memory for the arguments of one wave, on each rank, unless one tensor needs more.
_BUDGETS = {"cpu": 16 << 20}
_GPU_BUDGET = 256 << 20
_SMALL = 1 << 17  # elements of a matrix that one thread multiplies better than several
_FOR_A_THREAD = 1 << 18  # elements of small matrices at a time, which stay in its cache
_ALIGNMENT = 16  # bytes; on some CPUs, a product of less aligned operands rounds differently

_ELSEWHERE = "give it to AdamW, as MuonAdamW does"


def budget_on(device: torch.device) -> int:
    return _BUDGETS.get(device.type, _GPU_BUDGET)


def apply(stacks: Iterable[tuple[MatrixCall, Tensor]], device: torch.device) -> None:
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        for call, stack in stacks:
            _apply(call, stack)


def _apply(call: MatrixCall, stack: Tensor) -> None:
    """Replaces the matrices by the function's result.

    On a CPU, a product rounds differently when its threads outnumber its matrices. So a large
    matrix always goes alone, and small ones in multiples of the threads, filled up with copies.
    A matrix then has the same bits whatever else is stepped with it.
    """
    size, multiple = math.prod(stack.shape[1:]), 1
    if not stack.is_cpu:
        most = max(budget_on(stack.device) // (size * stack.itemsize), 1)
    elif size > _SMALL:
        most = 1
    else:
        multiple = torch.get_num_threads()
        most = multiple * (_FOR_A_THREAD // size)
    for some in stack.split(most) if len(stack) > most else [stack]:
        spare = -len(some) % multiple
        if spare or (stack.is_cpu and some.data_ptr() % _ALIGNMENT):
            result = call(torch.cat([some, *[some[:1]] * spare]))[: len(some)]
        else:
            result = call(some[:])  # a view of its own, since the function may change its strides
        if result.untyped_storage().data_ptr() != some.untyped_storage().data_ptr():
            some.copy_(result)
        elif not (result.is_set_to(some) and result.dtype == some.dtype):
            some.copy_(result.clone())


def stack_shape(shape: Sequence[int], stacked: bool) -> tuple[int, int, int]:
    """The numbers of matrices, rows and columns in a tensor of this shape."""
    if stacked and len(shape) > 2:
        return math.prod(shape[:-2]), shape[-2], shape[-1]
    return 1, math.prod(shape[:1]), math.prod(shape[1:])


def check_is_matrix(member: Member) -> None:
    param = member.param
    if torch_private.is_fsdp1_shard(param):
        raise ValueError(
            f"{member.title}: FSDP1 has flattened and cut it, and a matrix function needs the "
            "whole matrix: use FSDP2 (fully_shard)"
        )
    if not torch.nn.parameter.is_lazy(param) and (param.dim() < 2 or param.is_complex()):
        raise ValueError(
            f"{member.title} is {param.dtype} of shape {tuple(param.shape)}, and a matrix function "
            f"needs a real matrix: {_ELSEWHERE}"
        )


def check(member: Member, compiled: CompiledRule) -> None:
    """Before the first write. Tries each function on meta tensors of the member's shape."""
    stages = compiled.program.matrix_stages
    if not stages or member.is_placeholder:
        return
    check_is_matrix(member)
    if compiled.program.walk.is_sparse:
        raise ValueError(
            f"{member.title} has a sparse gradient or a mask of rows, and a matrix function needs "
            f"every row: {_ELSEWHERE}"
        )
    _, rows, columns = stack_shape(member.param.shape, compiled.stacked)
    for stage in stages if member.param.numel() else ():
        _check_floats(stage.call, member.settings)
        try:
            _try(stage.call.given(member.settings.floats), (2, rows, columns), stage.buffer.dtype)
        except RuleError as error:
            raise RuleError(f"{member.title}: {error}") from None
        except Exception as error:
            raise RuleError(
                f"{member.title}: the matrix function {stage.call.name}, tried on meta tensors of "
                f"shape {(2, rows, columns)}, raised {type(error).__name__}: {error}"
            ) from error


def _check_floats(call: MatrixCall, settings: Settings) -> None:
    is_remote = [float(slot in settings.remote) for slot in range(len(settings.floats))]
    if call.given(is_remote) != call.given([0.0] * len(is_remote)):
        raise ValueError(
            f"{settings.rule.__name__}: the matrix function {call.name} takes its fields as Python "
            "numbers, so they cannot be tensors on a GPU"
        )


@functools.lru_cache(1024)
def _try(call: MatrixCall, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    # An operation without a meta kernel may well have a real one, whose result is checked too.
    with torch.no_grad(), contextlib.suppress(NotImplementedError):
        call(torch.empty(shape, dtype=dtype, device="meta"))


def flops(stage: MatrixStage, member: Member, stacked: bool) -> int:
    """Those of the function's matrix products, for the whole tensor."""
    shape, call = stack_shape(member.param.shape, stacked), stage.call.given(member.settings.floats)
    return _flops(call, shape, stage.buffer.dtype) if member.param.numel() else 0


@functools.lru_cache(1024)
def _flops(call: MatrixCall, shape: tuple[int, ...], dtype: torch.dtype) -> int:
    from torch.utils.flop_counter import FlopCounterMode  # which imports Triton

    with FlopCounterMode(display=False) as counter:
        _try.__wrapped__(call, shape, dtype)
    return int(counter.get_total_flops())
