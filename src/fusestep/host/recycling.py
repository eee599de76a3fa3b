"""Memory for the large tensors that every step makes and drops.

The C library may give such memory back to the system each time, depending on what else lies in its
heap. Every page then faults again, and that takes longer than all the work on it.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from fusestep.host import pages

_LEAST = 1 << 17  # bytes
_MOST_KEPT = 2


class Recycler:
    """For tensors of one purpose. One's memory is used again once nothing refers to it."""

    def __init__(self) -> None:
        self._free: deque[Tensor] = deque(maxlen=_MOST_KEPT)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" or size < _LEAST:
            return torch.empty(shape, dtype=dtype, device=device)
        block = self._block(size)
        lent = block.numpy()[:size]
        weakref.finalize(lent, self._free.append, block)
        return torch.from_numpy(lent).view(dtype).view(shape).detach()  # which is then no view

    def _block(self, size: int) -> Tensor:
        try:
            while not size <= len(block := self._free.pop()) <= 2 * size:
                pass
        except IndexError:
            block = torch.empty(size + size // 8, dtype=torch.uint8, device="cpu")  # sizes vary
            pages.prefer_huge(block)
        return block
