"""PyTorch's stacks of modes, through which `fuse` sees the calls of another library's step."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch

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
