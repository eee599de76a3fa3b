import collections
import contextlib
import gc
import importlib.util
import os
import pathlib

import pytest
import torch

# Triton reads this when it is imported. With a GPU, its kernels run for real instead.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import fusestep
from fusestep.rules import newton_schulz

newton_schulz._CPU_HAS_BFLOAT16 = False  # so that Muon has the same tolerance on every processor

if os.name == "nt":  # PyTorch pickled a path into the distributed checkpoints that Linux recorded
    pathlib.PosixPath = pathlib.PurePosixPath

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", help="I/N: every Nth selected test, from the Ith")


@contextlib.contextmanager
def _skipping_without_packages(config):
    """A GPU machine may have no registry. Any other run insists on the whole `test` extra."""
    try:
        yield
    except (ModuleNotFoundError, pytest.Collector.CollectError) as error:
        cause = error if isinstance(error, ModuleNotFoundError) else error.__cause__
        is_missing = isinstance(cause, ModuleNotFoundError) and "." not in (cause.name or ".")
        if is_missing and config.option.markexpr.startswith("gpu"):
            pytest.skip(f"needs {cause.name}", allow_module_level=True)
        raise


class _Module(pytest.Module):
    def collect(self):
        with _skipping_without_packages(self.config):
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with _skipping_without_packages(item.config):
        return (yield)


def _sample(items):
    """Of a test marked `sampled(n)`, every nth case is quick and the others are slow."""
    seen = collections.Counter()
    for item in items:
        is_interpreted = _is_on_gpu_back_end(item) and not torch.cuda.is_available()
        for mark in item.iter_markers("sampled"):
            is_left_alone = mark.kwargs.get("interpreted") and not is_interpreted
            if not (is_left_alone or item.get_closest_marker("skip") or torch.cuda.is_available()):
                if seen[item.function] % mark.args[0]:
                    item.add_marker(pytest.mark.slow)
                seen[item.function] += 1


def _is_on_gpu_back_end(item):
    return hasattr(item, "callspec") and item.callspec.params.get("device") == "gpu"


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if _is_on_gpu_back_end(item):
            item.add_marker(pytest.mark.gpu)  # but not skipped, since it can be interpreted
            if item.get_closest_marker("slow_interpreted") and not torch.cuda.is_available():
                item.add_marker(pytest.mark.slow)
    _sample(items)
    yield  # to -m and -k
    first, stride = map(int, config.option.shard.split("/"))
    items[:] = items[first::stride]


def pytest_collection_finish():
    """Spares every later collection of garbage a walk through all the modules and test cases."""
    gc.collect()
    gc.freeze()


def _on(backend):
    device = "cuda" if backend == "gpu" and torch.cuda.is_available() else "cpu"
    with fusestep.backend(backend):
        yield torch.device(device)


@pytest.fixture(params=["eager", "cpu", pytest.param("gpu", marks=needs_triton)])
def device(request):
    """Runs the test on each back end, and gives the device for its tensors."""
    yield from _on(request.param)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def fast_device(request):
    """For tests with too many steps or elements for Triton's interpreter."""
    yield from _on(request.param)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
