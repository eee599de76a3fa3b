"""Hooks into a Hugging Face `Trainer`: who builds the optimizer, who clips, and what is saved."""

import functools
import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

from torch import Tensor

from fusestep.host import wrappers
from fusestep.integrations.driving import (
    go_on_training,
    is_averaged,
    show_average,
    step_values,
    unwrapped,
    with_averages,
)
from fusestep.optim.base import BaseOptimizer

# No callback runs before a model is saved or the best one is loaded, or in place of the clipping.
_WRAPPED = {
    "create_optimizer": "_create_optimizer",
    "save_model": "_with_averages",
    "_load_best_model": "_with_averages",
    "evaluation_loop": "_evaluating",
    "_clip_grad_norm": "_unless_the_step_clips",
    "_get_grad_norm": "_unless_the_step_clips",
    "log": "_log",
}


def attach(trainer: Any, prepare: Callable[[], None], has_own_limit: bool) -> None:
    """`prepare` runs whenever the trainer is about to build an optimizer."""
    if missing := [name for name in _WRAPPED if not hasattr(trainer, name)]:
        raise TypeError(
            f"for_trainer: this Trainer has no {', '.join(missing)}. Upgrade Transformers, or give "
            "for_trainer the training arguments"
        )
    callbacks = trainer.callback_handler.callbacks
    if not (hooks := next((x for x in callbacks if isinstance(x, _Hooks)), None)):
        callback = import_module("transformers").TrainerCallback
        hooks = type("FusestepCallback", (_Hooks, callback), {})(trainer)
        callbacks.insert(0, hooks)  # so that the others see the average when training ends
        for name, wrapper in _WRAPPED.items():
            method = getattr(trainer, name)
            wrapped = functools.partial(getattr(hooks, wrapper), method)
            setattr(trainer, name, functools.update_wrapper(wrapped, method))
    hooks.prepare, hooks.has_own_limit = prepare, has_own_limit


class _Hooks:
    prepare: Callable[[], None]
    has_own_limit: bool  # a `max_grad_norm` among the options, even if it is None

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._optimizer: BaseOptimizer | None = None  # that of the last run
        self._own_limits: dict[Tensor, Any] = {}  # as the optimizer was built
        self._follows_arguments = self._step_clips = self._is_in_step = False

    def _create_optimizer(self, create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if trainer.optimizer is None:
            self.prepare()
        created = create(*args, **kwargs)
        optimizer = unwrapped(trainer.optimizer)
        if optimizer is not None and optimizer is not self._optimizer:
            if trainer.is_deepspeed_enabled and is_averaged(optimizer):
                raise ValueError(
                    "for_trainer: DeepSpeed gives the optimizer a copy of the weights, so no saved "
                    "model could hold the average: use FSDP2 or DDP"
                )
            self._optimizer = optimizer
            self._follows_arguments = not (self.has_own_limit or _clips(optimizer))
            groups = optimizer.param_groups
            self._own_limits = {x: its["max_grad_norm"] for its in groups for x in its["params"]}
        return created

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        """Comes after a checkpoint is loaded, so this run's limit wins, as in `Trainer`."""
        trainer, optimizer = self._trainer, self._optimizer
        if optimizer is None or optimizer is not unwrapped(trainer.optimizer):
            raise ValueError(
                "for_trainer: the trainer's optimizer is not fusestep's. It was given another, or "
                "its own create_optimizer() or DeepSpeed's configuration builds one"
            )
        is_cut = trainer.is_deepspeed_enabled or any(map(wrappers.flattener, optimizer._params()))
        self._step_clips = not (is_cut and self._follows_arguments)
        for group in optimizer.param_groups if self._follows_arguments and not is_cut else ():
            only_measuring = math.inf if group.get("sum_duplicates", True) else None
            group["max_grad_norm"] = max(args.max_grad_norm or 0, 0) or only_measuring
        for group in () if self._follows_arguments else optimizer.param_groups:
            for param in self._own_limits.keys() & group["params"][:1]:
                group["max_grad_norm"] = self._own_limits[param]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._is_in_step = True
        for optimizer in self._optimizers():
            go_on_training(optimizer)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._optimizer is not None and self._trainer.accelerator.scaler is not None:
            self._skipped_before = self._optimizer.skipped_steps

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        """A step that unscales hides an overflow from Accelerate, and the schedule would go on."""
        self._is_in_step, trainer = False, self._trainer
        if self._optimizer is not None and trainer.accelerator.scaler is not None:
            is_skipped = bool(self._optimizer.skipped_steps > self._skipped_before)
            trainer.optimizer._is_overflow = is_skipped or trainer.optimizer.step_was_skipped

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._is_in_step = False
        for optimizer in self._optimizers():
            show_average(optimizer)

    def _optimizers(self) -> list[BaseOptimizer]:
        optimizer = unwrapped(self._trainer.optimizer)
        return [] if optimizer is None else [optimizer]

    def _with_averages(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with with_averages(self._optimizers(), self._is_in_step):
            return method(*args, **kwargs)

    def _evaluating(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with with_averages(self._optimizers(), self._is_in_step, is_watched=False):
            return method(*args, **kwargs)

    def _unless_the_step_clips(
        self, method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        return None if self._step_clips else method(*args, **kwargs)

    def _log(
        self, log: Callable[..., Any], /, logs: dict[str, float], *args: Any, **kwargs: Any
    ) -> Any:
        for optimizer in self._optimizers() if "loss" in logs else ():
            logs |= {
                name: float(value)
                for name, value in step_values(optimizer, self._trainer.model).items()
            }
        return log(logs, *args, **kwargs)


def _clips(optimizer: BaseOptimizer) -> bool:
    return any(group.get("max_grad_norm") is not None for group in optimizer.param_groups)
