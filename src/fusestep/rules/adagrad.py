"""Rules that divide by the root of all squared gradients so far."""

from typing import Annotated

import torch
from torch import Tensor

from fusestep.language.fields import Float, NonNegative, Positive
from fusestep.language.states import State
from fusestep.optim.optimizer import Optimizer
from fusestep.rules.rmsprop import clip


class Adagrad(Optimizer, torch.optim.Adagrad):
    """Adagrad, as `torch.optim.Adagrad`.

        d = g + weight_decay·p;  s ← s + d²;  p ← p − lr / (1 + (t − 1)·lr_decay)·d / (√s + eps)

    Duchi et al., "Adaptive subgradient methods for online learning and stochastic optimization"
    (2011). Use it for embeddings, where rare rows should take large steps. Unlike
    `torch.optim`'s, it makes its state at the first step, and decays sparse parameters too.
    """

    lr: Float = 1e-2
    lr_decay: NonNegative = 0
    weight_decay: Float = 0
    initial_accumulator_value: NonNegative = 0
    eps: Float = 1e-10

    def update(
        self,
        p: Tensor,
        g: Tensor,
        step: Tensor,
        sum: Annotated[Tensor, State(start="initial_accumulator_value", nonnegative=True)],
    ) -> None:
        if self.weight_decay:
            g = g + self.weight_decay * p
        sum += self.squared(g)
        p -= self.lr / (1 + (step - 1) * self.lr_decay) * g / (sum.sqrt() + self.eps)

    def squared(self, g: Tensor) -> Tensor:
        return g * g

    def share_memory(self) -> None:
        """Make the state now, in memory that other processes can update too."""
        saved = self.state_dict()["state"]
        for ordinal, param in enumerate(x for group in self.param_groups for x in group["params"]):
            self.state[param] |= {
                key: x.share_memory_() for key, x in saved.get(ordinal, {}).items()
            }


class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each row.

        d = g + weight_decay·p;  s ← s + mean(d² over the row)
        p ← p − lr / (1 + (t − 1)·lr_decay)·d / (√s + eps)

    Mudigere et al., "Software-hardware co-design for fast and scalable training of deep learning
    recommendation models" (2022). Use it for tables too large for a second copy. A row is all that
    follows the first dimension, so on a vector this is plain Adagrad.
    """

    display_name = "Row-wise Adagrad"

    def update(
        self,
        p: Tensor,
        g: Tensor,
        step: Tensor,
        sum: Annotated[Tensor, State(per="row", start="initial_accumulator_value")],
    ) -> None:
        super().update(p, g, step, sum)

    def squared(self, g: Tensor) -> Tensor:
        return g.square().mean(dim=1, keepdim=True)


class BoundedAdagrad(Optimizer):
    """The TPU embedding Adagrad with limits on each step and on the accumulator.

        A' = min(A + g², max_accumulator)
        p ← p − clip(lr·g / √(A' if update_accumulator_first else A), max_var_update);  A ← A'

    Adagrad is from Duchi et al. (2011). Use it for tables that train for so long that plain
    Adagrad stalls. The formula is inferred from TensorFlow's schema, as the TPU's is not public;
    in particular, A takes the unclipped gradient. A limit of None or zero is off.
    """

    display_name = "Bounded Adagrad"

    lr: Float = 1e-2
    max_var_update: NonNegative | None = None
    max_accumulator: NonNegative | None = None
    update_accumulator_first: bool = False
    initial_accumulator: Positive = 0.1

    def update(
        self,
        p: Tensor,
        g: Tensor,
        accumulators: Annotated[Tensor, State(start="initial_accumulator", nonnegative=True)],
    ) -> None:
        grown = clip(accumulators + g * g, self.max_accumulator)
        root = torch.sqrt(grown if self.update_accumulator_first else accumulators)
        p -= clip(self.lr * g / root, self.max_var_update)
        accumulators.copy_(grown)
