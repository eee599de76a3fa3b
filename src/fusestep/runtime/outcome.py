"""What steps report: the gradient's norm, and how many were skipped."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from fusestep.backends.launcher import Call
from fusestep.backends.transfer import is_capturing
from fusestep.language.graph import BOOL, F64, I64


class Outcome:
    """Its tensors stay in place on the steps' device, for CUDA graphs."""

    def __init__(self) -> None:
        self.has_norm = False
        self.skipped_steps = torch.zeros((), dtype=I64, device="cpu")
        self._move_to(torch.device("cpu"))

    def _move_to(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.norm = torch.zeros((), dtype=F64, device=device)
            self._is_skipped = torch.zeros((), dtype=BOOL, device=device)
            self.skipped_steps = self.skipped_steps.to(
                device, non_blocking=device.type != "cpu", copy=True
            )
        self._device = device

    def calls(self, home: torch.device, squared: list[Tensor], reasons: list[Tensor]) -> list[Call]:
        """What records a run's `findings`."""
        calls: list[Call] = [partial(setattr, self, "has_norm", bool(squared))]
        if home != self._device:
            if is_capturing():
                raise ValueError("step once before capturing a CUDA graph")
            self._move_to(home)
        if squared:
            calls.append(partial(torch.sqrt, squared[0], out=self.norm))
        if reasons:
            calls.append(partial(torch.logical_or, reasons[0], reasons[-1], out=self._is_skipped))
            calls.append(partial(self.skipped_steps.add_, self._is_skipped))
        return calls
