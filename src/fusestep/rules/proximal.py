"""The TPU embedding rules whose L1 term makes weights exactly zero."""

from typing import Annotated, Literal

import torch
from torch import Tensor

from fusestep.language.fields import Float, NonNegative, Positive, Range, WarnOnChange
from fusestep.language.states import State
from fusestep.optim.optimizer import Optimizer
from fusestep.rules.markers import Wide

Activation = Literal["sign", "tanh"]
ConstantRate = Annotated[
    Float,
    WarnOnChange(
        "This rule rebuilds every weight from its state and the rate, so a new rate rescales them "
        "all. Keep it constant: the rule already slows down by itself"
    ),
]


def shrink(x: Tensor, amount: Float) -> Tensor:
    return x - torch.clamp(x, -amount, amount)  # type: ignore[arg-type]


def proximal_step(p: Tensor, direction: Tensor, rate: Tensor, l1: Float, l2: Float) -> None:
    p -= rate * direction
    if l1:
        p.copy_(shrink(p, rate * l1))
    if l2:
        p /= 1 + rate * l2


def yogi_square(v: Tensor, g: Tensor, beta2: Float, activation: Activation) -> Tensor:
    square = g * g
    change = (1 - beta2) * square
    if activation == "tanh":
        return v + change * torch.tanh(10 * (square - v))
    return v + torch.where(square >= v, change, -change)


def follow_leader(
    p: Tensor, g: Tensor, linears: Tensor, old: Tensor, new: Tensor, lr: Float, l1: Float, l2: Float
) -> Tensor:
    """FTRL's step as the inverse rate goes from `old` to `new`. Returns whether it moved."""
    rate = torch.as_tensor(lr, dtype=torch.float64)
    moves, inverse = rate != 0, 1 / rate
    linears.copy_(torch.where(moves, linears + g - p * (new - old) * inverse, linears))
    pull = shrink(-linears, l1)
    p.copy_(torch.where(moves, torch.where(pull == 0, 0.0, pull / (new * inverse + 2 * l2)), p))
    return moves


class ProximalYogi(Optimizer):
    """Yogi with proximal L1 and L2 terms, as for TPU embeddings and in TensorFlow Addons.

        m ← β1·m + (1 − β1)·g;  v ← v + (1 − β2)·act(g² − v)·g²     (act is sign or tanh(10·x))
        η = lr·√(1 − β2^t) / (1 − β1^t) / (√v + eps);  p ← shrink(p − η·m, η·l1) / (1 + η·l2)

    Zaheer et al., "Adaptive methods for nonconvex optimization" (2018). Use it where Adam's v
    forgets too fast, or for sparse tables. The sign is +1 at a tie, as in the TPU's schema, where
    Addons has 0. The TPU has no bias correction: pass `bias_correction=False` to match it. That
    the TPU otherwise computes what Addons does is inferred.
    """

    display_name = "Proximal Yogi"

    lr: Float = 1e-2
    betas: tuple[Float, Float] = (0.9, 0.999)
    eps: Positive = 1e-3
    l1: NonNegative = 0
    l2: NonNegative = 0
    initial_v: NonNegative = 1e-6
    activation: Activation = "sign"
    bias_correction: bool = True

    def update(
        self,
        p: Tensor,
        g: Tensor,
        v: Annotated[Tensor, State(start="initial_v", nonnegative=True)],
        m: Tensor,
        step: Tensor,
    ) -> None:
        (beta1, beta2), rate = self.betas, self.lr
        if self.bias_correction:
            rate = rate * torch.sqrt(1 - beta2**step) / (1 - beta1**step)
        m.lerp_(g, 1 - beta1)
        v.copy_(yogi_square(v, g, beta2, self.activation))
        proximal_step(p, m, rate / (v.sqrt() + self.eps), self.l1, self.l2)


class ProximalAdagrad(Optimizer):
    """TensorFlow's Adagrad with proximal L1 and L2 terms.

        A ← A + g²;  η = lr / √A;  p ← shrink(p − η·g, η·l1) / (1 + η·l2)

    Duchi and Singer, "Efficient online and batch learning using forward backward splitting"
    (2009). Use it for sparse linear models and tables. There is no eps, so A must start above
    zero; upstream's operator gives NaN if it does not.
    """

    display_name = "Proximal Adagrad"

    lr: Float = 1e-2
    l1: NonNegative = 0
    l2: NonNegative = 0
    initial_accumulator: Positive = 0.1

    def update(
        self,
        p: Tensor,
        g: Tensor,
        accumulators: Annotated[Tensor, State(start="initial_accumulator", nonnegative=True)],
    ) -> None:
        accumulators += g * g
        proximal_step(p, g, self.lr / accumulators.sqrt(), self.l1, self.l2)


class FTRL(Optimizer):
    """Follow the regularized leader, as in TensorFlow.

        k = −lr_power;  A' = A + g²;  Z ← Z + g − p·(A'^k − A^k) / lr
        p ← shrink(−Z, l1) / ((A'^k + beta) / lr + 2·l2);  A ← A'

    McMahan et al., "Ad click prediction: a view from the trenches" (2013). Use it for linear
    models with very many features. It rebuilds p from Z, so the initial weights are mostly lost,
    and both states stay wide. At `lr=0` it changes nothing, where upstream divides by zero.
    """

    lr: ConstantRate = 1e-2
    lr_power: Annotated[Float, Range(le=0)] = -0.5
    l1: NonNegative = 0
    l2: NonNegative = 0
    initial_accumulator: NonNegative = 0.1
    beta: NonNegative = 0

    def update(
        self,
        p: Tensor,
        g: Tensor,
        accumulators: Annotated[Tensor, State(start="initial_accumulator", wide=True)],
        linears: Wide,
    ) -> None:
        grown = accumulators + g * g
        power = 0.5 if self.lr_power == -0.5 else -self.lr_power  # a root is far cheaper
        old, new = accumulators**power, grown**power
        if self.beta:
            old, new = old + self.beta, new + self.beta
        moved = follow_leader(p, g, linears, old, new, self.lr, self.l1, self.l2)
        accumulators.copy_(torch.where(moved, grown, accumulators))


class OnlineYogi(Optimizer):
    """FTRL with Yogi's v in place of Adagrad's accumulator, as for TPU embeddings.

        v' = v + (1 − β2)·act(g² − v)·g²;  Z ← Z + g − p·(√v' − √v) / lr
        p ← shrink(−Z, l1) / (√v' / lr + 2·l2);  v ← v'

    Yogi is from Zaheer et al., "Adaptive methods for nonconvex optimization" (2018). Use it as you
    would FTRL, on data that drifts. The formula is inferred from TensorFlow's schema, as the TPU's
    is not public; the factor 2 is FTRL's. At `lr=0` it changes nothing.
    """

    display_name = "Online Yogi"

    lr: ConstantRate = 1e-2
    beta2: Float = 0.999
    l1: NonNegative = 0
    l2: NonNegative = 0
    initial_v: Positive = 0.1
    activation: Activation = "sign"

    def update(
        self,
        p: Tensor,
        g: Tensor,
        vs: Annotated[Tensor, State(start="initial_v", wide=True)],
        linears: Wide,
    ) -> None:
        grown = yogi_square(vs, g, self.beta2, self.activation)
        moved = follow_leader(p, g, linears, vs.sqrt(), grown.sqrt(), self.lr, self.l1, self.l2)
        vs.copy_(torch.where(moved, grown, vs))
