"""Kernels run on the threads that PyTorch itself uses, on every system."""

import ctypes
import threading

import pytest
import torch

from fusestep.host import native, pool


@pytest.mark.parametrize(("size", "asked"), [(1, 1), (3, 3), (4, 2)])
def test_the_pool_is_pytorchs(size, asked):
    seen, before = [], torch.get_num_threads()
    number = ctypes.CFUNCTYPE(ctypes.c_int)(native.c_function("omp_get_thread_num"))

    @ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    def note(start, end, job):
        seen.append((number(), job, threading.get_native_id()))

    torch.set_num_threads(size)
    try:
        assert (pool.is_in_use(), pool.team(), pool.threads_for(99)) == (True, size, size)
        pool.call(ctypes.cast(note, ctypes.c_void_p).value, 77, asked)()
    finally:
        torch.set_num_threads(before)
    assert sorted(x[:2] for x in seen) == [(i, 77) for i in range(asked)]
    assert len({x[2] for x in seen}) == asked


def test_a_function_that_no_library_has():
    assert native.c_function("torch_no_such_function") is None
    assert native.python_function("PyList_NoSuchFunction") is None
