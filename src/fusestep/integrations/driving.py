"""What every trainer needs of the optimizers that it drives: their averages, and their log."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fusestep.compiler.modes import has_methods
from fusestep.optim.base import BaseOptimizer


def unwrapped(optimizer: Any) -> BaseOptimizer | None:
    """Ours, from inside the wrappers of Accelerate, Lightning, DeepSpeed and ZeRO."""
    while optimizer is not None and not isinstance(optimizer, BaseOptimizer):
        optimizer = getattr(optimizer, "optimizer", getattr(optimizer, "optim", None))
    return optimizer


def is_averaged(optimizer: BaseOptimizer) -> bool:
    has_ema = any(group.get("ema_decay") is not None for group in optimizer.param_groups)
    return has_ema or any(has_methods(part.rule) for part in optimizer._engine.parts)


def show_average(optimizer: BaseOptimizer, is_watched: bool = True) -> None:
    """Evaluation is not watched, since what a `forward` does to its weights is no lasting edit."""
    optimizer._modes.edited()
    optimizer.eval()
    if is_watched:
        optimizer._modes.watch(optimizer.param_groups, optimizer.state)


@torch.no_grad()
def go_on_training(optimizer: BaseOptimizer) -> None:
    """The user has not asked for eval mode, so weights that were loaded or edited in it stay."""
    edited = {x: x.clone() for x in optimizer._modes.edited()}
    optimizer.train()
    for param, value in edited.items():
        param.copy_(value)
        optimizer._modes.left = None


@contextmanager
def with_averages(
    optimizers: Sequence[BaseOptimizer], is_in_step: bool, is_watched: bool = True
) -> Iterator[None]:
    """Between steps they stay in place, as they are in a run that resumes from this checkpoint.

    Schedule-Free's `train()` rounds, so every further switch would set the two runs apart.
    """
    for optimizer in optimizers:
        show_average(optimizer, is_watched)
    try:
        yield
    finally:
        for optimizer in optimizers:
            (go_on_training if is_in_step else show_average)(optimizer)


def step_values(optimizer: BaseOptimizer, model: nn.Module) -> dict[str, Tensor | float]:
    """What the last step has measured, for a trainer's log. Only statistics wait for the device."""
    outcome, values = optimizer._engine.outcome, dict[str, Tensor | float]()
    if outcome.has_norm:
        values["grad_norm"] = outcome.norm.float()
    if outcome.could_skip:
        values["skipped_steps"] = outcome.skipped_steps.float()
    return values | outcome.statistics(optimizer._members()).by_name(model)
