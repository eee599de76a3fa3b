"""Rules that average their iterates, in place of a schedule that lowers the rate."""

from dataclasses import field
from typing import TYPE_CHECKING, Annotated

import torch
from torch import Tensor

from fusestep.language.fields import Decay, Float, NonNegative, Range
from fusestep.language.states import State
from fusestep.optim.optimizer import Optimizer
from fusestep.rules.markers import Squares, Weights

# At zero, the weights would hold nothing of the average.
Interpolation = Annotated[Float, Range(gt=0, lt=1)]
Count = Annotated[Tensor, State(per="group", nonnegative=True, shown_as=int)]
OfGroup = Annotated[Tensor, State(per="group", shown_as=float)]
GreatestRate = Annotated[Tensor, State(per="group", start=-1, shown_as=float)]


class _ScheduleFree(Optimizer):
    @property
    def beta(self) -> Float:
        raise NotImplementedError

    def to_eval(self, p: Tensor, z: Tensor) -> None:
        p.lerp_(z, 1 - 1 / self.beta)

    def to_train(self, p: Tensor, z: Tensor) -> None:
        p.lerp_(z, 1 - self.beta)


def descend(
    self: "AdamWScheduleFree | SGDScheduleFree",
    p: Tensor,
    direction: Tensor,
    z: Tensor,
    k: Tensor,
    weight_sum: Tensor,
    lr_max: Tensor,
    scheduled_lr: Tensor,
) -> None:
    """`k` already counts this step."""
    rate = self.lr * (k / self.warmup_steps).clamp(max=1) if self.warmup_steps else self.lr
    scheduled_lr.fill_(rate)
    weight = k**self.r * lr_max.clamp_(min=rate) ** self.weight_lr_power
    share = torch.where(weight_sum.add_(weight) > 0, weight / weight_sum, 0.0)
    if self.weight_decay:
        direction = direction + self.weight_decay * p
    p.lerp_(z, share).sub_(rate * (1 - self.beta * (1 - share)) * direction)
    z -= rate * direction


class AdamWScheduleFree(_ScheduleFree):
    """AdamW that needs no schedule, as in the schedulefree package.

        v ← β2·v + (1 − β2)·g²;  u = g / (√(v / (1 − β2^t)) + eps) + weight_decay·p
        γ = lr·min(1, t / warmup_steps);  q = t^r·(the greatest γ)^weight_lr_power;  c = q / Σq
        p ← p + c·(z − p) − γ·(1 − β1·(1 − c))·u;  z ← z − γ·u        (z starts as p)

    Defazio et al., "The road less scheduled" (2024). Use it when you do not know how long a run
    will be. Call `eval()` before you evaluate or save the model, which puts the average in place,
    and `train()` to go on; BatchNorm's statistics need a few batches at the averaged weights.
    Unlike upstream, it starts in train mode, the gradient is not overwritten,
    and β1 = 0, from which `eval()` could recover no average, is refused at once.
    """

    display_name = "Schedule-Free AdamW"

    lr: Float = 0.0025
    betas: tuple[Interpolation, Decay] = (0.9, 0.999)
    eps: Float = 1e-8
    weight_decay: Float = 0
    warmup_steps: NonNegative = 0
    r: Float = 0.0
    weight_lr_power: Float = 2.0
    if not TYPE_CHECKING:  # where an inherited option made positional would come before params
        foreach: bool | None = field(default=True, kw_only=False)

    @property
    def beta(self) -> Float:
        return self.betas[0]

    def update(
        self,
        p: Tensor,
        g: Tensor,
        step: Tensor,
        z: Weights,
        exp_avg_sq: Squares,
        k: Count,
        weight_sum: OfGroup,
        lr_max: GreatestRate,
        scheduled_lr: OfGroup,
    ) -> None:
        beta2 = self.betas[1]
        exp_avg_sq.mul_(beta2).addcmul_((1 - beta2) * g, g)
        root = exp_avg_sq.sqrt() * torch.rsqrt(1 - beta2 ** k.add_(1))
        descend(self, p, g / (root + self.eps), z, k, weight_sum, lr_max, scheduled_lr)


class SGDScheduleFree(_ScheduleFree):
    """Gradient descent that needs no schedule, as in the schedulefree package.

        u = g + weight_decay·p;  γ and c as in `AdamWScheduleFree`
        p ← p + c·(z − p) − γ·(1 − momentum·(1 − c))·u;  z ← z − γ·u        (z starts as p)

    Defazio et al., "The road less scheduled" (2024). Use it in place of SGD with momentum, at a
    rate 10 to 50 times as large, and call `eval()` before you evaluate or save the model. Unlike
    upstream, it starts in train mode, and the gradient is not overwritten.
    """

    display_name = "Schedule-Free SGD"

    lr: Float = 1.0
    momentum: Interpolation = 0.9
    weight_decay: Float = 0
    warmup_steps: NonNegative = 0
    r: Float = 0.0
    weight_lr_power: Float = 2.0
    if not TYPE_CHECKING:  # where an inherited option made positional would come before params
        foreach: bool | None = field(default=True, kw_only=False)

    @property
    def beta(self) -> Float:
        return self.momentum

    def update(
        self,
        p: Tensor,
        g: Tensor,
        step: Tensor,
        z: Weights,
        k: Count,
        weight_sum: OfGroup,
        lr_max: GreatestRate,
        scheduled_lr: OfGroup,
    ) -> None:
        descend(self, p, g, z, k.add_(1), weight_sum, lr_max, scheduled_lr)
