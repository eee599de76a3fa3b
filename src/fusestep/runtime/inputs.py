"""The floats of every group, on one device, where kernels read them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from struct import Struct
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.launcher import Call
from fusestep.backends.transfer import flag_on, is_capturing, on_device, upload
from fusestep.compiler.settings import GRAD_SCALE, SKIP, Live
from fusestep.language.graph import F64


class Floats(Protocol):
    """One group's."""

    floats: list[float]
    live: dict[int, Live]  # by slot: those that are tensors
    remote: dict[int, Live]  # of these, the ones that only their device may read


class Inputs:
    def __init__(self, groups: Sequence[Floats], device: torch.device, skippable: bool) -> None:
        width = max(len(one.floats) for one in groups)
        self.matrix = torch.zeros(len(groups), width, dtype=F64, device=device)
        self.skip = self.matrix[0, SKIP] if skippable else None
        self.device, self._is_on_host = device, device.type == "cpu"
        self._floats = self.matrix.numpy() if self._is_on_host else np.zeros(self.matrix.shape)
        self._packers = [
            partial(Struct(f"{len(one.floats)}d").pack_into, row.data, 0)
            for one, row in zip(groups, self._floats, strict=True)
        ]
        self._uploaded = b""
        remote = [
            (group * width + slot, *live.bounds)
            for group, one in enumerate(groups)
            for slot, live in sorted(one.remote.items())
        ]
        self._remote = [on_device(np.array(x), device) for x in zip(*remote, strict=True)]

    def write(
        self, groups: Sequence[Floats], grad_scale: Tensor | None, skips: Sequence[Tensor]
    ) -> None:
        matrix, device = self.matrix, self.device
        if is_capturing():
            _check_capture(groups, device)
        for group, one in enumerate(groups):
            self._packers[group](*one.floats)
        if not self._is_on_host and (floats := self._floats.tobytes()) != self._uploaded:
            self._uploaded = b""
            upload(self._floats, matrix)
            self._uploaded = floats
        if grad_scale is not None:
            matrix[:, GRAD_SCALE] = torch.as_tensor(grad_scale).reshape(()).to(device)
        if self.skip is None:
            return
        skips = [flag_on(flag, device) for flag in skips]
        if self._remote:
            places, lowest, highest = self._remote
            tensors = [live.tensor for one in groups for _, live in sorted(one.remote.items())]
            values = torch.stack([x.detach().reshape(()).to(device, F64) for x in tensors])
            matrix.view(-1).index_copy_(0, places, values)
            skips.append(~((values >= lowest) & (values <= highest)).all())
        if skips:
            matrix[:, SKIP] = torch.stack(skips).any() if skips[1:] else skips[0]
        else:
            matrix[:, SKIP].zero_()

    def skipping_calls(self, reasons: Sequence[Tensor]) -> list[Call]:
        """What sets the flag from reasons that earlier calls of the same step have yet to find."""
        calls: list[Call] = []
        for reason in reasons if self.skip is not None else ():
            here = torch.zeros((), dtype=F64, device=self.device)
            calls += [partial(here.copy_, reason), partial(self.matrix[:, SKIP].add_, here)]
        return calls


def _check_capture(groups: Sequence[Floats], device: torch.device) -> None:
    if device.type != "cuda":
        raise ValueError("a CUDA graph cannot replay the step of parameters on the CPU")
    if any(len(x.live) > len(x.remote) for x in groups):
        raise ValueError(
            "a CUDA graph cannot follow a hyper-parameter tensor on the CPU: move it to the GPU"
        )
