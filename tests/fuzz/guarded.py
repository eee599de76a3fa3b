"""Tensors in the middle of larger memory, whose other bytes must never change."""

import torch
from oracle import bits

MARGIN = 64  # elements on either side: more than a vector or a block
LAYOUTS = ("contiguous", "offset", "transposed", "every other")


def _view(memory, shape, layout):
    count = shape.numel()
    inner = memory[MARGIN + (layout == "offset") :]
    if layout == "transposed":
        return inner[:count].view(shape[::-1]).permute(list(reversed(range(len(shape)))))
    return (
        inner[: 2 * count : 2].view(shape) if layout == "every other" else inner[:count].view(shape)
    )


class Guards:
    def __init__(self):
        self._watched = []
        self._tensors = {}

    def __len__(self):
        return len(self._watched)

    def __contains__(self, tensor):
        return id(tensor) in self._tensors

    def place(self, values, layout="contiguous", read_only=False):
        """A copy of the values, in this layout. If it is read-only, they must survive too."""
        size = 2 * (values.numel() + MARGIN) + 1
        noise = torch.randint(256, (size * values.itemsize,), dtype=torch.uint8)
        memory = noise.view(values.dtype).to(values.device)
        tensor = _view(memory, values.shape, layout).copy_(values.detach())
        fixed = torch.ones(size, dtype=torch.bool, device=values.device)
        _view(fixed, values.shape, layout).fill_(read_only)
        memory, fixed = memory.view(torch.uint8), fixed.repeat_interleave(values.itemsize)
        self._watched.append((memory, fixed, bits(memory[fixed])))
        self._tensors[id(tensor)] = tensor
        return tensor

    def check(self):
        """Also covers tensors that were replaced, which a stale address would reach."""
        for memory, fixed, before in self._watched:
            assert bits(memory[fixed]) == before

    def retire(self, tensor):
        """Nothing may write to this tensor any more."""
        self._watched.append((tensor, ..., bits(tensor)))
