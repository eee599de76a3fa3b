"""The floats of every group, on one device, where kernels read them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.transfer import is_capturing, on_device, upload
from fusestep.compiler.settings import GRAD_SCALE, SKIP, Settings
from fusestep.language.graph import F64


class Inputs:
    def __init__(self, settings: Sequence[Settings], device: torch.device) -> None:
        width = len(settings[0].floats)
        self._matrix = torch.zeros(len(settings), width, dtype=F64, device=device)
        self._device = device
        self.rows = self._matrix.unbind()
        self.vetoed = self._matrix[0, SKIP]
        self._written: list[list[float]] = []
        self._vetoed_before = False
        remote = [
            (group * width + slot, live.range.lowest, live.range.highest)
            for group, one in enumerate(settings)
            for slot, live in sorted(one.remote.items())
        ]
        self._remote = [on_device(np.array(x), device) for x in zip(*remote, strict=True)]
        if is_capturing() and any(len(x.live) > len(x.remote) for x in settings):
            raise ValueError(
                "a CUDA graph cannot follow a hyper-parameter tensor on the CPU: move it to the GPU"
            )

    def write(
        self, settings: Sequence[Settings], grad_scale: Tensor | None, vetoes: Sequence[Tensor]
    ) -> None:
        matrix, device = self._matrix, self._device
        floats = [one.floats.copy() for one in settings]
        if floats != self._written:
            upload(np.array(floats), matrix)
            self._written = floats
        vetoes = [torch.as_tensor(veto != 0).reshape(()).to(device) for veto in vetoes]
        if self._remote:
            places, lowest, highest = self._remote
            tensors = [live.tensor for one in settings for _, live in sorted(one.remote.items())]
            values = torch.stack([x.detach().reshape(()).to(device, F64) for x in tensors])
            matrix.view(-1).index_copy_(0, places, values)
            vetoes.append(~((values >= lowest) & (values <= highest)).all())
        if grad_scale is not None:
            matrix[:, GRAD_SCALE] = torch.as_tensor(grad_scale).reshape(()).to(device)
        if vetoes:
            matrix[:, SKIP] = torch.stack(vetoes).any()
        elif self._vetoed_before:
            matrix[:, SKIP] = 0
        self._vetoed_before = bool(vetoes)
