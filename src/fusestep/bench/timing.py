"""Wall time, with contenders taking turns so that a machine's moods reach them all alike."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch

# A turn is one long step or several short ones, which then find their tensors in the cache.
_TURN_SECONDS, _MOST_STEPS_IN_A_TURN = 0.02, 20
_STEPS_IN_A_QUEUE = 10


class Timed(NamedTuple):
    step: Callable[[], object]
    afterwards: Callable[[], object] | None = None  # readies the next step, off the clock


class Timing(NamedTuple):
    low: float  # the first quartile of the turns
    median: float
    high: float


def seconds(timed: Timed, device: torch.device, steps: int = 1) -> float:
    _wait_for(device)
    start = time.perf_counter()
    for _ in range(steps):
        timed.step()
    _wait_for(device)
    elapsed = time.perf_counter() - start
    if timed.afterwards:
        timed.afterwards()
    return elapsed / steps


def take_turns(
    contenders: Mapping[str, Timed], repeats: int, device: torch.device
) -> dict[str, Timing]:
    turns: dict[str, list[float]] = {label: [] for label in contenders}
    order = deque(contenders)
    for _ in range(repeats):
        for label in order:
            turns[label].append(_turn(contenders[label], device))
        order.rotate()  # whoever follows a contender that freed memory pays for page faults
    return {label: Timing(*np.percentile(x, [25, 50, 75]).tolist()) for label, x in turns.items()}


def _turn(timed: Timed, device: torch.device) -> float:
    if device.type == "cuda" and not timed.afterwards:
        # As in training, the host works on one step while the device is at the one before.
        return seconds(timed, device, _STEPS_IN_A_QUEUE)
    times: list[float] = []
    while sum(times) < _TURN_SECONDS and len(times) < _MOST_STEPS_IN_A_TURN:
        times.append(seconds(timed, device))
    return statistics.median(times)


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
