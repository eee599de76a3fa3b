"""Copies to a device that neither wait for it nor go stale in a CUDA graph."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# A graph reads its pinned sources again at every replay, and does not say when it is gone.
_captured_sources: list[Tensor] = []


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def upload(values: NDArray[np.generic], target: Tensor) -> Tensor:
    source = torch.from_numpy(values)
    if not target.is_cuda:
        return target.copy_(source)
    source = source.pin_memory()  # a fresh copy, which no later step overwrites
    if is_capturing():
        _captured_sources.append(source)
    return target.copy_(source, non_blocking=True)


def on_device(values: NDArray[np.generic], device: torch.device) -> Tensor:
    return upload(values, torch.empty_like(torch.from_numpy(values), device=device))
