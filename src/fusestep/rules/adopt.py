"""Two successors of Adam, in the forms that timm has."""

from dataclasses import KW_ONLY, field
from typing import TYPE_CHECKING, Annotated

import torch
from torch import Tensor

from fusestep.language.fields import Decay, Float, NonNegative
from fusestep.language.states import State
from fusestep.optim.optimizer import Optimizer
from fusestep.rules.adam import debiased_root
from fusestep.rules.cautious import with_caution
from fusestep.rules.corrected import _CorrectsDecay
from fusestep.rules.markers import Squares

Count = Annotated[Tensor, State(per="group", nonnegative=True, shown_as=int, shown_under="step")]


class Adopt(_CorrectsDecay):
    """Adam that divides a gradient by the squares before it, and averages afterwards.

        n = clip(g / max(√v, eps), (t − 1)^clip_exp);  m ← β1·m + (1 − β1)·n;  p ← p − lr·m
        v ← β2·v + (1 − β2)·g²        (the first step only sets v = g²)

    Taniguchi et al., "ADOPT: modified Adam can converge with any β2 with the optimal rate" (2024).
    Use it where Adam is sensitive to β2. Decay is added to g, or with `decoupled` shrinks p by
    lr·weight_decay; `corrected_weight_decay` multiplies that by lr over the constructor's lr.
    """

    display_name = "ADOPT"

    lr: Float = 1e-3
    betas: tuple[Float, Float] = (0.9, 0.9999)
    eps: Float = 1e-6
    clip_exp: NonNegative | None = 0.333
    weight_decay: Float = 0.0
    decoupled: bool = False
    corrected_weight_decay: bool = False
    _: KW_ONLY
    caution: bool = False

    def update(
        self, p: Tensor, g: Tensor, step: Tensor, exp_avg: Tensor, exp_avg_sq: Squares
    ) -> None:
        (beta1, beta2), has_begun = self.betas, step > 1
        rate = has_begun * torch.as_tensor(self.lr, dtype=torch.float64)
        if self.weight_decay and self.decoupled:
            correction = self._correction(self.lr, self.corrected_weight_decay)
            p *= 1 - rate * self.weight_decay * correction
        elif self.weight_decay:
            g = g + self.weight_decay * p
        normed = g / exp_avg_sq.sqrt().clamp(min=self.eps)
        if self.clip_exp is not None:
            limit = (step - 1) ** self.clip_exp
            normed = normed.clamp(-limit, limit)
        exp_avg.lerp_(torch.where(has_begun, normed, 0.0), 1 - beta1)
        p -= rate * (with_caution(exp_avg, g) if self.caution else exp_avg)
        exp_avg_sq.lerp_(g * g, 1 - has_begun * torch.as_tensor(beta2, dtype=torch.float64))


class Adan(Optimizer):
    """Adam with Nesterov's momentum, estimated from the change of the gradient.

        δ = g − the previous g;  m, n, v ← averages of g, δ and (g + β2·δ)², with β1, β2 and β3
        u = (m / (1 − β1^t) + β2·n / (1 − β2^t)) / (√(v / (1 − β3^t)) + eps)
        p ← (p − lr·u) / (1 + lr·weight_decay), or with no_prox (1 − lr·weight_decay)·p − lr·u

    Xie et al., "Adan: adaptive Nesterov momentum algorithm for faster optimizing deep models"
    (2022). Use it at 5 to 10 times AdamW's rate, where two more states are no burden. As
    upstream, t is the group's `step`, also for a tensor that joins late.
    """

    lr: Float = 1e-3
    betas: tuple[Decay, Decay, Decay] = (0.98, 0.92, 0.99)
    eps: Float = 1e-8
    weight_decay: Float = 0.0
    no_prox: bool = False
    caution: bool = False
    if not TYPE_CHECKING:  # where an inherited option made positional would come before params
        foreach: bool | None = field(default=None, kw_only=False)

    def update(
        self,
        p: Tensor,
        g: Tensor,
        step: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Squares,
        exp_avg_diff: Tensor,
        neg_pre_grad: Tensor,
        group_step: Count,
    ) -> None:
        (beta1, beta2, beta3), t = self.betas, group_step.add_(1)
        change = torch.where((step > 1) & (t > 1), g + neg_pre_grad, 0.0)
        neg_pre_grad.copy_(-g)
        exp_avg.lerp_(g, 1 - beta1)
        exp_avg_diff.lerp_(change, 1 - beta2)
        exp_avg_sq.lerp_((g + beta2 * change).square(), 1 - beta3)
        mean = with_caution(exp_avg, g) if self.caution else exp_avg
        ahead = self.lr / (1 - beta1**t) * mean + self.lr * beta2 / (1 - beta2**t) * exp_avg_diff
        if self.weight_decay and self.no_prox:
            p *= 1 - self.lr * self.weight_decay
        p -= ahead / (debiased_root(exp_avg_sq, beta3, t) + self.eps)
        if self.weight_decay and not self.no_prox:
            p *= 1 / (1 + self.lr * self.weight_decay)

    def restart_opt(self) -> None:
        """Sets the averages and the groups' counts to zero."""
        for group in self.param_groups:
            group["step"] = 0
            for param in group["params"]:
                for key, state in self.state.get(param, {}).items():
                    if key.startswith(("exp_avg", "group_step")):
                        state.zero_()
