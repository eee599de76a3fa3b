"""Refuses a scaled loss. Nothing tells an optimizer of one, so this listens to the scalers."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import torch

from fusestep.host import torch_private

_scalers: weakref.WeakSet[Any] = weakref.WeakSet()  # those that have scaled something
_is_in_block = ContextVar("is_in_block", default=False)


def watch(kind: Any = torch.amp.GradScaler) -> None:
    """Wraps the methods that scale, once, in this class and its subclasses."""
    for name in ("scale", torch_private.FIRST_SCALE):
        if (method := vars(kind).get(name)) and not hasattr(method, "is_watched"):
            setattr(kind, name, _watched(method))
    for subclass in kind.__subclasses__():
        watch(subclass)


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def watched(scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled():
            _scalers.add(scaler)
            if _is_in_block.get():
                _refuse()
        return method(scaler, *args, **kwargs)

    vars(watched)["is_watched"] = True
    return watched


@contextmanager
def refusing_loss_scales() -> Iterator[None]:
    watch()
    if any(map(torch_private.is_scale_in_a_graph, _scalers)):
        _refuse()
    token = _is_in_block.set(True)
    try:
        yield
    finally:
        _is_in_block.reset(token)


def _refuse() -> NoReturn:
    raise ValueError(
        "step_in_backward() cannot go with GradScaler, which needs every gradient before it "
        "lets a step happen: train in bfloat16, or call scaler.step(optimizer) after backward()"
    )
