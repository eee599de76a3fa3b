"""Estimates from counts whether a recorded step was faster than the plain one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from fusestep.fusing.recorder import Recorder
from fusestep.fusing.running import Programs

# The host's microseconds for a call that it sees, for one that it records, and for a launch.
# They were fitted to whole steps of 57 classes at three sizes, on a Zen 3.
_SEEN, _RECORDED, _LAUNCH = 12, 55, 400


class Rates(NamedTuple):
    bytes_per_microsecond: int
    least_elements: int  # PyTorch's operation on so many takes a few times as long as recording it

    def has_gained(self, recorder: Recorder, programs: Programs) -> bool:
        host = _SEEN * recorder.seen + _RECORDED * recorder.calls.count
        host += _LAUNCH * programs.launches
        return host * self.bytes_per_microsecond < recorder.calls.plain_bytes - programs.bytes_moved


def on(devices: Iterable[torch.device]) -> Rates:
    has_gpu = any(x.type != "cpu" for x in devices)  # which hides most of the host's time
    return Rates(700_000, 1 << 22) if has_gpu else Rates(50_000, 1 << 18)
