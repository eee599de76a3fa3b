"""YellowFin, which tunes its own rate and momentum from statistics of the gradient."""

from typing import Annotated

import torch
from torch import Tensor

from fusestep.language.fields import Decay, Float, NonNegative, Positive, Range
from fusestep.language.reductions import total
from fusestep.language.states import MAX_WINDOW, State
from fusestep.optim.optimizer import Optimizer
from fusestep.rules.markers import Squares

Width = Annotated[int, Range(ge=1, le=MAX_WINDOW)]
Shared = Annotated[Tensor, State(per="all")]


def record(window: Tensor, step: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Puts a value in the ring, and returns the least and the greatest of those so far."""
    slots = torch.arange(len(window), device=window.device)
    window.copy_(torch.where(slots == (step - 1) % len(window), value, window))
    live = torch.where(slots < step, window, value)
    return live.amin(), live.amax()


def tune(cubic: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """The best momentum, and the best rate times the least curvature.

    `spread` is the greatest curvature over the least. The root of cubic·x = (1 − x)³ is Cardano's,
    rearranged so that nothing cancels.
    """
    cubic = cubic.clamp(1e-100, 1e100)
    a = (cubic / 2 + torch.sqrt(cubic**2 / 4 + cubic**3 / 27)) ** (1 / 3)
    x = 1 - cubic / (a**2 + cubic / 3 + (cubic / (3 * a)) ** 2)
    root = torch.maximum(x, (1 - 2 / (spread.sqrt() + 1)).abs())
    return root.square().clamp(max=1 - 2**-24), (1 - root).square()  # below 1 in float32 too


class YellowFin(Optimizer):
    """Caffe2's YellowFin: momentum SGD with a tuner for each tensor, which moves and then tunes.

        moment ← μ·moment + lr·α·g;  p ← p − moment
        h = the range of ‖g‖² over a window;  C = the variance of g;  D = ‖g‖ / ‖g‖²  (averaged)
        √μ* = max(x, (√(hmax/hmin) − 1) / (√(hmax/hmin) + 1)), where (D·hmin)² / (2C)·x = (1 − x)³
        α* = (1 − √μ*)² / hmin;  from step 2 on, α and μ are running averages of α* and μ*

    Zhang and Mitliagkas, "YellowFin and the art of momentum tuning" (2019). Use it to port a
    Caffe2 recipe. It is fragile on transformers, where tensors with tiny gradients get huge rates:
    there, set `eps=1e-2`, or use `GlobalYellowFin`. Unlike upstream, the cubic is solved stably in
    float64, `lr` multiplies the tuned rate, and `g2_avg`, which nothing reads, is kept on request.
    """

    lr: Float = 1.0
    start_lr: NonNegative = 0.1
    start_momentum: Decay = 0
    beta: Decay = 0.999
    curv_win_width: Width = 20
    eps: Positive = 1e-6
    nesterov: bool = False
    zero_debias: bool = True
    keep_g2_avg: bool = False

    def update(
        self,
        p: Tensor,
        g: Tensor,
        step: Tensor,
        moment: Tensor,
        lr_avg: Annotated[Tensor, State(per="tensor", start="start_lr")],
        mu_avg: Annotated[Tensor, State(per="tensor", start="start_momentum")],
        curv_win: Annotated[Tensor, State(window="curv_win_width")],
        g_avg: Tensor,
        g2_avg: Squares,
        scalars_memory: Annotated[Tensor, State(window=5)],
    ) -> None:
        descent = self.lr * lr_avg * g
        moment.mul_(mu_avg).add_(descent)
        p -= mu_avg * moment + descent if self.nesterov else moment

        share, eps = 1 - self.beta, self.eps
        debias = 1 - self.beta**step if self.zero_debias else 1
        norm_avg, square_avg, log_min, log_max, distance = scalars_memory
        g_avg.lerp_(g, share)
        if self.keep_g2_avg:
            g2_avg.lerp_(g * g, share)
        square = g.norm().square().clamp(min=eps)
        norm_avg.lerp_(square.sqrt(), share)
        square_avg.lerp_(square, share)
        distance.lerp_(norm_avg / square_avg, share)
        least, greatest = record(curv_win, step, square.log())
        h_min = (log_min.lerp_(least, share) / debias).exp().clamp(min=eps)
        h_max = (log_max.lerp_(greatest, share) / debias).exp().clamp(min=eps)
        variance = (square_avg / debias - (g_avg.norm() / debias).square()).clamp(min=eps)

        momentum, rate = tune((distance / debias * h_min).square() / (2 * variance), h_max / h_min)
        mu_avg.copy_(torch.where(step > 1, mu_avg.lerp(momentum, share), mu_avg))
        lr_avg.copy_(torch.where(step > 1, lr_avg.lerp(rate / h_min, share), lr_avg))


class GlobalYellowFin(Optimizer):
    """The authors' YellowFin: one tuner for all tensors, which tunes and then moves.

        α* and μ* as in `YellowFin`, from all gradients together, with α* ramped over 10 windows
        b ← μ*·b + g + weight_decay·p;  p ← p − lr·α*·b

    A gradient above the last hmax is scaled back to it, and lr·α*·‖g‖ is capped at 100.
    Zhang and Mitliagkas, "YellowFin and the art of momentum tuning" (2019). Use it when you cannot
    tune SGD by hand. Groups may differ only in `lr`, `weight_decay` and options. As upstream, the
    decay stays out of the statistics. Unlike upstream, the cubic is solved without its stray
    epsilon, and an error is raised rather than answered with an old checkpoint.
    """

    display_name = "YellowFin (one tuner)"

    lr: Float = 1.0
    start_lr: NonNegative = 1e-4
    start_momentum: Decay = 0
    beta: Decay = 0.999
    curv_win_width: Width = 20
    sparsity_debias: bool = False
    weight_decay: Float = 0

    def update(
        self,
        p: Tensor,
        g: Tensor,
        momentum_buffer: Tensor,
        g_avg: Tensor,
        tuner_step: Shared,
        tuned_lr: Annotated[Tensor, State(per="all", start="start_lr")],
        tuned_momentum: Annotated[Tensor, State(per="all", start="start_momentum")],
        h_max: Shared,
        curv_win: Annotated[Tensor, State(per="all", window="curv_win_width")],
        averages: Annotated[Tensor, State(per="all", window=6)],
    ) -> None:
        step, share, e = tuner_step.add_(1), 1 - self.beta, 1e-6
        debias = 1 - self.beta**step
        norm_avg, square_avg, log_min, log_max, distance, density_avg = averages

        def cap(norm: Tensor, limit: Tensor, applies: Tensor) -> Tensor:
            return torch.where(applies, ((limit.sqrt() + e) / (norm + e)).clamp(max=1), 1.0)

        norm = total(g.norm().square()).sqrt()
        outlier = cap(norm, 100 * h_max, step >= 3)
        norm = norm * outlier
        spike = cap(norm, h_max, (step >= 2) & (norm.square() >= h_max))
        # The new average's norm from the old one's, so that one pass measures everything.
        mean_square = (
            self.beta**2 * total(g_avg.norm().square())
            + 2 * self.beta * share * outlier * total((g_avg * g).sum())
            + (share * norm).square()
        )
        g_avg.lerp_(outlier * g, share)
        norm_avg.lerp_(norm, share)
        square_avg.lerp_(norm.square(), share)
        reach = distance.lerp_(norm_avg / (square_avg + e), share) / debias
        density = torch.ones_like(step)
        if self.sparsity_debias:
            nonzero = total((g != 0).sum(dtype=torch.float64)) / total(g.numel())
            density = density_avg.lerp_(nonzero, share) / debias
            reach = reach / (density.sqrt() + e)
        least, greatest = record(curv_win, step, torch.log(norm.square() + e))
        h_min = density * (log_min.lerp_(least, share) / debias).exp() + e
        h_max.copy_(density * (log_max.lerp_(greatest, share) / debias).exp())
        variance = density * (square_avg / debias - mean_square / debias**2).clamp(min=e)

        cubic = ((reach + e) * h_min).square() / (2 * (variance + e))
        momentum, rate = tune(cubic, ((h_max + e) / h_min).clamp(min=1 + e))
        ramp = (step / (10 * self.curv_win_width)).clamp(max=1)
        tuned_lr.copy_(torch.where(step > 1, ramp * rate / h_min, tuned_lr))
        tuned_momentum.copy_(torch.where(step > 1, momentum, tuned_momentum))

        rate = self.lr * tuned_lr
        rate = torch.where(rate * norm >= 100, 100 / torch.sqrt(norm.square() + e), rate)
        direction = outlier * spike * g
        if self.weight_decay:
            direction += self.weight_decay * p
        direction += tuned_momentum * momentum_buffer
        momentum_buffer.copy_(torch.where(tuned_momentum != 0, direction, momentum_buffer))
        p -= rate * direction
