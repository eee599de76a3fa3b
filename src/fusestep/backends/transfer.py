"""Copies to a device that neither wait for it nor go stale in a CUDA graph."""

from __future__ import annotations

import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def keep_for_replays(memory: object, owner: object) -> None:
    """For as long as the graph that is being captured lives, or if that is unknown, the owner."""
    _keep(memory, _capturing_graph() or owner)


def _capturing_graph() -> object | None:
    try:
        graph = torch.cuda.CUDAGraph.get_currently_capturing_graph()
    except (AttributeError, RuntimeError):  # an older PyTorch, or another library's capture
        return None
    return graph if isinstance(graph, torch.cuda.CUDAGraph) else None  # else it is made in C++


def _keep(memory: object, owner: object) -> None:
    weakref.finalize(owner, [memory].clear)


def flag_on(flag: Tensor | float, device: torch.device) -> Tensor:
    """A boolean. Filling it in makes the host wait for nothing, as a copy from the CPU would."""
    if isinstance(flag, Tensor) and not flag.is_cpu:
        return flag.to(device, torch.bool).reshape(())
    return torch.full((), bool(flag), device=device)


def upload(values: NDArray[np.generic], target: Tensor) -> Tensor:
    source = torch.from_numpy(values)
    if not target.is_cuda:
        return target.copy_(source)
    source = source.pin_memory()  # a fresh copy, which no later step overwrites
    if is_capturing():
        _keep(source, target)  # each replay reads it again
    return target.copy_(source, non_blocking=True)


def on_device(values: NDArray[np.generic], device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.from_numpy(values.copy())
    return upload(values, torch.empty_like(torch.from_numpy(values), device=device))
