"""Estimates from counts whether a recorded step was faster than the plain one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from fusestep.fusing.recorder import Recorder
from fusestep.fusing.running import Programs

# The host's microseconds for a call that it sees, for one that it records, and for a launch.
_SEEN, _RECORDED, _LAUNCH = 4, 20, 150


class Rates(NamedTuple):
    bytes_per_microsecond: int
    least_elements: int  # PyTorch's operation on so many takes a few times as long as recording it

    def has_gained(self, recorder: Recorder, programs: Programs) -> bool:
        host = _SEEN * recorder.seen + _RECORDED * recorder.calls.count
        host += _LAUNCH * programs.launches
        return host * self.bytes_per_microsecond < recorder.calls.plain_bytes - programs.bytes_moved


def on(devices: Iterable[torch.device]) -> Rates:
    has_gpu = any(x.type != "cpu" for x in devices)
    return Rates(2_000_000, 1 << 22) if has_gpu else Rates(50_000, 1 << 18)
