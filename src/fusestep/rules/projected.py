"""Rules that run Adam in another basis, which they find from the gradients."""

from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from fusestep.language.fields import Float, Range
from fusestep.language.matrices import matrix_function
from fusestep.language.states import State
from fusestep.optim.optimizer import Optimizer
from fusestep.rules.markers import Squares

Count = Annotated[int, Range(ge=1)]
Left = Annotated[Tensor, State(shape=("rows", "rows"))]
Right = Annotated[Tensor, State(shape=("columns", "columns"))]
LeftBasis = Annotated[Tensor, State(shape=("rows", "rows"), start="identity")]
RightBasis = Annotated[Tensor, State(shape=("columns", "columns"), start="identity")]

_LARGEST_NORM = 1e18  # of a gradient whose square float32 can hold


def _bounded(g: Tensor) -> Tensor:
    return g * torch.clamp(_LARGEST_NORM / g.norm(), max=1)


def _adam(rule: Any, g: Tensor, mean: Tensor, squares: Tensor) -> Tensor:
    beta1, beta2 = rule.betas
    mean.lerp_(g, 1 - beta1)
    squares.mul_(beta2).addcmul_(g, g, value=1 - beta2)
    return torch.div(mean, squares.sqrt() + rule.eps)


def _descend(rule: Any, p: Tensor, direction: Tensor, count: Tensor) -> None:
    beta1, beta2 = rule.betas
    correction = (1 - beta2**count).sqrt() / (1 - beta1**count) if rule.correct_bias else 1
    p -= rule.lr * correction * direction
    if rule.weight_decay:
        p *= 1 - rule.lr * rule.weight_decay


@matrix_function
def eigenvectors(factor: Tensor) -> Tensor:
    """As columns, that of the largest eigenvalue first."""
    vectors: Tensor = torch.linalg.eigh(factor).eigenvectors
    return vectors.flip(-1)


@matrix_function
def power_iteration(
    factor: Tensor, basis: Tensor, mean: Tensor, squares: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A better basis for the rows, and Adam's moments in it."""
    power = factor @ basis
    order = (basis * power).sum(-2, keepdim=True).argsort(dim=-1, descending=True, stable=True)
    better: Tensor = torch.linalg.qr(power.gather(-1, order.expand_as(power))).Q
    return better, better.mT @ (basis @ mean), squares.gather(-2, order.mT.expand_as(squares))


class SOAP(Optimizer):
    """Adam in the eigenbases of Shampoo's factors.

        G' = QLᵀ·G·QR;  m ← β1·m + (1 − β1)·G';  v ← β2·v + (1 − β2)·G'²
        p ← (1 − lr·weight_decay)·(p − lr·√(1 − β2^t)/(1 − β1^t)·QL·[m / (√v + eps)]·QRᵀ)
        L ← βs·L + (1 − βs)·G·Gᵀ;  R ← βs·R + (1 − βs)·Gᵀ·G

    Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam" (2024), as in the authors'
    code: the first step only finds the bases, and a power iteration then refines them every
    `precondition_frequency` steps. A negative `shampoo_beta` means β2. A side that is longer than
    `max_precond_dim` is not rotated. Unlike theirs, it takes a convolution as one matrix. Use it
    where a step's quality matters more than its time and memory.
    """

    lr: Float = 3e-3
    betas: tuple[Float, Float] = (0.95, 0.95)
    shampoo_beta: Annotated[Float, Range(lt=1)] | None = -1.0
    eps: Float = 1e-8
    weight_decay: Float = 0.01
    precondition_frequency: Count = 10
    max_precond_dim: Annotated[int, Range(ge=0)] = 10000
    _: KW_ONLY
    precondition_1d: bool = False
    normalize_grads: bool = False
    correct_bias: bool = True

    def update(
        self,
        p: Tensor,
        g: Tensor,
        step: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Squares,
        left: Left,
        left_basis: LeftBasis,
        right: Right,
        right_basis: RightBasis,
    ) -> None:
        on_left = p.ndim > (0 if self.precondition_1d else 1) and len(left) <= self.max_precond_dim
        on_right = p.ndim > 1 and len(right) <= self.max_precond_dim
        g = _bounded(g) if on_left or on_right else g
        matrices = [x[:, None] if on_left and p.ndim == 1 else x for x in (g, exp_avg, exp_avg_sq)]
        # The right side is the left side of the transpose.
        sides = [(left, left_basis, *matrices)] if on_left else []
        sides += [(right, right_basis, *(x.mT for x in matrices))] if on_right else []

        if step > 1:
            turned = left_basis.mT @ g if on_left else g
            turned = turned @ right_basis if on_right else turned
            direction = _adam(self, turned, exp_avg, exp_avg_sq)
            direction = left_basis @ direction if on_left else direction
            direction = direction @ right_basis.mT if on_right else direction
            if self.normalize_grads:
                direction = direction / (direction.square().mean().sqrt() + 1e-30)
            _descend(self, p, direction, step - 1)

        given = torch.as_tensor(
            -1 if self.shampoo_beta is None else self.shampoo_beta, dtype=torch.float64
        )
        beta = torch.where(given < 0, self.betas[1], given)
        for factor, basis, gradient, mean, squares in sides:
            factor.lerp_(gradient @ gradient.mT, 1 - beta)
            if step == 1:
                basis.copy_(eigenvectors(factor))
            elif (step - 1) % self.precondition_frequency == 0:
                refined = power_iteration(factor, basis, mean, squares)
                for old, new in zip((basis, mean, squares), refined, strict=True):
                    old.copy_(new)


@matrix_function
def singular_vectors(g: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """So many of the first on each side, as columns."""
    u, _, vh = torch.linalg.svd(g, full_matrices=False)
    return u[..., :rank], vh[..., :rank, :].mT


def _ranks(self: "GaLoreAdamW", rows: int, columns: int) -> tuple[int, int]:
    """Of the projections from the left and from the right. Zero stands for none."""
    shorter, longer = ("right", "left") if rows >= columns else ("left", "right")
    side = {"std": shorter, "reverse_std": longer}.get(self.proj_type, self.proj_type)
    rank = min(self.rank or 0, rows, columns)
    return rank * (side != "right"), rank * (side != "left")


def _projected(self: "GaLoreAdamW", rows: int, columns: int) -> tuple[int, int]:
    left, right = _ranks(self, rows, columns)
    return left or rows, right or columns


class GaLoreAdamW(Optimizer):
    """AdamW whose moments have a low rank, as `galore_torch.GaLoreAdamW`.

        every `update_proj_gap` steps:  P ← the first `rank` singular vectors of G's shorter side
        G' = G·P or Pᵀ·G;  m ← β1·m + (1 − β1)·G';  v ← β2·v + (1 − β2)·G'²
        p ← (1 − lr·weight_decay)·(p − lr·√(1 − β2^t)/(1 − β1^t)·scale·back(m / (√v + eps)))

    Zhao et al., "GaLore: Memory-Efficient LLM Training by Gradient Low-Rank Projection" (2024).
    A group without a `rank` is not projected, and neither is a vector. It takes a convolution as
    one matrix. Use it where Adam's state would not fit.
    """

    lr: Float = 1e-3
    betas: tuple[Float, Float] = (0.9, 0.999)
    eps: Float = 1e-6
    weight_decay: Float = 0.0
    correct_bias: bool = True
    no_deprecation_warning: bool = False  # the package's, which changes nothing
    _: KW_ONLY
    rank: Count | None = None
    update_proj_gap: Count = 200
    scale: Float = 1.0
    proj_type: Literal["std", "reverse_std", "left", "right", "full"] = "std"

    def update(
        self,
        p: Tensor,
        g: Tensor,
        step: Tensor,
        exp_avg: Annotated[Tensor, State(shape=_projected, wide=False)],
        exp_avg_sq: Annotated[Tensor, State(shape=_projected, wide=False, nonnegative=True)],
        left: Annotated[Tensor, State(shape=lambda x, r, c: (r, _ranks(x, r, c)[0]))],
        right: Annotated[Tensor, State(shape=lambda x, r, c: (c, _ranks(x, r, c)[1]))],
    ) -> None:
        on_left, on_right = ranks = _ranks(self, len(left), len(right)) if p.ndim > 1 else (0, 0)
        if not (on_left or on_right):
            return _descend(self, p, _adam(self, g, exp_avg, exp_avg_sq), step)
        g = _bounded(g)
        if (step - 1) % self.update_proj_gap == 0:
            first_left, first_right = singular_vectors(g, max(ranks))
            if on_left:
                left.copy_(first_left)
            if on_right:
                right.copy_(first_right)
        low = left.mT @ g if on_left else g
        direction = _adam(self, low @ right if on_right else low, exp_avg, exp_avg_sq)
        direction = left @ direction if on_left else direction
        direction = direction @ right.mT if on_right else direction
        return _descend(self, p, self.scale * direction, step)
