"""The options of every optimizer, written in the rule language around its `update`."""

import math
from collections import ChainMap
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

import torch

from fusestep.language.fields import ORDERED, Decay, Float, NonNegative, Range
from fusestep.language.graph import F64, Extent
from fusestep.language.reductions import rescaled
from fusestep.language.rule import Rule
from fusestep.language.symbolic import Symbolic, lift
from fusestep.language.trace import current_trace

Bounds = Annotated[tuple[Float | None, Float | None] | None, ORDERED, Range(finite=False)]

STATE_DTYPES = (None, torch.float32, torch.bfloat16, torch.int8)
STORAGE_OPTIONS = ("state_dtype", "master_bits")
SWITCHES = ("foreach", "fused", "capturable", "differentiable")

# The totals that a step reports. The first norm that a step has is `grad_norm`.
SQUARED_NORMS = ("global", "tensor", "unclipped")
NONFINITE = "nonfinite"
OUTPUTS = frozenset([*SQUARED_NORMS, NONFINITE])


class Options(Rule):
    _: KW_ONLY
    maximize: bool = False
    rescale_grad: Float = 1.0
    skip_nonfinite: bool = False
    max_grad_norm: Annotated[Float, Range(ge=0, finite=False)] | None = None
    norm_scope: Literal["global", "tensor"] = "global"
    grad_bounds: Bounds = None
    l1_penalty: NonNegative = 0.0
    lr_factor: NonNegative = 1.0
    decoupled_decay: NonNegative = 0.0
    decay_with_lr: bool = True
    param_bounds: Bounds = None
    ema_decay: Decay | None = None
    lazy: bool | None = None
    sum_duplicates: bool = True
    state_dtype: torch.dtype | None = None
    master_bits: Literal[24, 32] | None = None
    rounding: Literal["stochastic", "nearest"] = "stochastic"
    seed: int = 0
    # torch.optim's execution switches, which change no result here.
    foreach: bool | None = None
    fused: bool | None = None
    capturable: bool = False
    differentiable: bool = False


def check_options(self: Options) -> None:
    if self.differentiable:
        raise ValueError("differentiable=True is not supported: autograd cannot see into a kernel")
    if self.state_dtype not in STATE_DTYPES:
        raise ValueError(f"state_dtype must be one of {STATE_DTYPES}, got {self.state_dtype}")
    uses_lr = self.lr_factor != 1 or (self.decoupled_decay and self.decay_with_lr)
    if uses_lr and vars(self)["_values"].get("lr") is None:
        raise ValueError("lr_factor and decay_with_lr need a field named lr, and there is none")
    if not self.sum_duplicates and (self.max_grad_norm or self.skip_nonfinite):
        raise ValueError(
            "sum_duplicates=False cannot go with max_grad_norm or skip_nonfinite, "
            "which look at the summed gradient"
        )


@dataclass(frozen=True)
class Surroundings:
    """What the step as a whole asks of one group's program."""

    grad_scale: Any  # GradScaler's, still to be divided out
    skip: Any  # non-zero: the runtime has found a reason to skip
    checks_finite: bool  # some group has skip_nonfinite


def prepare_gradient(
    self: Options, p: Any, g: Any, around: Surroundings
) -> tuple[Symbolic, Symbolic | None]:
    """The gradient as the rule sees it, and the condition on which the step is skipped."""
    factors: list[Any] = [-1.0] if self.maximize else []
    if around.grad_scale is not None:
        factors.append(1 / around.grad_scale)
    if self.rescale_grad != 1:
        factors.append(self.rescale_grad)
    scale: Any = lift(1.0)
    for factor in factors:
        scale = scale * factor

    skip: Any = None if around.skip is None else around.skip != 0
    if around.checks_finite:
        # Squares are summed in float64, where only those of float64 elements can overflow.
        probe = (g * 0).sum() if g.dtype == F64 else g.norm()
        nonfinite = _total(~probe.isfinite(), NONFINITE) != 0
        skip = nonfinite if skip is None else skip | nonfinite

    if limit := self.max_grad_norm:
        norm = g.norm() * abs(scale)
        overall = _total(norm.square(), self.norm_scope).sqrt()
        norm = overall if self.norm_scope == "global" else norm
        clips: Any = (limit > 0) & (limit < math.inf)  # a tensor may hold zero, too
        scale = scale * torch.where(clips, (limit / (norm + 1e-6)).clamp(max=1.0), 1.0)
    elif around.checks_finite:
        _total((g.norm() * scale).square(), "unclipped")
    if factors or self.max_grad_norm:
        g = rescaled(g, scale)

    g = _clamped(g, self.grad_bounds)
    if self.l1_penalty:
        g = g + self.l1_penalty * p.sign()
    return g, skip


def run_update(self: Options, p: Any, update: Callable[[Options], None]) -> None:
    """Runs the rule between the options that act on the rate and on the parameter."""
    values = vars(self)["_values"]
    if self.lr_factor != 1:
        values = ChainMap({"lr": values["lr"] * self.lr_factor}, values)
    if self.decoupled_decay is not True and self.decoupled_decay:  # True is a rule's own switch
        p *= 1 - self.decoupled_decay * (values["lr"] if self.decay_with_lr else 1)
    update(self._bind(values))
    p.copy_(_clamped(p, self.param_bounds))


def _clamped(x: Any, bounds: tuple[Any, Any] | None) -> Any:
    return x if bounds is None else x.clamp(*bounds)


def _total(x: Symbolic, name: str) -> Any:
    return Symbolic(current_trace().total(x.node.cast(F64), name), Extent.SHARED)
