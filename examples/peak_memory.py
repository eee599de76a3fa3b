"""The most memory that tensors take during a training step, as PyTorch's allocator counts it."""

import os
from collections.abc import Callable
from itertools import accumulate

import torch


def peak_bytes(step: Callable[[], object], optimizer: torch.optim.Optimizer) -> int:
    """The weights and the state, and the most that the step adds to them at one time."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    held = [*params, *(x for entry in optimizer.state.values() for x in entry.values())]
    optimizer.zero_grad()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    device = params[0].device.type.upper()
    changes = [
        x.nbytes() for x in events if (x.name(), x.device_type().name) == ("[memory]", device)
    ]
    return sum(x.nbytes for x in held) + max(accumulate(changes, initial=0))
