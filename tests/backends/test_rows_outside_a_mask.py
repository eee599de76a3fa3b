"""A masked step never writes another row, not even with its own bits."""

import mmap
import sys

import pytest
import torch
from oracle import bits

import fusestep

PAGES = 64


def copied_on_write(path, width):
    """Rows in a private map of a file, whose pages follow the file until they are written."""
    path.write_bytes(bytes(PAGES * mmap.PAGESIZE))
    with path.open("r+b") as file:
        kinds = mmap.ACCESS_COPY, mmap.ACCESS_WRITE
        maps = [mmap.mmap(file.fileno(), 0, access=x) for x in kinds]
    private, shared = (torch.frombuffer(x, dtype=torch.float32) for x in maps)
    rows = (len(private) - 1) // width
    return private[1 : 1 + rows * width].view(rows, width), private, shared  # vectors span pages


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a private map may be a snapshot")
@pytest.mark.parametrize("width", [3, 45, 64, 65])
@pytest.mark.parametrize("every", [2, 32])
def test_pages_without_a_masked_row_are_not_written(width, every, tmp_path, monkeypatch):
    monkeypatch.setattr("fusestep.backends.cpu.launcher._WORTH_COMPILING", 0)
    mapped = [copied_on_write(tmp_path / name, width) for name in ("param", "state")]
    param, state = (rows for rows, _, _ in mapped)
    pages = (1 + torch.arange(param.numel()).view_as(param)) * 4 // mmap.PAGESIZE
    mask = (pages % every == 1).all(1)
    optimizer = fusestep.SGD([param], lr=1, momentum=0.5)
    optimizer.state[param]["momentum_buffer"], param.grad = state, torch.ones_like(param)
    optimizer.step(rows=mask)
    assert torch.equal(state, param.grad * mask[:, None])
    assert torch.equal(param, -state)
    for _, private, shared in mapped:
        shared.fill_(7)
        was_written = private.view(PAGES, -1)[:, 0] != 7
        assert torch.equal(was_written, torch.arange(PAGES) % every == 1)


class Blind(fusestep.Optimizer):
    """Without a gradient all its buffers have 16 bits, and their lanes another order."""

    def update(self, p, g):
        p *= 0.9


@pytest.mark.parametrize("width", [1, 7])
@pytest.mark.parametrize("rule", [fusestep.Adam, Blind])
@pytest.mark.parametrize("share", [0.01, 0.6])
@pytest.mark.sampled(3)
def test_rounding_noise_is_that_of_the_dense_step(share, rule, width, monkeypatch):
    monkeypatch.setattr("fusestep.backends.cpu.launcher._WORTH_COMPILING", 0)
    start, mask = torch.randn(20_001, width).bfloat16(), torch.rand(20_001) < share
    whole, masked = start.clone(), start.clone()
    for param, rows in ((whole, None), (masked, mask)):
        param.grad_dtype, param.grad = torch.float32, start.float()
        rule([param]).step(rows=rows)
    assert bits(masked) == bits(torch.where(mask[:, None], whole, start))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a private map may be a snapshot")
@pytest.mark.parametrize("kind", ["mask", "ids", "pairs of ids"])
@pytest.mark.parametrize("view", ["sliced", "conjugated", "negated"])
def test_nor_are_they_when_the_step_goes_through_a_copy(view, kind, device, tmp_path):
    if device.type != "cpu":
        pytest.skip("the map is on the host")
    mapped = [copied_on_write(tmp_path / name, 1) for name in ("param", "state")]
    param, state = (torch.view_as_complex(x.view(PAGES, -1, 2))[:, :6:2] for _, x, _ in mapped)
    param = {"sliced": param.real, "conjugated": param.conj(), "negated": param.conj().imag}[view]
    state, mask = state if param.is_complex() else state.real, torch.arange(PAGES) % 3 == 1
    optimizer = fusestep.SGD([param], lr=1, momentum=0.5, lazy=None if kind == "mask" else True)
    grad = torch.randn(param.shape, dtype=param.dtype) * mask[:, None]
    optimizer.state[param]["momentum_buffer"] = state
    param.grad = grad if kind == "mask" else grad.to_sparse(1 if kind == "ids" else 2)
    optimizer.step(rows=mask if kind == "mask" else None)
    assert torch.equal(state, grad)
    assert torch.equal(param, -grad)
    for _, private, shared in mapped:
        shared.fill_(7)
        assert torch.equal(private.view(PAGES, -1)[:, -1] != 7, mask)
