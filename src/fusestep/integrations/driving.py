"""What every trainer needs of the optimizers that it drives: their averages, and their log."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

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


@contextmanager
def saving_averages(optimizers: Sequence[BaseOptimizer], is_in_step: bool) -> Iterator[None]:
    """Between steps they stay in place, as they are in a run that resumes from this checkpoint.

    Schedule-Free's `train()` rounds, so every further switch would set the two runs apart.
    """
    for optimizer in optimizers:
        optimizer.eval()
    try:
        yield
    finally:
        for optimizer in optimizers if is_in_step else ():
            optimizer.train()


def step_values(optimizer: BaseOptimizer, model: nn.Module) -> dict[str, Tensor | float]:
    """What the last step has measured, for a trainer's log. Only statistics wait for the device."""
    outcome, values = optimizer._engine.outcome, dict[str, Tensor | float]()
    if outcome.has_norm:
        values["grad_norm"] = outcome.norm.float()
    if outcome.could_skip:
        values["skipped_steps"] = outcome.skipped_steps.float()
    return values | outcome.statistics(optimizer._members()).by_name(model)
