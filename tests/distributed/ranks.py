"""Runs test functions on real processes, which stay up from one test to the next."""

import functools
import importlib
import inspect
import multiprocessing
import os
import socket
import tempfile
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from fusestep.rules import newton_schulz

TIMEOUT = 120  # seconds without an answer, after which a case counts as hung

# Ranks are forked from one server, so that PyTorch is imported once for them all.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["fusestep", "pytest", "torch.distributed.checkpoint.state_dict", "torch._dynamo"]
)
_launches = {}


def _serve(pipe, store, rank, size, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.set_num_threads(1)
    newton_schulz._CPU_HAS_BFLOAT16 = False  # as in conftest.py
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    while True:
        module, name, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)
            pipe.send(None)
        except BaseException:  # as pytest's failures and those of checkpoints are
            pipe.send(f"on rank {rank} of {size}:\n{traceback.format_exc()}")


class _Launch:
    def __init__(self, size, backend):
        self.folder, self.pipes, self.processes = tempfile.TemporaryDirectory(), [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (theirs, f"{self.folder.name}/store", rank, size, backend)
            self.pipes.append(ours)
            self.processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()

    def run(self, function, arguments):
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        busy = list(self.pipes)
        while busy:
            answered = wait(busy, TIMEOUT)
            if not answered:
                pytest.fail(f"ranks {list(map(self.pipes.index, busy))} hang", pytrace=False)
            for pipe in answered:
                busy.remove(pipe)
                if failure := pipe.recv():
                    pytest.fail(failure, pytrace=False)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def run_on_ranks(size, function, dist_backend="gloo", **arguments):
    key = size, dist_backend
    if key not in _launches:
        _launches[key] = _Launch(*key)
    try:
        _launches[key].run(function, arguments)
    except BaseException:
        _launches.pop(key).stop()  # the other ranks may be waiting in a collective
        raise


@pytest.fixture(scope="module", autouse=True)
def ranks_of_its_own():
    """Imported by a module whose packages patch PyTorch, which later tests should not inherit."""
    yield
    while _launches:
        _launches.popitem()[1].stop()


def on_ranks(size, dist_backend="gloo"):
    """Runs the decorated test on every rank. Its arguments must pickle."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**arguments):
            run_on_ranks(size, test, dist_backend, **arguments)

        return launch

    return decorate
