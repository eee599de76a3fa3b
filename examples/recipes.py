"""Each rule's settings for the small GPT, and the `torch.optim` optimizer to compare it with."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import torch
import typer
from torch import nn

import fusestep
from fusestep import schedules

Builder = Callable[..., torch.optim.Optimizer]

MAX_GRAD_NORM = 1.0

# `lr` is the peak of the schedule.
SETTINGS: dict[str, dict[str, Any]] = {
    "AdaBelief": {"lr": 3e-3},
    "Adadelta": {"lr": 3.0},
    "Adafactor": {"lr": 1e-1},
    "AdafactorHF": {"lr": 5e-3, "relative_step": False, "scale_parameter": False},
    "Adagrad": {"lr": 2e-2},
    "Adam": {"lr": 3e-3, "betas": (0.9, 0.99)},
    "Adamax": {"lr": 1e-2},
    "AdamW": {"lr": 3e-3, "betas": (0.9, 0.99), "weight_decay": 0.1},
    "AdamWScheduleFree": {"lr": 5e-3, "betas": (0.9, 0.99), "warmup_steps": 50},
    "Adan": {"lr": 1e-2},
    "AdEMAMix": {"lr": 3e-3},
    "Adopt": {"lr": 2e-3, "betas": (0.9, 0.99)},
    "ASGD": {"lr": 0.5},
    "BoundedAdagrad": {"lr": 3e-2, "initial_accumulator": 1e-4},
    "CAME": {"lr": 5e-4},
    "FTRL": {"lr": 1e-2, "initial_accumulator": 1e-12},
    "GaLoreAdamW": {"lr": 1e-2, "rank": 32, "update_proj_gap": 50},
    "GlobalYellowFin": {"lr": 1.0},
    "Lamb": {"lr": 2e-2},
    "Lars": {"lr": 10.0, "weight_decay": 1e-5},
    "Lion": {"lr": 1e-3},
    "Momentum": {"lr": 0.2, "momentum": 0.9},
    "Muon": {"lr": 8e-3, "betas": (0.9, 0.99)},
    "MuonAdamW": {"lr": 8e-3, "betas": (0.9, 0.99)},
    "NAdam": {"lr": 5e-3},
    "Nesterov": {"lr": 0.2, "momentum": 0.9},
    "NorMuon": {"lr": 8e-3, "betas": (0.9, 0.99)},
    "OnlineYogi": {"lr": 3e-4, "initial_v": 1e-20},
    "Prodigy": {"lr": 1.0, "d0": 1e-4, "betas": (0.9, 0.99)},
    "ProximalAdagrad": {"lr": 3e-2, "initial_accumulator": 1e-4},
    "ProximalYogi": {"lr": 3e-3, "eps": 1e-5, "initial_v": 1e-9},
    "RAdam": {"lr": 1e-2, "betas": (0.9, 0.99)},
    "RMSprop": {"lr": 2e-3},
    "RMSpropMX": {"lr": 5e-4, "centered": True},
    "RMSpropTF": {"lr": 1e-2, "eps": 1e-3, "momentum": 0.9},
    "RowwiseAdagrad": {"lr": 2e-2},
    "Rprop": {"lr": 1e-3, "step_sizes": (1e-4, 2e-3)},
    "SGD": {"lr": 0.2, "momentum": 0.9},
    "SGDScheduleFree": {"lr": 1.0, "warmup_steps": 50},
    "SOAP": {"lr": 3e-3},
    "SparseAdam": {"lr": 5e-3},
    "YellowFin": {"lr": 1.0, "eps": 1e-2},
}

# The first two recompute each weight in proportion to the rate, so a schedule would rescale the
# model. The others average their weights in place of a schedule.
CONSTANT_RATE = ("FTRL", "OnlineYogi", "AdamWScheduleFree", "SGDScheduleFree")

# These take only hidden matrices, so `MuonAdamW` gives the other parameters to AdamW.
MATRIX_RULES = {"Muon": "Muon", "MuonAdamW": "Muon", "NorMuon": "NorMuon"}


def rule_named(name: str) -> str:
    for rule in SETTINGS:
        if rule.lower() == name.lower():
            return rule
    raise typer.BadParameter(f"{name!r} is not one of {', '.join(SETTINGS)}")


RuleOption = Annotated[
    str, typer.Option(parser=rule_named, metavar="NAME", help="Any shipped rule.")
]


def schedule(optimizer: torch.optim.Optimizer, steps: int) -> fusestep.Scheduler:
    """Warms up to the optimizer's rate in a tenth of the steps, then follows a cosine down."""
    peak, warm_up = optimizer.defaults["lr"], steps // 10
    if type(optimizer).__name__ in CONSTANT_RATE:
        return fusestep.Scheduler(optimizer, lr=schedules.fixed(peak))
    decay = schedules.cosine(peak, steps - warm_up, final=peak / 10)
    return fusestep.Scheduler(optimizer, lr=schedules.warm_up(decay, warm_up))


def torch_counterpart(rule: str) -> str:
    """The namesake in `torch.optim` if there is one that takes all of a model, or else AdamW."""
    return rule if hasattr(torch.optim, rule) and rule not in ("SparseAdam", "Muon") else "AdamW"


def fusestep_optimizer(
    name: str, params: Iterable[nn.Parameter], **settings: Any
) -> torch.optim.Optimizer:
    return fusestep.create(name, params, **{"max_grad_norm": MAX_GRAD_NORM} | settings)


def for_model(name: str, model: nn.Module, **settings: Any) -> torch.optim.Optimizer:
    if name not in MATRIX_RULES:
        return fusestep_optimizer(name, model.parameters(), **settings)
    rule = getattr(fusestep, MATRIX_RULES[name])
    return fusestep.MuonAdamW(model, rule=rule, **{"max_grad_norm": MAX_GRAD_NORM} | settings)


def torch_optimizer(
    name: str, params: Iterable[nn.Parameter], **settings: Any
) -> torch.optim.Optimizer:
    """`torch.optim` at its best, fused where it can be, with `clip_grad_norm_` inside its step."""
    kind, params = getattr(torch.optim, name), list(params)
    mode = {"fused": True} if "fused" in inspect.signature(kind).parameters else {}
    optimizer = kind(params, **mode, **settings)

    def clip(*_: object) -> None:
        nn.utils.clip_grad_norm_(params, MAX_GRAD_NORM)

    optimizer.register_step_pre_hook(clip)
    return optimizer


def label(optimizer: torch.optim.Optimizer) -> str:
    library = "fusestep" if isinstance(optimizer, fusestep.Optimizer) else "torch.optim"
    mode = " (fused)" if optimizer.defaults.get("fused") else ""
    return f"{library}.{type(optimizer).__name__}{mode}"
