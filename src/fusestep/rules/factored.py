"""Rules that keep a matrix's second moments as one value for each row and one for each column.

As in their references, the matrices are a tensor's last two dimensions.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor

from fusestep.language.fields import Float, Fraction, NonNegative, Positive, Range
from fusestep.language.states import State
from fusestep.optim.optimizer import Optimizer
from fusestep.rules.markers import Squares

Rows = Annotated[Tensor, State(per="row")]
Columns = Annotated[Tensor, State(per="column")]
FlatRows = Annotated[Tensor, State(per="row", keepdim=False)]
FlatColumns = Annotated[Tensor, State(per="column", keepdim=False)]
Scalar = Annotated[Tensor, State(per="tensor")]
Exponent = Annotated[Float, Range(le=0)]


def rms(x: Tensor) -> Tensor:
    return torch.div(x.norm(), x.numel() ** 0.5)


def clipping(update: Tensor, threshold: Float) -> Tensor:
    """The factor that holds an update's root mean square to the threshold."""
    return 1 / (rms(update) / threshold).clamp(min=1)


def factored_rsqrt(
    x: Tensor, rows: Tensor, columns: Tensor, weight: Float, eps: Float = 0, floor: Float = 0
) -> tuple[Tensor, Tensor]:
    """Averages x² + eps over rows and columns. Returns the two factors of 1 / √(its estimate).

    Roots are taken of each part, so none is taken for an element, and no quotient underflows.
    """
    rows.lerp_(x.square().mean(dim=-1, keepdim=True) + eps, weight)
    columns.lerp_(x.square().mean(dim=-2, keepdim=True) + eps, weight)
    return rows.mean(dim=-2, keepdim=True).clamp(min=floor).sqrt() / rows.sqrt(), columns.rsqrt()


def normalized(
    x: Tensor, rows: Tensor, columns: Tensor, squares: Tensor, weight: Float, eps: Float
) -> Tensor:
    """x over the root of its average square, which is factored unless x is a vector."""
    if x.ndim < 2:
        return x / squares.lerp_(x.square() + eps, weight).sqrt()
    by_row, by_column = factored_rsqrt(x, rows, columns, weight, eps)
    return x * by_row * by_column  # in this order, a zero stays zero however large both are


class Adafactor(Optimizer, torch.optim.Adafactor):
    """Adam without momentum, in the memory of one row and one column: `torch.optim`'s form.

        r, c ← averages of g²'s row and column means, with the weight t^beta2_decay
        V = r·c / max(mean r, ε1);  u = g / √max(V, ε1²)        (a vector keeps V itself)
        α = max(ε2, rms p)·min(lr, 1/√t);  p ← (1 − lr·weight_decay)·p − α·u / max(1, rms u / d)

    Shazeer and Stern, "Adafactor: adaptive learning rates with sublinear memory cost" (2018).
    Use it where Adam's state does not fit. ε1 = None is the precision in which each tensor is
    computed. Not reproduced: PyTorch takes it from a group's first tensor, and in bfloat16 its
    0.0078 damps all smaller gradients; and its V overflows at gradients of 1e10.
    """

    matrix_view: ClassVar[str] = "stack"

    lr: Float = 1e-2
    beta2_decay: Exponent = -0.8
    eps: tuple[Float | None, Float] = (None, 1e-3)
    d: Annotated[Float, Range(ge=1)] = 1.0
    weight_decay: Float = 0.0

    def update(
        self, p: Tensor, g: Tensor, step: Tensor, row_var: Rows, col_var: Columns, variance: Squares
    ) -> None:
        (eps1, eps2), weight = self.eps, step**self.beta2_decay
        if eps1 is None:
            eps1 = torch.finfo(torch.promote_types(p.dtype, torch.float32)).eps
        if p.ndim < 2:
            scale = variance.lerp_(g.square(), weight).rsqrt()
        else:
            scale = torch.mul(*factored_rsqrt(g, row_var, col_var, weight, floor=eps1))
        update = g * scale.clamp(max=1 / eps1)
        rate = rms(p).clamp(min=eps2) * step.rsqrt().clamp(max=self.lr)
        if self.weight_decay:
            p *= 1 - self.lr * self.weight_decay
        p -= rate * clipping(update, self.d) * update


def step_size(self: "AdafactorHF | SimpleNamespace", step: Tensor, RMS: Tensor) -> Float:
    rate = self.lr
    if self.relative_step or rate is None:
        rate = step.rsqrt().clamp(max=1e-6 * step if self.warmup_init else 1e-2)
    return rate * RMS.clamp(min=self.eps[1]) if self.scale_parameter else rate


class AdafactorHF(Optimizer):
    """Adafactor as Transformers and fairseq have it, with optional momentum.

        r, c ← averages of (g² + ε1)'s row and column means, with the weight t^decay_rate
        α = lr, or with relative_step min(1e-6·t if warmup_init else 0.01, 1/√t)
        α ← α·max(ε2, rms p) if scale_parameter;  u = g / √(r·c / mean r)
        u ← α·u / max(1, rms u / clip_threshold), averaged with beta1 if that is given
        p ← (1 − α·weight_decay)·p − u

    Shazeer and Stern, "Adafactor: adaptive learning rates with sublinear memory cost" (2018).
    Use it to fine-tune T5 and its kin, or to go on with a run of Transformers' class. Not
    reproduced: there, a row and a column of zeros beside large gradients give NaN, and loading
    a checkpoint rounds the state to the dtype of 16-bit weights.
    """

    matrix_view: ClassVar[str] = "stack"

    lr: Float | None = None
    eps: tuple[Float, Float] = (1e-30, 1e-3)
    clip_threshold: Positive = 1.0
    decay_rate: Exponent = -0.8
    beta1: Float | None = None
    weight_decay: Float = 0.0
    scale_parameter: bool = True
    relative_step: bool = True
    warmup_init: bool = False

    def _check_arguments(self) -> None:
        if self.relative_step and self.lr is not None:
            raise ValueError("lr needs relative_step=False")
        if self.warmup_init and not self.relative_step:
            raise ValueError("warmup_init=True needs relative_step=True")

    def check(self) -> None:
        if self.lr is None and not self.relative_step:
            raise ValueError("relative_step=False needs an lr")

    @staticmethod
    def _get_lr(param_group: Mapping[str, Any], param_state: Mapping[str, Any]) -> float:
        """A tensor's last α. Transformers' `AdafactorSchedule` calls this, for its log."""
        step, RMS = (torch.as_tensor(param_state.get(key, 0.0)) for key in ("step", "RMS"))
        return float(step_size(SimpleNamespace(**param_group), step, RMS))

    def update(
        self,
        p: Tensor,
        g: Tensor,
        step: Tensor,
        exp_avg: Tensor,
        exp_avg_sq_row: FlatRows,
        exp_avg_sq_col: FlatColumns,
        exp_avg_sq: Squares,
        RMS: Scalar,
    ) -> None:
        eps1, weight = self.eps[0], step**self.decay_rate
        rate = step_size(self, step, RMS.copy_(rms(p)))
        update = normalized(g, exp_avg_sq_row, exp_avg_sq_col, exp_avg_sq, weight, eps1)
        update = rate * clipping(update, self.clip_threshold) * update
        if self.beta1 is not None:
            update = exp_avg.lerp_(update, 1 - self.beta1)
        if self.weight_decay:
            p *= 1 - rate * self.weight_decay
        p -= update


class CAME(Optimizer):
    """Adafactor with momentum, whose step is shorter where the updates stray from that momentum.

        u = g / √F(g² + ε1, β2);  u ← u / max(1, rms u / clip_threshold);  m ← β1·m + (1 − β1)·u
        p ← (1 − lr·weight_decay)·p − lr·m / √F((u − m)² + ε2, β3)      (a vector has no divisor)

    F is Adafactor's estimate r·c / mean r, from averages of the row and column means.
    Luo et al., "CAME: confidence-guided adaptive memory efficient optimization" (2023). Use it
    where Adafactor is unstable, at a lower rate than Adam's: nothing is debiased, so a matrix first
    moves 11 times `lr`. Not reproduced: in came-pytorch, a row and a column of zeros beside large
    gradients give NaN, and loading a checkpoint rounds the state to the dtype of 16-bit weights.
    """

    matrix_view: ClassVar[str] = "stack"

    lr: Float = 2e-4  # the reference has none, and its examples have this
    eps: tuple[Float, Float] = (1e-30, 1e-16)
    clip_threshold: Positive = 1.0
    betas: tuple[Fraction, Fraction, Fraction] = (0.9, 0.999, 0.9999)
    weight_decay: NonNegative = 0.0

    def update(
        self,
        p: Tensor,
        g: Tensor,
        step: Tensor,
        exp_avg: Tensor,
        exp_avg_sq_row: FlatRows,
        exp_avg_sq_col: FlatColumns,
        exp_avg_res_row: FlatRows,
        exp_avg_res_col: FlatColumns,
        exp_avg_sq: Squares,
        RMS: Scalar,
    ) -> None:
        (eps1, eps2), (beta1, beta2, beta3) = self.eps, self.betas
        RMS.copy_(rms(p))  # only because the reference's checkpoints have it
        update = normalized(g, exp_avg_sq_row, exp_avg_sq_col, exp_avg_sq, 1 - beta2, eps1)
        update = clipping(update, self.clip_threshold) * update
        direction = exp_avg.lerp_(update, 1 - beta1)
        if p.ndim >= 2:
            by_row, by_column = factored_rsqrt(
                update - exp_avg, exp_avg_res_row, exp_avg_res_col, 1 - beta3, eps2
            )
            direction = direction * by_row * by_column
        if self.weight_decay:
            p *= 1 - self.lr * self.weight_decay
        p -= self.lr * direction
