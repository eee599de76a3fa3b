"""Wall time, with contenders taking turns so that a machine's moods reach them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch

# A turn is one long step or several short ones, which then find their tensors in the cache.
_TURN_SECONDS, _MOST_STEPS_IN_A_TURN = 0.02, 20


class Timed(NamedTuple):
    step: Callable[[], object]
    afterwards: Callable[[], object] = lambda: None  # readies the next step, off the clock


class Timing(NamedTuple):
    low: float  # the first quartile of the turns
    median: float
    high: float


def seconds(timed: Timed, device: torch.device) -> float:
    _wait_for(device)
    start = time.perf_counter()
    timed.step()
    _wait_for(device)
    elapsed = time.perf_counter() - start
    timed.afterwards()
    return elapsed


def take_turns(
    contenders: Mapping[str, Timed], repeats: int, device: torch.device
) -> dict[str, Timing]:
    turns: dict[str, list[float]] = {label: [] for label in contenders}
    for _ in range(repeats):
        for label, timed in contenders.items():
            turns[label].append(_turn(timed, device))
    return {label: Timing(*np.percentile(x, [25, 50, 75]).tolist()) for label, x in turns.items()}


def _turn(timed: Timed, device: torch.device) -> float:
    times: list[float] = []
    while sum(times) < _TURN_SECONDS and len(times) < _MOST_STEPS_IN_A_TURN:
        times.append(seconds(timed, device))
    return statistics.median(times)


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
