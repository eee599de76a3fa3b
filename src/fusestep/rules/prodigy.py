"""Prodigy, which estimates its own rate from how far the weights have come."""

import math
from typing import Annotated

import torch
from torch import Tensor

from fusestep.language.fields import Float, Fraction, Positive, Range
from fusestep.language.positions import positions
from fusestep.language.reductions import total
from fusestep.language.states import State
from fusestep.optim.optimizer import Optimizer

Count = Annotated[Tensor, State(per="all", nonnegative=True, shown_as=int)]
Shared = Annotated[Tensor, State(per="all", shown_as=float)]
Distance = Annotated[Tensor, State(per="all", start="d0", nonnegative=True, shown_as=float)]
Estimate = Annotated[Tensor, State(per="all", start="d0", shown_as=float)]


class Prodigy(Optimizer):
    """Adam that finds its own rate d, as in the prodigyopt package.

        γ = lr·d;  m ← β1·m + (1 − β1)·d·g;  v ← β2·v + (1 − β2)·d²·g²;  s ← β3·s + (d / d0)·γ·g
        N ← β3·N + (d / d0)·γ·Σ g·(p0 − p);  d ← the greatest d_coef·N / Σ|s| so far
        p ← (1 − γ·weight_decay)·p − γ·m / (√v + d·eps)        (Σ spans all tensors; p0 starts as p)

    Mishchenko and Defazio, "Prodigy: an expeditiously adaptive parameter-free learner" (2024). Use
    it when you cannot tune a rate: leave `lr=1`, and read the estimate from `optimizer.d`. With
    16-bit weights, `master_bits=32` keeps the first steps, which are far below their spacing.
    Unlike upstream, a group with `lr=0` stays as it is, groups may have any rates, and the gradient
    is not overwritten. Shards are always summed over, so `fsdp_in_use` changes nothing. With
    `slice_p=n`, Σ takes every nth element as upstream, but `s` and `p0` keep their full size.
    Under int8 state, m and v stay in bfloat16, since d would compound their errors.
    """

    lr: Float = 1.0
    betas: tuple[Float, Float] = (0.9, 0.999)
    beta3: Fraction | None = None
    eps: Positive = 1e-8
    weight_decay: Float = 0
    decouple: bool = True
    use_bias_correction: bool = False
    safeguard_warmup: bool = False
    d0: Positive = 1e-6
    d_coef: Positive = 1.0
    growth_rate: Annotated[Float, Range(gt=0, finite=False)] = math.inf
    fsdp_in_use: bool = False
    slice_p: Annotated[int, Range(ge=1)] = 1

    def update(
        self,
        p: Tensor,
        g: Tensor,
        step: Tensor,
        s: Annotated[Tensor, State(saved_every="slice_p")],
        p0: Annotated[Tensor, State(saved_every="slice_p", weights=True)],
        exp_avg: Annotated[Tensor, State(coded=False)],
        exp_avg_sq: Annotated[Tensor, State(coded=False, nonnegative=True)],
        k: Count,
        d: Distance,
        d_max: Distance,
        d_numerator: Shared,
        d_denom: Shared,
        d_hat: Estimate,
    ) -> None:
        beta1, beta2 = self.betas
        beta3, rate = beta2**0.5 if self.beta3 is None else self.beta3, d * self.lr
        if self.use_bias_correction:
            rate = rate * torch.sqrt(1 - beta2 ** (k + 1)) / (1 - beta1 ** (k + 1))
        if self.weight_decay and not self.decouple:
            g = g + self.weight_decay * p

        learns = (rate != 0).double()  # a group whose rate is zero takes no part
        if beta1:
            exp_avg.lerp_(d * g, learns * (1 - beta1))
        exp_avg_sq.lerp_((d * g).square(), learns * (1 - beta2))
        s.mul_(1 - learns * (1 - beta3))
        s += learns * d / self.d0 * (d if self.safeguard_warmup else rate) * g
        progress = g * (p0 - p)
        if self.slice_p > 1:
            is_left_out = positions(p, self.slice_p) != 0
            s.masked_fill_(is_left_out, 0)
            progress.masked_fill_(is_left_out, 0)
        numerator = beta3 * d_numerator + total(d / self.d0 * rate * progress.sum())
        denominator = total(learns * s.abs().sum())

        moves, estimate = denominator != 0, self.d_coef * numerator / denominator
        grown = torch.where(d == self.d0, torch.maximum(d, estimate), d) * self.growth_rate
        d_max.copy_(torch.where(moves, torch.maximum(d_max, estimate), d_max))
        d.copy_(torch.where(moves, torch.minimum(d_max, grown), d))
        for state, new in ((d_numerator, numerator), (d_denom, denominator), (d_hat, estimate)):
            state.copy_(torch.where(moves, new, state))
        k += moves

        rate = moves * rate
        if self.weight_decay and self.decouple:
            p *= 1 - rate * self.weight_decay
        p -= rate * (exp_avg if beta1 else d * g) / (exp_avg_sq.sqrt() + d * self.eps)

    @property
    def d(self) -> Tensor:
        """The estimate so far, on the device. The rate of a step is `lr` times this."""
        entries = (self.state.get(x, {}) for group in self.param_groups for x in group["params"])
        found = next((entry["d"] for entry in entries if "d" in entry), self.param_groups[0]["d0"])
        return torch.as_tensor(found, dtype=torch.float64).clone()
