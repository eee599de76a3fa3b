"""A few steps of another library's class, fused, beside its plain steps."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.check.comparison import MATRIX, STACK, VECTOR, Shape
from fusestep.check.foreign_classes import Class
from fusestep.fusing.fusion import fuse

_STEPS = 4
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-3, torch.bfloat16: 0.05}  # of the mean move


def built(rule: Class, params: list[Any], options: Mapping[str, Any]) -> torch.optim.Optimizer:
    optimizer = rule(params, **options)
    getattr(optimizer, "train", list)()  # as the schedule-free ones need
    return optimizer


@dataclass(frozen=True)
class ForeignComparison:
    rule: Class
    options: Mapping[str, Any] = field(default_factory=dict)
    shapes: tuple[Shape, ...] = (MATRIX, STACK, VECTOR)
    dtype: torch.dtype = torch.float32

    def error(self, device: torch.device) -> float:
        """As a share of what is allowed. A `ValueError` says that the plain class refuses these."""
        try:
            start, plain = self._run(device, is_fused=False)
            _, nudged = self._run(device, is_fused=False, nudge=torch.finfo(self.dtype).eps)
        except Exception as error:
            raise ValueError(f"its plain step raises {type(error).__name__}: {error}") from error
        _, fused = self._run(device, is_fused=True)
        # Signs and chains of products magnify rounding. The plain class shows by how much.
        moved, spread = ((x - plain).abs().nanmean() for x in (start, nudged))
        allowed = _TOLERANCES[self.dtype] * moved
        differences = torch.where(
            (fused == plain) | (fused.isnan() & plain.isnan()), 0, fused - plain
        )
        return float(differences.abs().mean() / (allowed + 10 * spread + 1e-300))

    def _run(self, device: torch.device, is_fused: bool, nudge: float = 0) -> tuple[Tensor, Tensor]:
        """All weights, before and after."""
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        drawn = [(torch.randn(x) * 0.02).to(device, self.dtype) for x in self.shapes]
        params = [torch.nn.Parameter(x.clone()) for x in drawn]
        optimizer = built(self.rule, params, self.options)
        step = (fuse(optimizer, always=True) if is_fused else optimizer).step

        def closure() -> Any:
            for param, noise in zip(params, noises, strict=True):
                param.grad = (param.detach() + noise) * (1 + nudge)
            return sum((x.grad * x.grad).sum() / 2 for x in params if x.grad is not None)

        for _ in range(_STEPS):
            noises = [torch.randn(x.shape).to(x) for x in params]
            closure()
            step(closure)
        return _flat(drawn), _flat(params)


def _flat(tensors: list[Any]) -> Tensor:
    return torch.cat([x.detach().cpu().double().flatten() for x in tensors])
