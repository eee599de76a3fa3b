"""Memory as it is really held and allocated, not as a formula says."""

import gc
import mmap
import os
import sys
import tracemalloc
from collections.abc import Callable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_PAGES = Path("/proc/self/statm")


def held_bytes(root: Any) -> int:
    """Of every storage in these containers, each once. Peers wrap their state in objects."""
    storages, seen, pending = {}, {}, [root]
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if hasattr(item, "__tensor_flatten__"):
            parts = (getattr(item, name) for name in item.__tensor_flatten__()[0])
            pending += [part for part in parts if isinstance(part, Tensor)]
        elif isinstance(item, Tensor):
            if not item.is_sparse:
                storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif isinstance(item, Mapping):
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending += item
        elif not callable(item):
            pending += getattr(item, "__dict__", {}).values()
    return sum(storages.values())


def peak_extra_bytes(action: Callable[[], object], device: torch.device) -> int:
    """The most that the action has allocated at one time on the device."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        action()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    # The profiler sees PyTorch's allocator, and tracemalloc those of Python and NumPy.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        try:
            action()
            _, outside_torch = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert profile.kineto_results
    events = [x for x in profile.kineto_results.events() if x.name() == "[memory]"]
    changes = [x.nbytes() for x in sorted(events, key=lambda event: event.start_ns())]
    return outside_torch + max(accumulate(changes, initial=0))


class Footprint(NamedTuple):
    bytes: int  # resident on the host, where Linux tells, and allocated on the GPU
    objects: int


def footprint(device: torch.device) -> Footprint:
    gc.collect()
    sys._clear_type_cache()  # it keeps up to 4,096 attribute names alive, which is no leak
    resident = int(_PAGES.read_text().split()[1]) * mmap.PAGESIZE if _PAGES.exists() else 0
    on_gpu = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    return Footprint(resident + on_gpu, sys.getallocatedblocks())
