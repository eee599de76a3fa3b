"""Tries a matrix function on meta tensors, to check a parameter beforehand or to count FLOPs."""

from __future__ import annotations

import contextlib
import functools
from itertools import product

import torch

from fusestep.compiler.program import MatrixStage, Program
from fusestep.compiler.settings import Settings
from fusestep.host import wrappers
from fusestep.language.matrices import MatrixCall
from fusestep.language.shapes import stack_shape
from fusestep.language.trace import RuleError
from fusestep.parameters.members import Member

_ELSEWHERE = "give it to AdamW, as MuonAdamW does"


def check_is_matrix(member: Member) -> None:
    param = member.param
    if wrapper := wrappers.flattener(param):
        raise ValueError(
            f"{member.title}: {wrapper.name} has flattened and cut it, and a matrix function needs "
            "the whole matrix: use FSDP2 (fully_shard)"
        )
    if not torch.nn.parameter.is_lazy(param) and (param.dim() < 2 or param.is_complex()):
        raise ValueError(
            f"{member.title} is {param.dtype} of shape {tuple(param.shape)}, and a matrix function "
            f"needs a real matrix: {_ELSEWHERE}"
        )


def check(member: Member, program: Program, stacked: bool) -> None:
    """Before the first write. Tries each function on meta tensors of the member's shape."""
    stages = program.matrix_stages
    if not stages or member.is_placeholder:
        return
    check_is_matrix(member)
    if program.walk.is_sparse:
        raise ValueError(
            f"{member.title} has a sparse gradient or a mask of rows, and a matrix function needs "
            f"every row: {_ELSEWHERE}"
        )
    _, rows, columns = stack_shape(member.param.shape, stacked)
    # A stack of one is a case of its own, to squeeze() and to broadcasting.
    shapes = [(count, rows, columns) for count in (2, 1) if member.param.numel()]
    for stage, shape in product(stages, shapes):
        _check_floats(stage.call, member.settings)
        try:
            _try(stage.call.given(member.settings.floats), shape, stage.buffer.dtype)
        except RuleError as error:
            raise RuleError(f"{member.title}: {error}") from None
        except Exception as error:
            raise RuleError(
                f"{member.title}: the matrix function {stage.call.name}, tried on meta tensors of "
                f"shape {shape}, raised {type(error).__name__}: {error}"
            ) from error


def _check_floats(call: MatrixCall, settings: Settings) -> None:
    is_remote = [float(slot in settings.remote) for slot in range(len(settings.floats))]
    if call.given(is_remote) != call.given([0.0] * len(is_remote)):
        raise ValueError(
            f"{settings.rule.__name__}: the matrix function {call.name} takes its fields as Python "
            "numbers, so they cannot be tensors on a GPU"
        )


@functools.lru_cache(64)
def _try(call: MatrixCall, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    # An operation without a meta kernel may well have a real one, whose result is checked too.
    with torch.no_grad(), contextlib.suppress(NotImplementedError):
        call(torch.empty(shape, dtype=dtype, device="meta"))
        call.refuse_mixing(shape, dtype)


def flops(stage: MatrixStage, member: Member, stacked: bool) -> int:
    """Those of the function's matrix products, for the whole tensor."""
    shape, call = stack_shape(member.param.shape, stacked), stage.call.given(member.settings.floats)
    return _flops(call, shape, stage.buffer.dtype) if member.param.numel() else 0


@functools.lru_cache(64)
def _flops(call: MatrixCall, shape: tuple[int, ...], dtype: torch.dtype) -> int:
    from torch.utils.flop_counter import FlopCounterMode  # which imports Triton

    with FlopCounterMode(display=False) as counter:
        _try.__wrapped__(call, shape, dtype)
    return int(counter.get_total_flops())
