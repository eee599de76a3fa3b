"""Finds the C functions of CPython, and of the libraries that PyTorch has loaded."""

from __future__ import annotations

import ctypes
import functools
import sys

import torch


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    if sys.platform == "win32":  # which looks for a name in one library alone
        loaded = ctypes.WinDLL("kernel32").GetModuleHandleW
        loaded.restype = ctypes.c_void_p
        names = filter(loaded, ("torch_cpu.dll", "libiomp5md.dll"))
        return [ctypes.CDLL(name, handle=loaded(name)) for name in names]
    return [ctypes.CDLL(torch._C.__file__)]  # and all that it links to


def c_function(name: str) -> int | None:
    """The address of a function as PyTorch finds it, if it does."""
    found = (_address(x, name) for x in _libraries())
    return next(filter(None, found), None)


def python_function(name: str) -> int | None:
    """The address of a function of CPython's stable ABI."""
    return _address(ctypes.pythonapi, name)


@functools.cache
def version_bump() -> int | None:
    """`torch::autograd::impl::bump_version(const at::Tensor&)`: its name spells its argument.

    It takes a handle. It throws if the tensor has no version counter, and nothing would catch that.
    """
    itanium = "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"
    microsoft = "?bump_version@impl@autograd@torch@@YAXAEBVTensor@at@@@Z"
    return c_function(itanium) or c_function(microsoft)


def _address(library: ctypes.CDLL, name: str) -> int | None:
    return ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value
