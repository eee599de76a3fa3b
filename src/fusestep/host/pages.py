"""Memory that comes from the operating system, as tensors of bytes."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_PIECE = 1 << 20  # bytes
_MOST_MAPS = 256  # for one tensor: a process has some tens of thousands
_HUGE_PAGE = 1 << 21
_MAP_FIXED, _MFD_CLOEXEC, _MADV_HUGEPAGE, _MADV_PAGEOUT = 0x10, 1, 14, 21  # Linux's

if sys.platform == "linux":
    _libc = ctypes.CDLL(None, use_errno=True)
    _range = ctypes.c_void_p, ctypes.c_size_t
    _libc.madvise.argtypes = *_range, ctypes.c_int
    _libc.mmap.argtypes = *_range, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    _libc.mmap.restype = ctypes.c_void_p


def in_scratch_file(directory: str, size: int) -> Tensor:
    """Zeros. The file has no name, so none can clash or stay behind, however the process ends."""
    with tempfile.TemporaryFile(dir=directory) as file:
        # Its space is taken now, since a write to a page that finds none is a bus error.
        if size > (free := shutil.disk_usage(directory).free):
            raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} ({free:,} bytes are free)")
        if sys.platform == "linux":
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.writelines(bytes(min(_PIECE, size - start)) for start in range(0, size, _PIECE))
            file.flush()
        if sys.platform == "win32":  # where PyTorch cannot open such a file
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
        whole = torch.UntypedStorage.from_file(f"/dev/fd/{file.fileno()}", True, size)
    # As a slice it is not `is_shared`, which would say that other processes rely on it.
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(whole[:size])


def repeating(unit: bytes, size: int) -> Tensor:
    """These bytes over and over. A page takes memory only once it is written."""
    if not any(unit):
        return torch.from_numpy(np.zeros(size, np.uint8))
    if sys.platform != "linux":
        return torch.from_numpy(np.tile(np.frombuffer(unit, np.uint8), size // len(unit)))
    memory = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
    piece = _PIECE * (1 + size // (_PIECE * _MOST_MAPS))
    if (descriptor := _libc.memfd_create(b"fusestep", _MFD_CLOEXEC)) < 0:  # conda's `os` lacks it
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb") as file:
        file.write(unit * (piece // len(unit)))
        file.flush()
        how = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED, file.fileno(), 0
        for part in memory.split(piece):
            if _libc.mmap(part.data_ptr(), len(part), *how) != part.data_ptr():
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory


def is_read_from_file(tensor: Tensor) -> bool:
    """Whether Linux says that it lies in a private map, as `torch.load(mmap=True)` makes."""
    maps = Path("/proc/self/maps")
    if not (tensor.is_cpu and maps.exists()) or tensor.untyped_storage().resizable():
        return False
    for line in maps.read_bytes().splitlines():
        span, access, _, _, inode, *_ = line.split()
        if tensor.data_ptr() in range(*(int(x, 16) for x in span.split(b"-"))):
            return access.endswith(b"p") and inode != b"0"
    return False


def page_out(tensor: Tensor) -> None:
    """Advises that a contiguous tensor will not be read again soon. Its values stay."""
    _advise(tensor, _MADV_PAGEOUT)


def prefer_huge(tensor: Tensor) -> None:
    """Advises huge pages for a contiguous tensor that is yet to be written, as NumPy does."""
    if type(tensor.data) is Tensor and tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE:
        _advise(tensor, _MADV_HUGEPAGE)


def _advise(tensor: Tensor, advice: int) -> None:
    if sys.platform == "linux":
        start = tensor.data_ptr() & -mmap.PAGESIZE
        _libc.madvise(start, tensor.data_ptr() + tensor.nbytes - start, advice)
