"""A parameter in its place in the optimizer, and the variant of the rule that it needs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any

import torch
from torch import Tensor

from fusestep.compiler.compilation import CacheKey, CompiledRule, compile_rule
from fusestep.compiler.program import Walk
from fusestep.compiler.settings import Settings
from fusestep.language.graph import BLOCK, F32, F64
from fusestep.runtime.errors import prefixed
from fusestep.runtime.shards import Sharding, is_sharded, local

_REAL_DTYPES = (F32, F64, torch.bfloat16, torch.float16)
DTYPES = (*_REAL_DTYPES, torch.complex64, torch.complex128, torch.complex32)

# Smaller or narrower tensors keep wide state: their scales would outweigh the saving.
MIN_BLOCKED_NUMEL = 4096
MIN_BLOCKED_WIDTH = BLOCK // 2


@dataclass(eq=False)
class Member:
    param: Tensor
    group: int
    ordinal: int
    name: str | None = None
    is_stand_in: bool = False

    @property
    def label(self) -> str:
        return f"parameter {self.ordinal if self.name is None else repr(self.name)}"

    @cached_property
    def sharding(self) -> Sharding | None:
        return Sharding.of(self.param)

    @property
    def device(self) -> torch.device:
        """Where its step runs and its scalars live. MPS has no float64."""
        device = local(self.param).device
        return torch.device("cpu") if device.type == "mps" else device

    def named_in_errors(self, settings: Settings) -> AbstractContextManager[None]:
        return prefixed(f"{settings.rule.__name__}: {self.label}")

    def check(self) -> None:
        param = self.param
        if param.dtype not in DTYPES or param.is_meta or param.layout != torch.strided:
            raise ValueError(
                "params must be dense floating-point or complex tensors with memory behind them, "
                f"got a {param.dtype} tensor with layout {param.layout} on {param.device}"
            )
        if self.sharding:
            self.sharding.check()

    def check_gradient(self, grad: Tensor) -> None:
        param = self.param
        if grad.layout not in (torch.strided, torch.sparse_coo):
            raise ValueError(f"its gradient has the layout {grad.layout}; use torch.sparse_coo")
        if grad.is_sparse and (self.sharding or not grad.sparse_dim()):
            raise ValueError("a sparse gradient needs a sparse dimension, and an unsharded table")
        if (self.sharding or is_sharded(grad)) and Sharding.of(grad) != self.sharding:
            raise ValueError(
                f"it is placed as {self.sharding}, but its gradient as {Sharding.of(grad)}; "
                "redistribute the gradient first"
            )
        mine, its = local(param), local(grad)
        same_kind = grad.dtype in DTYPES and grad.is_complex() == param.is_complex()
        if not same_kind or (mine.shape, mine.device) != (its.shape, its.device):
            raise ValueError(f"it is {_describe(mine)}, but its gradient is {_describe(its)}")

    def variant(
        self,
        settings: Settings,
        grad: Tensor | None = None,
        fits_blocks: bool = True,
        **flags: bool,
    ) -> CompiledRule:
        param, shape = self.param, self.param.shape
        dtype, width = param.dtype.to_real(), math.prod(shape[1:])
        case = CacheKey(dtype, dtype, param.is_complex(), **flags)
        if grad is not None:
            # Sparse rows are widened before they are summed.
            grad_dtype = case.compute_dtype if grad.is_sparse else grad.dtype.to_real()
            case = replace(case, grad_dtype=grad_dtype, sparse=grad.is_sparse)
        if settings["state_dtype"] != torch.int8:
            return compile_rule(settings, case)
        # Blocks lie within rows, so that sparse steps and sharding by rows never cut one.
        splits = [dim for _, dim in self.sharding.splits] if self.sharding else []
        if len(shape) > 1:
            fits = width >= MIN_BLOCKED_WIDTH and not any(splits)
        else:
            fits = not splits and compile_rule(settings, case).program.walk == Walk.FLAT
        fits &= fits_blocks and param.numel() >= MIN_BLOCKED_NUMEL
        ragged = len(shape) > 1 and width % BLOCK > 0
        return compile_rule(
            settings,
            replace(
                case,
                compact_dtype=torch.int8 if fits else case.compute_dtype,
                ragged=fits and ragged,
            ),
        )


def members_of(groups: Sequence[Mapping[str, Any]], start: int = 0) -> list[Member]:
    """Those of the groups from `start` on."""
    members: list[Member] = []
    ordinals = count(sum(len(group["params"]) for group in groups[:start]))
    for index, group in enumerate(groups[start:], start):
        names = group.get("param_names", ())
        for i, param in enumerate(group["params"]):
            members.append(
                Member(param, index, next(ordinals), names[i] if i < len(names) else None)
            )
    return members


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
