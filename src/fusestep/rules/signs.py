"""Rules that move by the sign of the gradient, whatever its size."""

from dataclasses import field
from typing import Annotated

import torch
from torch import Tensor

from fusestep.language.fields import ORDERED, Float, NonNegative, Range
from fusestep.language.states import State
from fusestep.optim.optimizer import Optimizer
from fusestep.rules.cautious import Switch, decay_cautiously, with_caution


class Lion(Optimizer):
    """The evolved sign momentum.

        p ← p − lr·(sign(β1·m + (1 − β1)·g) + weight_decay·p);  m ← β2·m + (1 − β2)·g

    Chen et al., "Symbolic discovery of optimization algorithms" (2023). Use it with large batches
    to halve AdamW's state, at a rate 3 to 10 times smaller and a decay that much larger.
    `caution` and `cautious_decay` are as in `AdamW`.
    """

    lr: Float = 1e-4
    betas: tuple[Float, Float] = (0.9, 0.99)
    weight_decay: Float = 0
    caution: Switch = field(default=False, kw_only=True)
    cautious_decay: Switch = field(default=False, kw_only=True)

    def update(self, p: Tensor, g: Tensor, exp_avg: Tensor) -> None:
        beta1, beta2 = self.betas
        direction = exp_avg.lerp(g, 1 - beta1).sign()
        direction = with_caution(direction, g) if self.caution else direction
        if self.weight_decay and self.cautious_decay:
            decay_cautiously(p, direction, self.lr * self.weight_decay)
        elif self.weight_decay:
            p *= 1 - self.lr * self.weight_decay
        p -= self.lr * direction
        exp_avg.lerp_(g, 1 - beta2)


class Rprop(Optimizer, torch.optim.Rprop):
    """Resilient backpropagation, as `torch.optim.Rprop`.

        s ← clamp(s·(η+ if g kept its sign, η− if it flipped, else 1), step_sizes);  s starts at lr
        p ← p − s·sign(g), and after a flip, p rests and g is remembered as 0

    Riedmiller and Braun, "A direct adaptive method for faster backpropagation learning" (1993).
    Use it with full batches only: noise flips signs, and the steps shrink to nothing.
    """

    lr: Float = 1e-2
    etas: tuple[Annotated[Float, Range(gt=0, lt=1)], Annotated[Float, Range(gt=1)]] = (0.5, 1.2)
    step_sizes: Annotated[
        tuple[NonNegative, Annotated[Float, Range(ge=0, finite=False)]], ORDERED
    ] = (1e-6, 50)

    def update(
        self,
        p: Tensor,
        g: Tensor,
        step: Tensor,
        prev: Tensor,
        step_size: Annotated[Tensor, State(start="lr", wide=True)],
    ) -> None:
        (slower, faster), agreement = self.etas, g.sign() * prev.sign()
        size = torch.where(step == 1, self.lr, step_size)  # the state may be older than the rate
        size = torch.where(
            agreement > 0, size * faster, torch.where(agreement < 0, size * slower, size)
        )
        step_size.copy_(size.clamp_min(self.step_sizes[0]).clamp_max(self.step_sizes[1]))
        prev.copy_(torch.where(agreement < 0, 0.0, g))
        p -= step_size * prev.sign()
