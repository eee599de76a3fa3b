"""The options of every optimizer, written in the rule language around its `update`."""

import functools
import math
import operator
from collections import ChainMap
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Annotated, Any, Literal, NamedTuple

import torch

from fusestep.language.fields import ORDERED, Decay, Float, NonNegative, Positive, Range
from fusestep.language.graph import F64, Extent, Node
from fusestep.language.reductions import rescaled
from fusestep.language.rule import Rule
from fusestep.language.states import MAX_WINDOW, State
from fusestep.language.symbolic import Symbolic, lift
from fusestep.language.trace import current_trace

Bounds = Annotated[tuple[Float | None, Float | None] | None, ORDERED, Range(finite=False)]

STATE_DTYPES = (None, torch.float32, torch.bfloat16, torch.int8)
STORAGE_OPTIONS = ("state_dtype", "master_bits", "state_dir")
SWITCHES = ("foreach", "fused", "capturable", "differentiable")

# The totals that a step reports. The first norm that a step has is `grad_norm`.
SQUARED_NORMS = ("global", "tensor", "unclipped", "watched")
VETOES = NONFINITE, SPIKE = "nonfinite", "spike"
OUTPUTS = frozenset([*SQUARED_NORMS, *VETOES])

STATISTICS = "statistics"
UNSAVED = {STATISTICS, "state_dir"}  # the options that checkpoints leave out
RECENT_NORMS = "param:recent_norms"  # newest first, and negative where there is none yet
SPIKE_STATES = {RECENT_NORMS: State(per="all", window="spike_window", start=-1)}


class Options(Rule):
    _: KW_ONLY
    maximize: bool = False
    rescale_grad: Float = 1.0
    skip_nonfinite: bool = False
    skip_spikes: Positive | None = None
    spike_window: Annotated[int, Range(ge=2, le=MAX_WINDOW)] = 128
    statistics: bool = False
    max_grad_norm: Annotated[Float, Range(ge=0, finite=False)] | None = None
    norm_scope: Literal["global", "tensor"] = "global"
    grad_bounds: Bounds = None
    l1_penalty: NonNegative = 0.0
    lr_factor: NonNegative = 1.0
    decoupled_decay: NonNegative = 0.0
    decay_with_lr: bool = True
    param_bounds: Bounds = None
    ema_decay: Decay | None = None
    lazy: Literal[True, False, "catch_up"] | None = None
    sum_duplicates: bool = True
    state_dtype: torch.dtype | None = None
    master_bits: Literal[24, 32] | None = None
    state_dir: str | PathLike[str] | None = None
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
    takes_norm = self.max_grad_norm or self.skip_nonfinite or self.skip_spikes or self.statistics
    if takes_norm and not self.sum_duplicates:
        raise ValueError(
            "sum_duplicates=False cannot go with max_grad_norm, skip_nonfinite, skip_spikes or "
            "statistics, which look at the summed gradient"
        )


@dataclass(frozen=True)
class Surroundings:
    """What the step as a whole asks of one group's program."""

    grad_scale: Any  # GradScaler's, still to be divided out
    skip: Any  # non-zero: the runtime has found a reason to skip
    checks_finite: bool  # some group has skip_nonfinite
    checks_spikes: bool  # likewise


class Prepared(NamedTuple):
    gradient: Symbolic  # as the rule sees it
    norm: Node  # unscaled, before clipping
    scale: Node  # that the gradient was multiplied by
    skip: Node | None  # the condition on which the step is skipped


def prepare_gradient(self: Options, p: Any, g: Any, around: Surroundings, recent: Any) -> Prepared:
    """`recent` is the window of norms, if this group has skip_spikes."""
    factors: list[Any] = [-1.0] if self.maximize else []
    if around.grad_scale is not None:
        factors.append(1 / around.grad_scale)
    if self.rescale_grad != 1:
        factors.append(self.rescale_grad)
    scale: Any = lift(1.0)
    for factor in factors:
        scale = scale * factor

    own_norm = g.norm() * abs(scale)
    reasons = [] if around.skip is None else [around.skip != 0]
    if around.checks_finite:
        # Squares are summed in float64, where only those of float64 elements can overflow.
        probe = (g * 0).sum() if g.dtype == F64 else g.norm()
        reasons.append(_total(~probe.isfinite(), NONFINITE) != 0)
    if around.checks_spikes or recent is not None:
        overall = _total(own_norm.square(), "watched").sqrt()
        # A group without the option has no spikes, but must say so at the same stage as the others.
        is_spike = overall < 0 if recent is None else _is_spike(overall, recent, self.skip_spikes)
        reasons.append(_total(is_spike, SPIKE) != 0)

    if limit := self.max_grad_norm:
        overall = _total(own_norm.square(), self.norm_scope).sqrt()
        norm = overall if self.norm_scope == "global" else own_norm
        clips: Any = (limit > 0) & (limit < math.inf)  # a tensor may hold zero, too
        scale = scale * torch.where(clips, (limit / (norm + 1e-6)).clamp(max=1.0), 1.0)
    elif around.checks_finite:
        _total((g.norm() * scale).square(), "unclipped")
    if factors or self.max_grad_norm:
        g = rescaled(g, scale)

    g = clamped(g, self.grad_bounds)
    if self.l1_penalty:
        g = g + self.l1_penalty * p.sign()
    skip = functools.reduce(operator.or_, reasons).node if reasons else None
    return Prepared(g, own_norm.node, scale.node, skip)


def _is_spike(norm: Any, recent: Any, deviations: Any) -> Any:
    """Also enters the norm into the window, so that a lasting rise soon stops being a spike."""
    is_there = recent >= 0
    count = is_there.sum()
    mean = torch.where(is_there, recent, 0).sum() / count
    spread = (torch.where(is_there, recent - mean, 0).square().sum() / (count - 1)).sqrt()
    is_spike = (2 * count >= len(recent)) & (norm - mean > deviations * spread)
    shifted = recent.clone()
    shifted[1:], shifted[0] = recent[:-1], norm
    recent.copy_(torch.where(norm.isfinite(), shifted, recent))
    return is_spike | ~norm.isfinite()


def run_update(self: Options, p: Any, update: Callable[[Options], None]) -> None:
    """Runs the rule between the options that act on the rate and on the parameter."""
    if (decay := decay_of(self)) is not None:
        p *= 1 - decay
    update(self._bind(_with_rate(self)))
    p.copy_(clamped(p, self.param_bounds))


def decay_of(self: Options) -> Any:
    """The share of each weight that this step takes away, or None."""
    if self.decoupled_decay is True or not self.decoupled_decay:  # True is a rule's own switch
        return None
    return self.decoupled_decay * (_with_rate(self)["lr"] if self.decay_with_lr else 1)


def _with_rate(self: Options) -> Any:
    values = vars(self)["_values"]
    if self.lr_factor != 1:
        return ChainMap({"lr": values["lr"] * self.lr_factor}, values)
    return values


def clamped(x: Any, bounds: tuple[Any, Any] | None) -> Any:
    return x if bounds is None else x.clamp(*bounds)


def _total(x: Symbolic, name: str) -> Any:
    return Symbolic(current_trace().total(x.node.cast(F64), name), Extent.SHARED)
