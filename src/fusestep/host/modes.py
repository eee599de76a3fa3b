"""PyTorch's stacks of modes, through which `fuse` sees the calls of another library's step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._device import DeviceContext

# While a step is recorded: what pauses that, for code that reaches tensors by their addresses.
recording: ContextVar[Callable[[], AbstractContextManager[None]] | None] = ContextVar(
    "recording", default=None
)

pop_dispatch_mode: Callable[[None], Any] = torch._C._pop_torch_dispatch_stack
push_dispatch_mode: Callable[[Any], None] = torch._C._push_on_torch_dispatch_stack
is_autocasting: Callable[[], bool] = torch._C._is_any_autocast_enabled


def are_innermost(function_mode: Any, dispatch_mode: Any) -> bool:
    found = torch.overrides._get_current_function_mode()
    other = torch.utils._python_dispatch._get_current_dispatch_mode()
    return found is function_mode and other is dispatch_mode


def is_python_in_calls() -> bool:
    """Whether PyTorch's C functions run Python, as they do under `torch.set_default_device`."""
    return torch._C._is_torch_function_mode_enabled() or torch._C._len_torch_dispatch_stack() > 0


def is_any_active() -> bool:
    """But for the one that sets the default device."""
    stack = torch.overrides._get_current_function_mode_stack()
    has_function_mode = any(type(x) is not DeviceContext for x in stack)
    return has_function_mode or torch._C._len_torch_dispatch_stack() > 0


@contextmanager
def plainly() -> Iterator[None]:
    """Outside of inference mode, autograd, autocast and `torch.func`."""
    without_autocast, without_transforms = torch._C._DisableAutocast, torch._C._DisableFuncTorch
    with torch.inference_mode(False), torch.no_grad(), without_autocast(), without_transforms():
        yield


def step_hook_tables(optimizer: Any) -> list[dict[int, Callable[..., Any]]]:
    """A wrapper that has not called the base class's constructor has none of its own."""
    own = (getattr(optimizer, f"_optimizer_step_{x}_hooks", {}) for x in ("pre", "post"))
    return [_global_optimizer_pre_hooks, _global_optimizer_post_hooks, *own]
