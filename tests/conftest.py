import importlib.util
import os

import pytest
import torch

# Triton reads this when it is imported. With a GPU, its kernels run for real instead.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import fusestep

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


@pytest.hookimpl(tryfirst=True)  # before -m looks at the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if hasattr(item, "callspec") and item.callspec.params.get("device") == "gpu":
            item.add_marker(pytest.mark.gpu)  # but not skipped, since it can be interpreted
            if item.get_closest_marker("slow_interpreted") and not torch.cuda.is_available():
                item.add_marker(pytest.mark.slow)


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
