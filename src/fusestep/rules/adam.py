"""Adam and its relatives."""

from dataclasses import field
from typing import TYPE_CHECKING, Annotated

import torch
from torch import Tensor

from fusestep.language.fields import Decay, Float, NonNegative, Positive
from fusestep.language.states import State
from fusestep.optim.optimizer import Optimizer
from fusestep.rules.cautious import Switch, decay_cautiously, with_caution
from fusestep.rules.markers import Squares, Wide

Betas = tuple[Float, Float]


def average_moments(g: Tensor, mean: Tensor, square: Tensor, betas: Betas) -> None:
    mean.mul_(betas[0]).add_(g, alpha=1 - betas[0])  # type: ignore[arg-type]
    square.mul_(betas[1]).addcmul_((1 - betas[1]) * g, g)


def debiased_root(square: Tensor, beta: Float, step: Tensor) -> Tensor:
    return square.sqrt() * torch.rsqrt(1 - beta**step)


def decay(p: Tensor, g: Tensor, lr: Float, weight_decay: Float, decoupled: bool) -> Tensor:
    """Shrinks the parameter, or adds to the gradient. Returns the gradient to go on with."""
    if weight_decay and decoupled:
        p *= 1 - lr * weight_decay
    return g + weight_decay * p if weight_decay and not decoupled else g


class Adam(Optimizer, torch.optim.Adam):
    """Adam, as `torch.optim.Adam`.

        d = g + weight_decay·p;  m ← β1·m + (1 − β1)·d;  v ← β2·v + (1 − β2)·d²
        p ← p − lr·(m / (1 − β1^t)) / (√(v / (1 − β2^t)) + eps)

    With `amsgrad`, the greatest v so far stands in for v. Kingma and Ba, "Adam: a method for
    stochastic optimization" (2015). Use it as a first choice, or `AdamW` if you want decay.
    Unlike `torch.optim`'s, it takes sparse gradients, and updates the rows that they name.
    """

    lr: Float = 1e-3
    betas: Betas = (0.9, 0.999)
    eps: Float = 1e-8
    weight_decay: Float = 0
    amsgrad: bool = False
    decoupled_weight_decay: bool = field(default=False, kw_only=True)

    def update(
        self,
        p: Tensor,
        g: Tensor,
        step: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Squares,
        max_exp_avg_sq: Squares,
    ) -> None:
        beta1, beta2 = self.betas
        g = self._decay(p, g)
        average_moments(g, exp_avg, exp_avg_sq, self.betas)
        square = max_exp_avg_sq.clamp_(min=exp_avg_sq) if self.amsgrad else exp_avg_sq
        root = torch.sqrt(1 - beta2**step)  # moved to the scalars, which spares each element
        rate = self.lr * root / (1 - beta1**step)
        mean = self._direction(p, g, exp_avg)
        p.addcmul_(-rate, mean / (square.sqrt() + self.eps * root))

    def _decay(self, p: Tensor, g: Tensor) -> Tensor:
        return decay(p, g, self.lr, self.weight_decay, self.decoupled_weight_decay)

    def _direction(self, p: Tensor, g: Tensor, mean: Tensor) -> Tensor:
        return mean


class AdamW(Adam, torch.optim.AdamW):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`.

        p ← (1 − lr·weight_decay)·p, and then Adam's step on the plain gradient

    Loshchilov and Hutter, "Decoupled weight decay regularization" (2019). Use it for
    transformers. Unlike `torch.optim`'s, it takes sparse gradients. `caution` steps only where m
    agrees with the gradient, and `cautious_decay` shrinks only weights that the step does not grow.
    """

    weight_decay: Float = 1e-2
    decoupled_weight_decay: bool = field(default=True, init=False)
    caution: Switch = field(default=False, kw_only=True)
    cautious_decay: Switch = field(default=False, kw_only=True)

    def _decay(self, p: Tensor, g: Tensor) -> Tensor:
        return g if self.cautious_decay else super()._decay(p, g)

    def _direction(self, p: Tensor, g: Tensor, mean: Tensor) -> Tensor:
        mean = with_caution(mean, g) if self.caution else mean
        if self.cautious_decay and self.weight_decay:
            decay_cautiously(p, mean, self.lr * self.weight_decay)
        return mean


class SparseAdam(Optimizer, torch.optim.SparseAdam):
    """Lazy Adam, as `torch.optim.SparseAdam`, where eps is added before debiasing.

        m ← β1·m + (1 − β1)·g;  v ← β2·v + (1 − β2)·g²
        p ← p − lr·√(1 − β2^t) / (1 − β1^t)·m / (√v + eps)

    Kingma and Ba, "Adam: a method for stochastic optimization" (2015), section 2. Use it to
    resume a `torch.optim.SparseAdam` run; unlike that, it takes dense gradients too.
    """

    lr: Float = 1e-3
    betas: Betas = (0.9, 0.999)
    eps: Positive = 1e-8
    if not TYPE_CHECKING:  # where an inherited option made positional would come before params
        maximize: bool = field(default=False, kw_only=False)

    def update(
        self, p: Tensor, g: Tensor, step: Tensor, exp_avg: Tensor, exp_avg_sq: Squares
    ) -> None:
        beta1, beta2 = self.betas
        average_moments(g, exp_avg, exp_avg_sq, self.betas)
        rate = self.lr * torch.sqrt(1 - beta2**step) / (1 - beta1**step)
        p.addcmul_(-rate, exp_avg / (exp_avg_sq.sqrt() + self.eps))


class Adamax(Optimizer, torch.optim.Adamax):
    """Adam with a running maximum in place of the root mean square, as `torch.optim.Adamax`.

        d = g + weight_decay·p;  m ← β1·m + (1 − β1)·d;  u ← max(β2·u, |d| + eps)
        p ← p − lr / (1 − β1^t)·m / u

    Kingma and Ba, "Adam: a method for stochastic optimization" (2015), section 7. Use it where
    rare large gradients should not cause large steps. Its states stay in float32 or wider: a
    maximum keeps its rounding errors, and those of a small m would be divided by a tiny u.
    """

    lr: Float = 2e-3
    betas: Betas = (0.9, 0.999)
    eps: Float = 1e-8
    weight_decay: Float = 0

    def update(self, p: Tensor, g: Tensor, step: Tensor, exp_avg: Wide, exp_inf: Wide) -> None:
        beta1, beta2 = self.betas
        if self.weight_decay:
            g = g + self.weight_decay * p
        exp_avg.lerp_(g, 1 - beta1)
        exp_inf.mul_(beta2).clamp_(min=g.abs() + self.eps)
        p -= self.lr / (1 - beta1**step) * exp_avg / exp_inf


class NAdam(Optimizer, torch.optim.NAdam):
    """Adam with Nesterov momentum, as `torch.optim.NAdam`.

        μ(t) = β1·(1 − 0.96^(t·momentum_decay) / 2);  Π ← Π·μ(t);  m and v as in Adam
        n = (1 − μ(t)) / (1 − Π)·g + μ(t+1) / (1 − Π·μ(t+1))·m
        p ← p − lr·n / (√(v / (1 − β2^t)) + eps)

    Dozat, "Incorporating Nesterov momentum into Adam" (2016). Use it as you would Adam; its
    momentum warms up by itself. Unlike `torch.optim`'s, it keeps Π in float64.
    """

    lr: Float = 2e-3
    betas: Betas = (0.9, 0.999)
    eps: Float = 1e-8
    weight_decay: Float = 0
    momentum_decay: NonNegative = 4e-3
    decoupled_weight_decay: bool = False

    def update(
        self,
        p: Tensor,
        g: Tensor,
        step: Tensor,
        mu_product: Annotated[Tensor, State(per="tensor", start=1)],
        exp_avg: Tensor,
        exp_avg_sq: Squares,
    ) -> None:
        beta1, beta2 = self.betas
        g = decay(p, g, self.lr, self.weight_decay, self.decoupled_weight_decay)
        average_moments(g, exp_avg, exp_avg_sq, self.betas)
        mu, mu_next = (
            beta1 * (1 - 0.96 ** (t * self.momentum_decay) / 2) for t in (step, step + 1)
        )
        mu_product *= mu
        ahead = (1 - mu) / (1 - mu_product) * g + mu_next / (1 - mu_product * mu_next) * exp_avg
        p -= self.lr * ahead / (debiased_root(exp_avg_sq, beta2, step) + self.eps)


class RAdam(Optimizer, torch.optim.RAdam):
    """Rectified Adam, as `torch.optim.RAdam`.

        m and v as in Adam;  R = 2 / (1 − β2) − 1;  ρ = R − 2t·β2^t / (1 − β2^t)
        r = √((ρ − 4)(ρ − 2)·R / ((R − 4)(R − 2)·ρ))
        p ← p − lr·m / (1 − β1^t)·(r·√(1 − β2^t) / (√v + eps) if ρ > 5 else 1)

    Liu et al., "On the variance of the adaptive learning rate and beyond" (2020). Use it in place
    of Adam with a warm-up that you would rather not tune.
    """

    lr: Float = 1e-3
    betas: Betas = (0.9, 0.999)
    eps: Float = 1e-8
    weight_decay: Float = 0
    decoupled_weight_decay: bool = False

    def update(
        self, p: Tensor, g: Tensor, step: Tensor, exp_avg: Tensor, exp_avg_sq: Squares
    ) -> None:
        beta1, beta2 = self.betas
        g = decay(p, g, self.lr, self.weight_decay, self.decoupled_weight_decay)
        average_moments(g, exp_avg, exp_avg_sq, self.betas)
        limit, correction = 2 / (1 - beta2) - 1, 1 - beta2**step
        rho = limit - 2 * step * beta2**step / correction
        rectifier = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        adaptive = torch.sqrt(rectifier * correction) / (exp_avg_sq.sqrt() + self.eps)
        p -= self.lr / (1 - beta1**step) * exp_avg * torch.where(rho > 5, adaptive, 1.0)


class AdaBelief(Optimizer):
    """Adam that divides by the gradient's spread around its mean, not by its size.

        p ← (1 − lr·weight_decay)·p;  m ← β1·m + (1 − β1)·g;  s ← β2·s + (1 − β2)·(g − m)² + eps
        p ← p − lr·(m / (1 − β1^t)) / (√(s / (1 − β2^t)) + eps)

    Zhuang et al., "AdaBelief optimizer" (2020). Use it where gradients are consistent and Adam is
    slow. The default eps is that of the published implementations; there is no rectification.
    """

    lr: Float = 1e-3
    betas: Betas = (0.9, 0.999)
    eps: Float = 1e-16
    weight_decay: Float = 0
    decoupled_weight_decay: bool = True

    def update(
        self, p: Tensor, g: Tensor, step: Tensor, exp_avg: Tensor, exp_avg_var: Squares
    ) -> None:
        beta1, beta2 = self.betas
        g = decay(p, g, self.lr, self.weight_decay, self.decoupled_weight_decay)
        exp_avg.lerp_(g, 1 - beta1)
        exp_avg_var.mul_(beta2).add_((1 - beta2) * (g - exp_avg).square() + self.eps)
        spread = debiased_root(exp_avg_var, beta2, step)
        p -= self.lr / (1 - beta1**step) * exp_avg / (spread + self.eps)


class AdEMAMix(Optimizer):
    """AdamW with a second, much slower average of the gradient.

        m and v as in Adam;  s ← β3·s + (1 − β3)·g
        p ← p − lr·((m / (1 − β1^t) + alpha·s) / (√(v / (1 − β2^t)) + eps) + weight_decay·p)

    Over `warmup` steps, alpha rises linearly from 0, and the half-life of s linearly from that of
    m. Pagliardini et al., "The AdEMAMix optimizer: better, faster, older" (2024). Use it for long
    runs, with `warmup` set to their length; it costs one more state than AdamW.
    """

    lr: Float = 1e-3
    betas: tuple[Decay, Decay, Decay] = (0.9, 0.999, 0.9999)
    alpha: NonNegative = 5.0
    eps: Float = 1e-8
    weight_decay: Float = 0
    warmup: Positive | None = None

    def update(
        self,
        p: Tensor,
        g: Tensor,
        step: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Squares,
        exp_avg_slow: Tensor,
    ) -> None:
        (beta1, beta2, beta3), alpha = self.betas, self.alpha
        if self.warmup is not None:
            progress = (step / self.warmup).clamp(max=1)
            fast, slow = (1 / torch.log(beta * torch.ones_like(step)) for beta in (beta1, beta3))
            alpha, beta3 = progress * alpha, torch.exp(1 / fast.lerp(slow, progress))
        decay(p, g, self.lr, self.weight_decay, decoupled=True)
        average_moments(g, exp_avg, exp_avg_sq, (beta1, beta2))
        exp_avg_slow.lerp_(g, 1 - beta3)
        mix = self.lr / (1 - beta1**step) * exp_avg + self.lr * alpha * exp_avg_slow
        p -= mix / (debiased_root(exp_avg_sq, beta2, step) + self.eps)
