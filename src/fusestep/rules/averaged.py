"""Averaged gradient descent."""

from typing import Annotated

import torch
from torch import Tensor

from fusestep.language.fields import Float, Range
from fusestep.language.states import State
from fusestep.optim.optimizer import Optimizer
from fusestep.rules.markers import Wide


class ASGD(Optimizer, torch.optim.ASGD):
    """Gradient descent that also keeps the average of its parameters, as `torch.optim.ASGD`.

        p ← (1 − lambd·η)·p − η·(g + weight_decay·p);  ax ← ax + μ·(p − ax)
        η ← lr / (1 + lambd·lr·t)^alpha;  μ ← 1 / max(1, t − t0)        (η starts at lr, μ at 1)

    Polyak and Juditsky, "Acceleration of stochastic approximation by averaging" (1992). Use it for
    nearly convex problems, and evaluate with `ax`. Unlike `torch.optim`'s, η and μ are float64.
    """

    lr: Float = 1e-2
    lambd: Float = 1e-4
    alpha: Float = 0.75
    t0: Annotated[Float, Range(finite=False)] = 1e6
    weight_decay: Float = 0

    def update(
        self,
        p: Tensor,
        g: Tensor,
        step: Tensor,
        eta: Annotated[Tensor, State(per="tensor", start="lr")],
        mu: Annotated[Tensor, State(per="tensor", start=1)],
        ax: Wide,
    ) -> None:
        if self.weight_decay:
            g = g + self.weight_decay * p
        rate = torch.where(step == 1, self.lr, eta)  # the state may be older than the rate
        p.mul_(1 - self.lambd * rate).sub_(rate * g)
        ax.lerp_(p, mu)
        eta.copy_(self.lr / (1 + self.lambd * self.lr * step) ** self.alpha)
        mu.copy_(1 / (step - self.t0).clamp(min=1))
