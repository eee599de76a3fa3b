"""The families of kernels, the comparisons that cover each, and what they find."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch

from fusestep.backends.cpu import inspection
from fusestep.check.comparison import MATRIX, STACK, VECTOR, Comparison
from fusestep.check.foreign import ForeignComparison
from fusestep.check.foreign_classes import Class
from fusestep.host import pool
from fusestep.optim.optimizer import Optimizer
from fusestep.rules.adagrad import RowwiseAdagrad
from fusestep.rules.adam import AdamW, SparseAdam
from fusestep.rules.factored import Adafactor
from fusestep.rules.layerwise import Lamb
from fusestep.rules.muon import Muon
from fusestep.rules.projected import SOAP, GaLoreAdamW
from fusestep.rules.yellowfin import GlobalYellowFin

Families = Mapping[str, Sequence[Comparison | ForeignComparison]]

_GRAPH = "captured graph"


class Finding(NamedTuple):
    status: Literal["ok", "refused", "wrong", "failed"]
    note: str


def host_support() -> list[str]:
    """Without either of these a step gives the same result, but takes longer."""
    guard = "compiled" if inspection.compiled_loops() else "in Python, so many tensors take longer"
    threads = f"PyTorch's own pool of {pool.team()}" if pool.is_in_use() else "one, without a pool"
    return [f"guard: {guard}", f"threads: {threads}"]


class Langevin(Optimizer):
    """No shipped rule draws random numbers."""

    def update(self, p: torch.Tensor, g: torch.Tensor) -> None:
        p -= 0.01 * (g * torch.rand_like(g) + torch.randn_like(g))


def shipped(device: torch.device) -> Families:
    narrow = Comparison(AdamW, {"lr": 0.1}, dtype=torch.bfloat16, tolerance=0.02)
    int8 = {"lr": 0.1, "state_dtype": torch.int8, "master_bits": 24}
    matrices = (96, 64), (96, 64), (45, 130), STACK  # two of a shape, to be batched
    families = {
        "dense": [Comparison(AdamW), Comparison(AdamW, dtype=torch.float64, tolerance=1e-10)],
        "row reductions": [Comparison(RowwiseAdagrad)],
        "column reductions": [Comparison(Adafactor, shapes=(MATRIX, STACK))],
        "norms and totals": [
            Comparison(Lamb, {"lr": 0.1, "max_grad_norm": 1.0}),
            Comparison(GlobalYellowFin, shapes=(MATRIX,)),
        ],
        "sparse": [Comparison(SparseAdam, shapes=((300, 64), (70, 45)), sparse=True)],
        "narrow storage": [
            narrow,
            replace(narrow, dtype=torch.float16),
            replace(narrow, options=int8, tolerance=0.05),
        ],
        "matrices": [
            Comparison(Muon, shapes=matrices),
            Comparison(Muon, {"ns_dtype": torch.float32}, matrices, tolerance=1e-3),
        ],
        "matrix state": [
            Comparison(
                SOAP,
                {"lr": 0.1, "precondition_frequency": 2},
                ((6, 6), (6, 6), VECTOR),
                tolerance=0.01,
            ),
            Comparison(
                GaLoreAdamW, {"lr": 0.1, "rank": 3}, ((96, 64), (45, 130), STACK), tolerance=0.01
            ),
        ],
        "random numbers": [Comparison(Langevin)],
        _GRAPH: [Comparison(AdamW, {"max_grad_norm": 1.0}, captured=True)],
    }
    return _for_device(families, device)


def of_rule(rule: Class, options: Mapping[str, Any], device: torch.device) -> Families:
    if not issubclass(rule, Optimizer):
        fused = ForeignComparison(rule, options)
        return {
            "fused": [fused, replace(fused, dtype=torch.float64)],
            "fused matrices": [replace(fused, shapes=(MATRIX, (45, 130)))],
            "fused in bfloat16": [replace(fused, dtype=torch.bfloat16)],
        }
    matrix, stack = Comparison(rule, options, (MATRIX,)), STACK
    if any(isinstance(x.shape, tuple) for x in rule._states.values()):
        # A factor's eigenvectors are arbitrary unless it has full rank, and eigenvalues far apart.
        matrix = replace(matrix, shapes=((6, 6),))
        stack = (3, 6, 6) if getattr(rule, "matrix_view", None) == "stack" else (6, 2, 3)
    split = {**options, "master_bits": 32, "state_dtype": torch.float32}
    families = {
        "dense": [matrix, replace(matrix, dtype=torch.float64, tolerance=1e-8)],
        "three dimensions": [replace(matrix, shapes=(stack,))],
        "one dimension": [replace(matrix, shapes=(VECTOR,))],
        "sparse": [replace(matrix, shapes=((300, 64),), sparse=True)],
        "narrow storage": [replace(matrix, options=split, dtype=torch.bfloat16)],
        _GRAPH: [replace(matrix, captured=True)],
    }
    return _for_device(families, device)


def _for_device(families: Families, device: torch.device) -> Families:
    return {name: x for name, x in families.items() if name != _GRAPH or device.type == "cuda"}


def examine(
    family: Sequence[Comparison | ForeignComparison], device: torch.device, may_refuse: bool
) -> Finding:
    """A user's rule `may_refuse` tensors that it is not meant for, with a `ValueError`."""
    errors = []
    for comparison in family:
        name = comparison.rule.__name__
        try:
            errors.append(comparison.error(device))
        except Exception as error:  # the other families are still worth knowing
            is_refusal = may_refuse and isinstance(error, ValueError)
            message = " ".join(str(error).split())
            return Finding(
                "refused" if is_refusal else "failed", f"{type(error).__name__}: {message}"
            )
        if not errors[-1] <= 1:
            return Finding("wrong", f"{name}'s error is {errors[-1]:.3g} times what is allowed")
    names = ", ".join(dict.fromkeys(x.rule.__name__ for x in family))
    return Finding("ok", f"{names}: the largest error is {max(errors):.1%} of what is allowed")
