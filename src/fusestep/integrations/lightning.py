"""The callback that gives Lightning the averaged weights."""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from fusestep.integrations.driving import (
    go_on_training,
    show_average,
    step_values,
    unwrapped,
    with_averages,
)
from fusestep.optim.base import BaseOptimizer

__all__ = ["lightning_callback"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def lightning_callback() -> Any:
    """Makes Lightning validate, test, predict and save with the averaged weights.

        lightning.Trainer(callbacks=[fusestep.lightning_callback()])

    `fit` leaves the average in the model. What the step measures goes into the log.
    """
    # Each package has a `Callback` of its own, and the user's is among those that are imported.
    names = [x for x in _PACKAGES if x in sys.modules]
    names = names or [_PACKAGES[not importlib.util.find_spec("lightning")]]
    return _callback_class(*(importlib.import_module(x).Callback for x in names))()


@functools.cache
def _callback_class(*bases: type) -> type:
    return type("FusestepCallback", (_Hooks, *bases), {})


class _Hooks:
    _is_in_step = False

    def __reduce__(self) -> tuple[Any, ...]:
        """For strategies that spawn processes, which could not find the class by its name."""
        return lightning_callback, ()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Comes before `ckpt_path` is loaded, which a later `eval()` would overwrite."""
        self._eval(trainer)
        # No hook of a callback runs before the weights are gathered, or at all for weights alone.
        _wrap(trainer, "save_checkpoint", self._save_checkpoint, trainer)
        # The tuner saves a checkpoint, and then trains without the callbacks.
        _wrap(trainer.strategy, "on_train_batch_start", self._start_batch, trainer)

    def _save_checkpoint(
        self, trainer: Any, save: Callable[..., None], /, *args: Any, **kwargs: Any
    ) -> None:
        with with_averages(list(_optimizers(trainer).values()), self._is_in_step):
            save(*args, **kwargs)

    def _start_batch(self, trainer: Any, start: Callable[..., None], /, *args: Any) -> None:
        _train(trainer)
        start(*args)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._is_in_step = True
        _train(trainer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._is_in_step = False
        for index, optimizer in _optimizers(trainer).items():
            prefix = f"optimizer{index}" if len(trainer.optimizers) > 1 else "optimizer"
            for name, value in step_values(optimizer, pl_module).items() if trainer.loggers else ():
                pl_module.log(f"{prefix}/{name}", value, batch_size=1)

    def on_train_epoch_start(self, trainer: Any, *_: Any) -> None:
        _train(trainer)

    def _eval(self, trainer: Any, *_: Any, is_watched: bool = True) -> None:
        self._is_in_step = False
        for optimizer in _optimizers(trainer).values():
            show_average(optimizer, is_watched)

    on_validation_start = functools.partialmethod(_eval, is_watched=False)
    on_validation_epoch_end = on_train_end = _eval

    def on_exception(self, trainer: Any, *_: Any) -> None:
        with contextlib.suppress(Exception):  # which would hide the first
            self._eval(trainer)


class _Wrapped(functools.partial[None]):
    """Its last argument is the method that it stands for."""


def _wrap(owner: Any, name: str, wrapper: Callable[..., None], trainer: Any) -> None:
    method = getattr(owner, name)
    method = method.args[-1] if isinstance(method, _Wrapped) else method  # from an earlier stage
    setattr(owner, name, _Wrapped(wrapper, trainer, method))


def _train(trainer: Any) -> None:
    for optimizer in _optimizers(trainer).values():
        go_on_training(optimizer)


def _optimizers(trainer: Any) -> dict[int, BaseOptimizer]:
    """Ours, by their place among all."""
    return {i: x for i, x in enumerate(map(unwrapped, trainer.optimizers)) if x is not None}
