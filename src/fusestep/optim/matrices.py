"""Refuses the parameters that a rule's work on matrices cannot serve."""

from __future__ import annotations

import torch

from fusestep.compiler.compiled import CompiledRule
from fusestep.host import wrappers
from fusestep.parameters.members import Member

_ELSEWHERE = "give it to AdamW, as MuonAdamW does"


def check_is_matrix(member: Member, least_rank: int = 2) -> None:
    param = member.param
    if wrapper := wrappers.flattener(param):
        raise ValueError(
            f"{member.title}: {wrapper.name} has flattened and cut it, and a matrix function needs "
            "the whole matrix: use FSDP2 (fully_shard)"
        )
    if not torch.nn.parameter.is_lazy(param) and (param.dim() < least_rank or param.is_complex()):
        raise ValueError(
            f"{member.title} is {param.dtype} of shape {tuple(param.shape)}, and a matrix function "
            f"needs a real matrix: {_ELSEWHERE}"
        )


def check(member: Member, compiled: CompiledRule) -> None:
    if member.is_placeholder or not compiled.has_matrices:
        return
    check_is_matrix(member, 2 * compiled.needs_matrix)
    if compiled.program.walk.is_sparse:
        raise ValueError(
            f"{member.title} has a sparse gradient or a mask of rows, and a matrix function needs "
            f"every row: {_ELSEWHERE}"
        )
