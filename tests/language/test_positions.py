"""`positions` is each element's place in the flattened tensor, however kernels walk it."""

from typing import Annotated

import pytest
import torch

import fusestep
from fusestep import State


class Numbering(fusestep.Optimizer):
    modulo: int = 11
    by: int | None = None  # the dimension of a reduction, which changes the kernel's walk

    def update(self, p, g):
        p.copy_(fusestep.positions(p, self.modulo) + 0 * g)
        if self.by is not None:
            p += 0 * g.sum(dim=self.by, keepdim=True)


def expected(param, modulo=11):
    return (torch.arange(param.numel()).view(param.shape) % modulo).to(param)


@pytest.mark.parametrize("by", [None, 0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.sampled(13)
def test_it_follows_the_shape(dtype, by, device):
    kernel = torch.zeros(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    tensors = [torch.zeros(()), torch.zeros(70), torch.zeros(9, 130), torch.zeros(7, 5).T, kernel]
    params = [x.to(device, dtype) for x in tensors]
    for param in params:
        param.grad = torch.ones_like(param)
    Numbering(params, by=by).step()
    for param in params:
        assert torch.equal(param, expected(param))
        assert torch.equal(param, fusestep.positions(param, 11).to(param))


@pytest.mark.parametrize("modulo", [49, 1, 2**24])
@pytest.mark.sampled(3)
def test_it_is_exact_where_float32_counts_no_more(modulo, fast_device):
    param = torch.zeros(2**24 + 999, device=fast_device)
    param.grad = param.clone()
    Numbering([param], modulo).step()
    assert torch.equal(param[-5000:].cpu().long(), torch.arange(2**24 - 4001, len(param)) % modulo)


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("width", [1, 5, 70])
@pytest.mark.sampled(7)
def test_chosen_rows_keep_their_positions(width, is_masked, device):
    param, rows = torch.zeros(40, width, device=device), torch.arange(40, device=device) % 3 == 1
    grad = torch.ones_like(param) * rows[:, None]
    param.grad = grad if is_masked else grad.to_sparse(1)
    Numbering([param]).step(rows=rows if is_masked else None)
    assert torch.equal(param, expected(param) * rows[:, None])


def test_what_is_refused():
    param = torch.zeros(3, dtype=torch.complex64)
    param.grad = param.clone()
    with pytest.raises(ValueError, match="needs a real tensor"):
        Numbering([param]).step()
    with pytest.raises(fusestep.RuleError, match="modulo must be an integer from 1"):
        Numbering([param], 0).step()
    for marker in ({"saved_every": 0}, {"saved_every": 2, "per": "row"}, {"shown_under": "t"}):
        with pytest.raises(ValueError, match="State: s"):
            State(**marker)


def test_a_checkpoint_holds_only_the_slice_that_a_state_names():
    class Sampling(fusestep.Optimizer):
        def update(self, p, g, sums: Annotated[torch.Tensor, State(saved_every=4)]):
            sums += g * (fusestep.positions(p, 4) == 0)
            p -= sums

    param = torch.zeros(2, 5)
    param.grad = torch.arange(1.0, 11).view(2, 5)
    source, optimizer = Sampling([param]), Sampling([param])
    source.step()
    assert source.state_dict()["state"][0]["sums"].tolist() == [1, 5, 9]
    optimizer.load_state_dict(source.state_dict())
    assert torch.equal(optimizer.state[param]["sums"], source.state[param]["sums"])
