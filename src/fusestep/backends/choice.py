"""Which back end runs the tensors of a device."""

from __future__ import annotations

import functools
import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Literal, get_args

import torch

from fusestep.backends.cpu.launcher import CpuLauncher
from fusestep.backends.eager import EagerLauncher
from fusestep.backends.launcher import Launcher
from fusestep.host.wrappers import warn_caller

BackendName = Literal["auto", "eager", "cpu", "gpu"]

requested: ContextVar[BackendName] = ContextVar("backend", default="auto")
_warned: set[str] = set()


@contextmanager
def backend(name: BackendName) -> Iterator[None]:
    """Run the steps in this block, on this thread, on one back end.

    `"eager"` is the same program in plain PyTorch operations, on any device. `"cpu"` and `"gpu"`
    insist on a compiled back end, and `"auto"`, the default, chooses by device.
    """
    if name not in get_args(BackendName):
        raise ValueError(f"backend must be one of {get_args(BackendName)}, got {name!r}")
    token = requested.set(name)
    try:
        yield
    finally:
        requested.reset(token)


def launcher_for(device: torch.device, subclass: type | None = None) -> type[Launcher]:
    name = requested.get()
    if name == "eager":
        return EagerLauncher
    if subclass:
        return _fall_back(f"the tensor subclass {subclass.__name__}")
    if name == "gpu":
        return _gpu_launcher()
    if device.type == "cpu":
        return CpuLauncher
    if name == "cpu":
        raise ValueError(f"the cpu back end cannot run tensors on {device}")
    if device.type != "cuda":
        return _fall_back(f"the device {device.type}")
    if missing := missing_for_gpu():
        return _fall_back(f"cuda without {missing}")
    return _gpu_launcher()


@functools.cache
def missing_for_gpu() -> str:
    """What to install. Triton builds the code that launches its kernels as a C extension."""
    if not importlib.util.find_spec("triton"):
        return "Triton (pip install triton)"
    if sys.platform != "linux":  # its ports bring their own tools
        return ""
    missing = []
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        missing.append("a C compiler (install gcc, or name one in CC)")
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        missing.append("Python.h (install python3-dev or python3-devel)")
    return " and ".join(missing)


def _gpu_launcher() -> type[Launcher]:
    from fusestep.backends.gpu.launcher import GpuLauncher  # imports Triton

    return GpuLauncher


def _fall_back(what: str) -> type[Launcher]:
    if what not in _warned:
        _warned.add(what)
        warn_caller(f"fusestep has no kernels for {what}, and uses its slow eager back end")
    return EagerLauncher
