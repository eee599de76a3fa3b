"""Every use of PyTorch's private names, so that an upgrade has one file to look at."""

from __future__ import annotations

import ctypes
import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])

local_shard: Callable[[Tensor], Tensor] = operator.attrgetter("_local_tensor")
shard_layout: Callable[[Tensor], object] = operator.attrgetter("_spec")


def entries(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """A COO tensor's indices and values. The public accessors need it coalesced, which syncs."""
    return sparse._indices(), sparse._values()


def metadata_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """One C++ call that tells whether tensors have these types, devices, sizes and strides."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    check: Callable[..., bool] = guards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


def hidden_from_dynamo(function: F) -> F:
    """`torch.compiler.disable`, without the second that importing the compiler takes."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


def hooks(optimizer: torch.optim.Optimizer, kind: str) -> Iterable[Callable[..., Any]]:
    registered: dict[int, Callable[..., Any]] = getattr(optimizer, f"_optimizer_{kind}_hooks")
    return registered.values()


def openmp_parallel() -> Any | None:
    """`GOMP_parallel` as PyTorch's own library finds it: the pool of `set_num_threads`."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def is_fsdp1_shard(param: Tensor) -> bool:
    return bool(getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False))


def enclosing_zero_group() -> Any | None:
    """The process group of a `ZeroRedundancyOptimizer` that is building this optimizer.

    It keeps `process_group` for itself, and nothing else shows that parameters are missing.
    """
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame = inspect.currentframe()
    while module and frame:
        if frame.f_globals is vars(module):
            return getattr(frame.f_locals.get("self"), "process_group", None)
        frame = frame.f_back
    return None
