"""Rules that scale each tensor's step to the size of its weights."""

import torch
from torch import Tensor

from fusestep.language.fields import Float, Positive
from fusestep.optim.optimizer import Optimizer
from fusestep.rules.adam import average_moments, debiased_root
from fusestep.rules.markers import Squares


class Lamb(Optimizer):
    """Adam with a trust ratio for each tensor.

        m and v as in Adam;  u = (m / (1 − β1^t)) / (√(v / (1 − β2^t)) + eps) + weight_decay·p
        p ← p − lr·‖p‖ / ‖u‖·u        (the ratio is 1 if either norm is 0)

    You et al., "Large batch optimization for deep learning: training BERT in 76 minutes" (2020).
    Use it for transformers at very large batches. NVIDIA's and timm's forms also clip, and leave
    undecayed tensors alone: pass `max_grad_norm=1`, and `adapt=False` for those groups.
    """

    display_name = "LAMB"

    lr: Float = 1e-3
    betas: tuple[Float, Float] = (0.9, 0.999)
    eps: Float = 1e-6
    weight_decay: Float = 1e-2
    trust_clip: bool = False  # caps the ratio at 1
    adapt: bool = True

    def update(
        self, p: Tensor, g: Tensor, step: Tensor, exp_avg: Tensor, exp_avg_sq: Squares
    ) -> None:
        (beta1, beta2), rate = self.betas, self.lr
        average_moments(g, exp_avg, exp_avg_sq, self.betas)
        root = debiased_root(exp_avg_sq, beta2, step)
        direction = exp_avg * (1 / (1 - beta1**step)) / (root + self.eps)
        if self.weight_decay:
            direction += self.weight_decay * p
        if self.adapt:
            size, stride = p.norm(), direction.norm()
            trust = torch.where((size > 0) & (stride > 0), size / stride, 1.0)
            rate = rate * (trust.clamp(max=1) if self.trust_clip else trust)
        p -= rate * direction


class Lars(Optimizer):
    """Momentum with a trust ratio for each tensor.

        λ = trust_coefficient·‖p‖ / (‖g‖ + weight_decay·‖p‖ + eps)     (1 if either norm is 0)
        d = λ·(g + weight_decay·p);  b ← momentum·b + d;  p ← p − lr·b

    You et al., "Large batch training of convolutional networks" (2017). Use it for convolutional
    networks at very large batches, with `adapt=False` for biases and norms. As in the common
    PyTorch forms, and unlike in the paper, the rate stays outside the buffer.
    """

    display_name = "LARS"

    lr: Float = 1.0
    momentum: Float = 0.9
    weight_decay: Float = 0
    trust_coefficient: Positive = 1e-3
    eps: Float = 1e-8
    nesterov: bool = False
    adapt: bool = True

    def update(self, p: Tensor, g: Tensor, momentum_buffer: Tensor) -> None:
        direction = g + self.weight_decay * p if self.weight_decay else g
        if self.adapt:
            size, slope = p.norm(), g.norm()
            trust = self.trust_coefficient * size / (slope + self.weight_decay * size + self.eps)
            direction = direction * torch.where((size > 0) & (slope > 0), trust, 1.0)
        if self.momentum:
            velocity = momentum_buffer.mul_(self.momentum).add_(direction)
            direction = direction + self.momentum * velocity if self.nesterov else velocity
        p -= self.lr * direction
