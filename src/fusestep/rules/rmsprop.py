"""Rules that divide by a running root mean square."""

from dataclasses import KW_ONLY, field
from typing import TYPE_CHECKING, Annotated

import torch
from torch import Tensor

from fusestep.language.fields import Float, Fraction, NonNegative, Range
from fusestep.language.states import State
from fusestep.optim.optimizer import Optimizer
from fusestep.rules.cautious import Switch, with_caution
from fusestep.rules.corrected import _CorrectsDecay
from fusestep.rules.markers import CenteredSquares, Wide


def running_variance(g: Tensor, square: Tensor, mean: Tensor, rho: Float, centered: bool) -> Tensor:
    """Updates the averages. Rounding can take their difference below zero, so it has a floor."""
    square.mul_(rho).addcmul_((1 - rho) * g, g)
    if not centered:
        return square
    mean.lerp_(g, 1 - rho)
    return (square - mean * mean).clamp(min=0)


def clip(x: Tensor, limit: Float | None) -> Tensor:
    """Limits the size of each element. None and zero mean no limit."""
    if limit is None:
        return x
    bound = torch.as_tensor(limit, dtype=torch.float64)
    bound = torch.where(bound > 0, bound, torch.inf)
    return x.clamp(-bound, bound)


class RMSprop(Optimizer, torch.optim.RMSprop):
    """RMSprop, as `torch.optim.RMSprop`, with eps outside the root.

        d = g + weight_decay·p;  v ← α·v + (1 − α)·d²;  a ← α·a + (1 − α)·d   (if centered)
        b ← momentum·b + d / (√(v − a²) + eps);  p ← p − lr·b

    Tieleman and Hinton, "Neural networks for machine learning", lecture 6.5 (2012); centered in
    Graves, "Generating sequences with recurrent neural networks" (2013). Use it for recurrent
    networks and reinforcement learning. Unlike `torch.optim`'s, v − a² has a floor of zero.
    """

    lr: Float = 1e-2
    alpha: Fraction = 0.99
    eps: Float = 1e-8
    weight_decay: Float = 0
    momentum: Float = 0
    centered: bool = False

    def update(
        self,
        p: Tensor,
        g: Tensor,
        step: Tensor,
        square_avg: CenteredSquares,
        momentum_buffer: Tensor,
        grad_avg: Wide,
    ) -> None:
        if self.weight_decay:
            g = g + self.weight_decay * p
        variance = running_variance(g, square_avg, grad_avg, self.alpha, self.centered)
        direction = g / (variance.sqrt() + self.eps)
        if self.momentum:
            direction = momentum_buffer.mul_(self.momentum).add_(direction)
        p -= self.lr * direction


class RMSpropMX(Optimizer):
    """The RMSProp of DJL and MXNet 1.9, with eps inside the root.

        d = clip(g + weight_decay·p, clip_grad);  n ← ρ·n + (1 − ρ)·d²
        plain:     p ← p − lr·d / √(n + eps)
        centered:  a ← ρ·a + (1 − ρ)·d;  Δ ← momentum·Δ − lr·d / √(n − a² + eps);  p ← p + Δ

    Tieleman and Hinton, lecture 6.5 (2012); centered in Graves, "Generating sequences with
    recurrent neural networks" (2013). Use it to port a DJL or MXNet recipe. Only the centered form
    has momentum. Unlike upstream, n − a² has a floor of zero, and `clip_grad=0` clips nothing.
    """

    display_name = "RMSProp (MXNet)"

    lr: Float = 1e-3
    rho: Fraction = 0.9
    momentum: Float = 0.9
    eps: Float = 1e-8
    centered: bool = False
    weight_decay: Float = 0
    clip_grad: NonNegative | None = None

    def update(
        self, p: Tensor, g: Tensor, mean_square: CenteredSquares, mean_grad: Wide, delta: Tensor
    ) -> None:
        if self.weight_decay:
            g = g + self.weight_decay * p
        g = clip(g, self.clip_grad)
        variance = running_variance(g, mean_square, mean_grad, self.rho, self.centered)
        descent = self.lr * g / (variance + self.eps).sqrt()
        if self.centered:
            p += delta.mul_(self.momentum).sub_(descent)
        else:
            p -= descent


class RMSpropTF(_CorrectsDecay):
    """TensorFlow's RMSprop, in the form that timm's recipes use: v starts at 1.

        d = g + weight_decay·p;  v ← α·v + (1 − α)·d²;  a ← α·a + (1 − α)·d   (if centered)
        b ← momentum·b + lr·d / √(v − a² + eps);  p ← p − b

    With `lr_in_momentum=False` the rate multiplies b instead. Tieleman and Hinton, lecture 6.5
    (2012). Use it for EfficientNet and MobileNet recipes. With `decoupled_decay=True`, weight_decay
    shrinks p instead, and `corrected_weight_decay` is as in `Adopt`; a number is an amount of its
    own, as for every rule here. `caution` masks b. Unlike timm's, v − a² has a floor of zero.
    """

    display_name = "RMSprop (TensorFlow)"

    lr: Float = 1e-2
    alpha: Fraction = 0.9
    eps: Float = 1e-10
    weight_decay: Float = 0
    momentum: Float = 0
    centered: bool = False
    if TYPE_CHECKING:  # where an inherited option made positional would come before params
        _: KW_ONLY
    else:
        decoupled_decay: Annotated[Float | bool, Range(ge=0)] = field(default=False, kw_only=False)
    corrected_weight_decay: Switch = False
    lr_in_momentum: bool = True
    caution: Switch = False
    if not TYPE_CHECKING:
        foreach: bool | None = field(default=None, kw_only=False)

    def update(
        self,
        p: Tensor,
        g: Tensor,
        step: Tensor,
        square_avg: Annotated[Tensor, State(start=1, nonnegative=True, wide="centered")],
        momentum_buffer: Tensor,
        grad_avg: Wide,
    ) -> None:
        if self.weight_decay and self.decoupled_decay is True:
            correction = self._correction(self.lr, self.corrected_weight_decay)
            p *= 1 - self.lr * self.weight_decay * correction
        elif self.weight_decay:
            g = g + self.weight_decay * p
        variance = running_variance(g, square_avg, grad_avg, self.alpha, self.centered)
        inside, outside = (self.lr, 1) if self.lr_in_momentum else (1, self.lr)
        direction = inside * g / (variance + self.eps).sqrt()
        if self.momentum:
            direction = momentum_buffer.mul_(self.momentum).add_(direction)
            direction = with_caution(direction, g) if self.caution else direction
        p -= outside * direction


class Adadelta(Optimizer, torch.optim.Adadelta):
    """Adadelta, as `torch.optim.Adadelta` and TensorFlow's.

        d = g + weight_decay·p;  v ← ρ·v + (1 − ρ)·d²;  Δ = d·√(u + eps) / √(v + eps)
        u ← ρ·u + (1 − ρ)·Δ²;  p ← p − lr·Δ

    Zeiler, "ADADELTA: an adaptive learning rate method" (2012). Use it when you cannot tune a
    rate: its steps have the parameter's units, and eps sets the size of the first ones.
    Both states stay in float32 or wider, since their rounding errors would feed back and compound.
    """

    lr: Float = 1.0
    rho: Fraction = 0.9
    eps: Float = 1e-6
    weight_decay: Float = 0

    def update(self, p: Tensor, g: Tensor, step: Tensor, square_avg: Wide, acc_delta: Wide) -> None:
        if self.weight_decay:
            g = g + self.weight_decay * p
        square_avg.mul_(self.rho).addcmul_((1 - self.rho) * g, g)
        delta = g * (acc_delta + self.eps).sqrt() / (square_avg + self.eps).sqrt()
        acc_delta.mul_(self.rho).addcmul_((1 - self.rho) * delta, delta)
        p -= self.lr * delta
