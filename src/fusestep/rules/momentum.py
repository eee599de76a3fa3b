"""Gradient descent with momentum, in the forms of PyTorch, Paddle and SINGA."""

import torch
from torch import Tensor

from fusestep.language.fields import Float
from fusestep.optim.optimizer import Optimizer


class SGD(Optimizer, torch.optim.SGD):
    """Stochastic gradient descent, as `torch.optim.SGD`.

        d = g + weight_decay·p
        b ← momentum·b + (1 − dampening)·d        (b ← d at the first step)
        p ← p − lr·(d + momentum·b if nesterov else b)

    Sutskever et al., "On the importance of initialization and momentum in deep learning" (2013).
    Use it where memory is tight, or for convolutional networks with a tuned schedule.
    Unlike `torch.optim`'s, it keeps a `step` beside the buffer, and decays sparse parameters too.
    Stochastic rounding starts that count, so 16-bit weights dampen a momentum that begins later.
    """

    lr: Float = 1e-3
    momentum: Float = 0
    dampening: Float = 0
    weight_decay: Float = 0
    nesterov: bool = False

    def _check_arguments(self) -> None:
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("nesterov=True needs a momentum above zero and no dampening")

    def lazy_by_default(self) -> bool:
        return not self.momentum

    def update(self, p: Tensor, g: Tensor, step: Tensor, momentum_buffer: Tensor) -> None:
        if self.weight_decay:
            g = g + self.weight_decay * p
        if self.momentum:
            share = torch.where(step == 1, torch.ones_like(step), 1 - self.dampening)
            momentum_buffer.mul_(self.momentum).add_(share * g)
            g = g + self.momentum * momentum_buffer if self.nesterov else momentum_buffer
        p -= self.lr * g


class Momentum(Optimizer):
    """Paddle's Momentum operator, whose velocity holds no learning rate.

        d = g + weight_decay·p
        velocity ← momentum·velocity + d
        p ← p − lr·(d + momentum·velocity if nesterov else velocity)

    Polyak, "Some methods of speeding up the convergence of iteration methods" (1964).
    Use it to port a Paddle recipe; `multi_precision` is `master_bits=32` with float32 state.
    As upstream, rows that a sparse gradient does not name go on coasting. Unlike upstream,
    `rescale_grad` applies to dense gradients too, unsorted row ids lose nothing, and a sparse
    gradient with no rows is a zero gradient like any other.
    """

    lr: Float = 1e-3
    momentum: Float = 0.9
    nesterov: bool = False
    weight_decay: Float = 0

    def lazy_by_default(self) -> bool:
        return False

    def update(self, p: Tensor, g: Tensor, velocity: Tensor) -> None:
        if self.weight_decay:
            g = g + self.weight_decay * p
        velocity.mul_(self.momentum).add_(g)
        p -= self.lr * (g + self.momentum * velocity if self.nesterov else velocity)


class Nesterov(Optimizer):
    """SINGA's Nesterov momentum, with the learning rate inside the buffer.

        d = lr·(g + weight_decay·p)
        history ← momentum·history + d
        p ← p − momentum·history − d

    Sutskever et al., "On the importance of initialization and momentum in deep learning" (2013).
    Use it to port a SINGA or MXNet NAG recipe. It equals `SGD(nesterov=True)` only while the rate
    is constant. Unlike upstream, the decay always applies and the gradient is not overwritten.
    """

    lr: Float = 1e-3
    momentum: Float = 0.9
    weight_decay: Float = 0

    def update(self, p: Tensor, g: Tensor, history: Tensor) -> None:
        if self.weight_decay:
            g = g + self.weight_decay * p
        descent = self.lr * g
        history.mul_(self.momentum).add_(descent)
        p -= self.momentum * history + descent
