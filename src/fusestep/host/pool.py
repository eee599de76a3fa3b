"""PyTorch's own pool of threads, the one of `torch.set_num_threads`, by its stable C interface."""

from __future__ import annotations

import os
from ctypes import CFUNCTYPE, c_int32, c_int64, c_void_p
from functools import partial
from typing import Any

import torch

from fusestep.host import native

_address = native.c_function("torch_parallel_for")
_parallel_for = CFUNCTYPE(c_int32, c_int64, c_int64, c_int64, c_void_p, c_void_p)(_address or 0)


def is_in_use() -> bool:
    return bool(_address)


def team() -> int:
    return torch.get_num_threads() if _address else 1


def threads_for(most: int) -> int:
    return 1 if most <= 1 else min(most, team())


def call(function: int, job: int, threads: int) -> partial[Any]:
    """Runs `void function(int64_t, int64_t, void *job)` once on each of at most so many threads."""
    return partial(_parallel_for, 0, threads, 1, function, job)


def _leave() -> None:
    """OpenMP's threads do not survive a fork, and the child would wait for them for ever."""
    global _address
    _address = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave)
