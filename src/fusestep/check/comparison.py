"""A few steps of one rule on a device, beside the oracle."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fusestep.backends.choice import backend
from fusestep.check.oracle import Oracle, wide
from fusestep.compiler.cache import compile_rule
from fusestep.compiler.compiled import CompiledRule
from fusestep.optim.optimizer import Optimizer
from fusestep.parameters.layout import layout_of
from fusestep.rules.newton_schulz import fastest_dtype

Shape = tuple[int, ...]

# Enough for several threads and for whole tiles; a stack with ragged edges; and a vector.
MATRIX, STACK, VECTOR = (260, 256), (3, 33, 45), (257,)

_GRADIENT_SIZES = (1.0, 4.0, 0.5, 2.0)  # unequal, or Adam would not notice a lack of clipping
_WEIGHT_SIZE = 0.02  # so that a weight's rounding does not hide the update


@dataclass(frozen=True)
class Comparison:
    rule: type[Optimizer]
    options: Mapping[str, Any] = field(default_factory=dict)
    shapes: tuple[Shape, ...] = (MATRIX, STACK, VECTOR)
    dtype: torch.dtype = torch.float32
    tolerance: float | None = None  # as a share of a tensor's largest update
    sparse: bool = False
    captured: bool = False

    def error(self, device: torch.device) -> float:
        """The largest of any weight, as a share of what is allowed."""
        generator = torch.Generator().manual_seed(0)
        drawn = [torch.randn(x, generator=generator) * _WEIGHT_SIZE for x in self.shapes]
        params = [x.to(self.dtype).to(device).requires_grad_() for x in drawn]
        optimizer = self.rule(params, **self.options)
        oracle = Oracle(optimizer)
        start = [oracle[param].clone() for param in params]
        step: Callable[[], object] = optimizer.step
        with backend("cpu" if device.type == "cpu" else "gpu"):
            for count, size in enumerate(_GRADIENT_SIZES):
                grads = [self._gradient(x, size, generator, optimizer) for x in self.shapes]
                for param, grad in zip(params, grads, strict=True):
                    _give(param, grad)
                if self.captured and count == 1:
                    step = _captured(step)
                step()
                oracle.step(lazy_rows(optimizer))
        tolerance = self.tolerance or _usual_tolerance(optimizer, device)
        actual, expected = map(wide, optimizer.master_weights()), oracle.params.values()
        each = zip(start, actual, expected, strict=True)
        return float(torch.stack([self._share(*x, tolerance) for x in each]).max())  # keeps a NaN

    def _gradient(
        self, shape: Shape, size: float, generator: torch.Generator, optimizer: Optimizer
    ) -> Tensor:
        """Not near zero, where a quotient or a sign would magnify rounding errors."""
        noise = torch.rand(shape, generator=generator) - 0.5
        values = ((noise + noise.sign() / 2) * size).to(self.dtype)
        if not self.sparse:
            return values
        ids = (torch.rand(1, shape[0], generator=generator) ** 4 * shape[0]).long()  # many repeats
        grad = torch.sparse_coo_tensor(ids, values, shape, check_invariants=True)
        return grad if optimizer.param_groups[0]["sum_duplicates"] else grad.coalesce()

    def _share(self, start: Tensor, actual: Tensor, expected: Tensor, tolerance: float) -> Tensor:
        bits = self.options.get("master_bits")
        spacing = 2.0 ** (9 - bits) if bits else torch.finfo(self.dtype).eps
        rounding = len(_GRADIENT_SIZES) * spacing * torch.maximum(start.abs(), expected.abs())
        allowed = tolerance * (expected - start).abs().max() + rounding
        return torch.where(actual == expected, 0, (actual - expected).abs() / allowed).max()


def _give(param: Tensor, grad: Tensor) -> None:
    """A dense gradient stays in its place, for a graph. A stack's is not aligned."""
    if grad.is_sparse:
        param.grad = grad.to(param.device, copy=True)
        return
    if param.grad is None:
        offset = int(param.dim() > 2)
        param.grad = param.new_empty(offset + param.numel())[offset:].view(param.shape)
    param.grad.copy_(grad)


def _captured(step: Callable[[], object]) -> Callable[[], object]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def _usual_tolerance(optimizer: Optimizer, device: torch.device) -> float:
    """Chains of matrix products magnify rounding, and by default they may be in bfloat16."""
    if not _compiled(optimizer).has_matrices:
        return 1e-4
    return 0.1 if fastest_dtype(device) == torch.bfloat16 else 1e-3


def lazy_rows(optimizer: Optimizer) -> dict[Tensor, Tensor]:
    """Those that the sparse gradients list, if the rule leaves the others alone."""
    grads = ((x.param, x.param.grad) for x in optimizer._members())
    sparse = {param: grad for param, grad in grads if grad is not None and grad.is_sparse}
    is_lazy = sparse and _compiled(optimizer, sparse=True).lazy
    return {param: grad.coalesce().indices()[0] for param, grad in sparse.items() if is_lazy}


def _compiled(optimizer: Optimizer, sparse: bool = False) -> CompiledRule:
    member = optimizer._members()[0]
    key = layout_of(member.param, member.settings, {}).key
    return compile_rule(member.settings, replace(key, sparse=sparse))
